"""What torch_backend.py times on each backend. Rank 0 prints a JSON line for each figure.

Usage: LAUNCHER torch_backend_script.py BACKEND fsdp
       LAUNCHER torch_backend_script.py BACKEND collectives BYTES...
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

Call = Callable[[], object]


def calls_on(size: int) -> dict[str, Call]:
    """`size` is that of a call's largest tensor or list. Each rank has an element at least."""
    ranks, is_root = dist.get_world_size(), dist.get_rank() == 0
    block = torch.zeros(max(1, size // 4 // ranks))
    whole, other = (torch.zeros(ranks * len(block)) for _ in range(2))
    blocks = [*whole.chunk(ranks)]
    return {
        "all_reduce": lambda: dist.all_reduce(whole),
        "reduce": lambda: dist.reduce(whole, 0),
        "broadcast": lambda: dist.broadcast(whole, 0),
        "all_gather": lambda: dist.all_gather(blocks, block),
        "all_gather_single": lambda: dist.all_gather_single(whole, block),
        "reduce_scatter_single": lambda: dist.reduce_scatter_single(block, whole),
        "gather": lambda: dist.gather(block, blocks if is_root else None, 0),
        "scatter": lambda: dist.scatter(block, blocks if is_root else None, 0),
        "all_to_all_single": lambda: dist.all_to_all_single(other, whole),
    } | ({"barrier": dist.barrier} if size <= 8 else {})


def report(name: str, size: int, call: Call, calls: int, rounds: int) -> None:
    """A round lasts until the slowest rank is done, since a root may leave a call early."""
    call()
    seconds = torch.zeros(rounds, dtype=torch.float64)
    for turn in range(rounds):
        dist.barrier()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        seconds[turn] = (time.perf_counter() - started) / calls
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        figure = {"name": name, "bytes": size, "seconds": statistics.median(seconds.tolist())}
        print(json.dumps(figure), flush=True)


def fsdp_step() -> Call:
    """Four encoder layers of width 128, on 4 sequences of 32 tokens for each rank."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(1000, 128), *layers, nn.Linear(128, 1000))
    for module in *layers, model:
        fully_shard(module, mesh=mesh)
    optimizer, tokens = (
        torch.optim.AdamW(model.parameters(), fused=True),
        torch.randint(1000, (4, 32)),
    )

    def step() -> None:
        optimizer.zero_grad()
        loss: Any = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()

    return step


if __name__ == "__main__":
    backend, work, *sizes = sys.argv[1:]
    torch.set_num_threads(1)
    dist.init_process_group(backend)
    if work == "fsdp":
        report(work, 0, fsdp_step(), 4, 9)
    for size in map(int, sizes):
        for name, call in calls_on(size).items():
            report(name, size, call, min(max((4 << 20) // size, 1), 20), 3 if size > 1 << 24 else 5)
    dist.destroy_process_group()
