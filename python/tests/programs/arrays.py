"""Checks the collectives on arrays against numpy, on every instance of a job."""

import functools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from popdist.shard import DropRemainder, TrainingOrder, evaluation_shard

import popdist

ME, SIZE = popdist.getInstanceIndex(), popdist.getNumInstances()
LAST = SIZE - 1


def reference(rows, combine=np.add):
    """The documented order of summation."""
    members, length = rows.shape
    slices = [rows[:, s * length // members : (s + 1) * length // members] for s in range(members)]
    totals = [functools.reduce(combine, np.roll(part, -s, 0)) for s, part in enumerate(slices)]
    return np.concatenate(totals)


def random(*shape, dtype=np.float32):
    return (np.random.default_rng(0).random(shape) * 5).astype(dtype)


def check_reductions():
    ops = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
    for dtype in "float16", "float32", "float64", "int32", "int64", "uint8":
        for op, combine in ops.items():
            rows = random(SIZE, 1001, dtype=dtype)
            mine = rows[ME].copy()
            assert popdist.all_reduce(mine, op) is mine
            assert_array_equal(mine, reference(rows, combine), strict=True)
    assert popdist.all_reduce(np.array(float(ME)), "mean") == LAST / 2
    assert popdist.all_reduce(np.empty((0, 3))).shape == (0, 3)


def check_replicas():
    first = popdist.getReplicaIndexOffset()
    for length in 0, 3, 50_001:
        rows = random(popdist.getNumTotalReplicas(), length)
        mine = rows[first : first + popdist.getNumLocalReplicas()]
        assert_array_equal(popdist.all_reduce_replicas(mine), reference(rows), strict=True)


def check_no_copy():
    large = np.ones(4_000_000, np.float32)
    tracemalloc.start()
    popdist.broadcast(popdist.all_reduce(large), LAST)
    assert tracemalloc.get_traced_memory()[1] < 100_000
    tracemalloc.stop()


def check_awkward_arrays():
    grid = np.arange(12.0).reshape(3, 4)
    unaligned = np.zeros(97, np.uint8)[1:].view(np.float64).reshape(3, 4)
    strided = np.zeros((3, 8))[::-1, ::2]
    for awkward in np.asfortranarray(grid), grid.astype(">f8"), unaligned, strided:
        awkward[...] = grid
        assert_array_equal(popdist.all_reduce(awkward if ME == 0 else grid.copy()), grid * SIZE)
    assert not strided.base[:, 1::2].any()

    frozen = np.broadcast_to(grid, (2, 3, 4))
    assert_array_equal(popdist.all_gather(frozen), [frozen] * SIZE)
    with pytest.raises(popdist.UsageError, match="read-only"):
        popdist.all_reduce(frozen)
    for wrong, text in ([1.0], "list"), (np.zeros(2, bool), "bool"), (np.array([None]), "objects"):
        with pytest.raises(TypeError, match=text):
            popdist.all_reduce(wrong)
    with pytest.raises(popdist.UsageError, match="--ipus-per-replica"):
        popdist.getDeviceId(3)
    with pytest.raises(popdist.UsageError, match="median"):
        popdist.all_reduce(grid, "median")
    with pytest.raises(ValueError, match="first axis"):
        popdist.all_reduce_replicas(np.zeros((9, 2)))


def check_movement():
    for dtype in np.float32, np.int16, np.complex128, bool:
        table = random(SIZE, SIZE, 5, dtype=dtype)
        assert_array_equal(popdist.broadcast(table[ME].copy(), LAST), table[LAST])
        assert_array_equal(popdist.all_gather(table[ME]), table, strict=True)
        assert_array_equal(popdist.gather(table[ME], LAST), table if ME == LAST else None)
        assert_array_equal(popdist.scatter(table[0].copy(), None if ME else table), table[ME])
        assert_array_equal(popdist.all_to_all(table[ME]), table[:, ME])
    table = random(SIZE, SIZE, 5, dtype=np.int64)
    assert_array_equal(popdist.reduce_scatter(table[ME]), table[:, ME].sum(0))
    assert popdist.all_gather_object({"me": ME}) == [{"me": each} for each in range(SIZE)]
    assert popdist.broadcast_object("x" * ME, LAST) == "x" * LAST
    if SIZE > 1:
        popdist.send(np.array([ME]), (ME + 1) % SIZE)
        assert popdist.receive(np.array([-1]), (ME - 1) % SIZE) == (ME - 1) % SIZE


def check_execute_on_instances():
    def inside(value, *, root):
        popdist.synchronize()
        return popdist.all_gather(popdist.broadcast(np.array(value), root)).tolist()

    chosen = {0, LAST}
    result = popdist.execute_on_instances(chosen, inside, ME, root=LAST)
    assert result == ([LAST] * len(chosen) if ME in chosen else None)


def check_sharding():
    def everywhere(samples):
        return [sample for part in popdist.all_gather_object(samples) for sample in part]

    assert everywhere(evaluation_shard(2)) == [0, 1]
    order = TrainingOrder(21, 2, seed=3)
    epoch = [sample for step in range(3) for batch in order.batches(step) for sample in batch]
    assert sorted(everywhere(epoch)) == list(range(21))
    if popdist.isUniformReplicasPerInstance():
        assert sorted(everywhere(DropRemainder(21, 2).samples)) == list(range(16))


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
print("all checks passed")
