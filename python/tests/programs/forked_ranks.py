"""Ranks without a launcher, and what a group's timeout does."""

import sys
from datetime import timedelta

import popdist.torch
import pytest
import torch
import torch.distributed as dist


def main(rank):
    dist.init_process_group("popdist", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    ones = torch.ones(3)
    dist.all_reduce(ones)
    assert ones.tolist() == [2, 2, 2] and popdist.getInstanceIndex() == rank

    impatient = dist.new_group(timeout=timedelta(seconds=1))
    if rank == 0:
        with pytest.raises(popdist.Timeout):
            dist.barrier(impatient)
    else:
        with pytest.raises(RuntimeError, match="instance 0"):
            dist.all_reduce(ones, async_op=True).get_future().wait()
    print("all checks passed", flush=True)


torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
