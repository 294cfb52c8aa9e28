"""The root broadcasts from memory that the kernel would not let it write to."""

import mmap

import numpy as np

import popdist

# The first takes the algorithm for small buffers, and the second the ring.
for size in 8, 1 << 20:
    if popdist.getInstanceIndex() == 1:
        array = np.frombuffer(mmap.mmap(-1, size, prot=mmap.PROT_READ), np.uint8)
    else:
        array = np.ones(size, np.uint8)
    assert not popdist.broadcast(array, root=1).any()
print("all checks passed")
