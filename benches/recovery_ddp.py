"""The peer of recovery.py: DDP on Fashion-MNIST, with checkpoints, for `torchrun --max-restarts`.

Usage: torchrun ... recovery_ddp.py DATA_FOLDER RUN_FOLDER STEPS_PER_CHECKPOINT
It writes metrics.jsonl as poprun-rs does, and trains until it is stopped.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from peers.torch_ddp import MODELS, load_split
from torch import nn

GLOBAL_BATCH = 128


def main() -> None:
    data, run, every = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    images, labels = load_split(data, "train")
    model = MODELS["mlp"]()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    checkpoint, done = run / "checkpoint.pt", 0
    if checkpoint.exists():
        weights, moments, done = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    with open(run / "metrics.jsonl", "a", buffering=1) as log:
        for step in itertools.count(done + 1):
            batch = torch.randint(len(labels), (GLOBAL_BATCH,)).chunk(world)[rank]
            optimizer.zero_grad()
            nn.functional.cross_entropy(ddp(images[batch]), labels[batch]).backward()
            optimizer.step()
            if rank != 0:
                continue
            start = {"start": {"restarts": restarts}} if step == done + 1 else {}
            print(json.dumps({"step": step, "time": time.time(), **start}), file=log)
            if step % every == 0:
                torch.save((model.state_dict(), optimizer.state_dict(), step), run / "partial.pt")
                os.replace(run / "partial.pt", checkpoint)


if __name__ == "__main__":
    main()
