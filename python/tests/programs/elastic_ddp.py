"""An ordinary elastic DDP script. It trains until the file `enough` exists."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model, first_step = torch.nn.Linear(4, 1), 0
if Path("snapshot.pt").exists():
    state, first_step = torch.load("snapshot.pt")
    model.load_state_dict(state)
ddp = torch.nn.parallel.DistributedDataParallel(model)
for step in range(first_step, 10**6):
    ddp(torch.ones(2, 4)).sum().backward()
    if dist.get_rank() == 0:
        torch.save((model.state_dict(), step + 1), "snapshot.new")
        os.replace("snapshot.new", "snapshot.pt")
    if step == first_step:
        names = ["WORLD_SIZE", "GROUP_WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"]
        print("start", *map(os.environ.get, names), "resumed" if step else "fresh", flush=True)
    enough = torch.tensor(int(Path("enough").exists()))
    dist.all_reduce(enough)
    if enough:
        break
    time.sleep(0.05)
dist.destroy_process_group()
