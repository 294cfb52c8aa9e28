"""A small `Job` that misbehaves, or meets trouble, in the way that its first argument names."""

import atexit
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import popdist.torch
import torch
from torch import nn

SCENE, FOLDER = sys.argv[1], Path(sys.argv[2])
LOSES_LEADER = ("late newcomer", "other version", "own collective")
IS_ODD_ONE = popdist.getInstanceIndex() == 1


def here(scene):
    return scene == SCENE and IS_ODD_ONE


def once(name):
    mark = FOLDER / name
    is_first = not mark.exists()
    mark.touch()
    return is_first


torch.manual_seed(0)
model = nn.Linear(3, 2 if here("other model") else 1)
job = popdist.torch.Job(model, output=FOLDER / "run", checkpoint_every=3)
if job.is_newcomer:
    assert not job.is_leader and popdist.getInstanceIndex() != 0
    popdist.barrier()
    try:
        popdist.all_reduce(torch.ones(1).numpy())
    except popdist.Error as error:
        print(f"newcomer: {error}")
    if SCENE == "late newcomer":
        once("waiting")
        time.sleep(600)
    if SCENE == "other version":
        torch.__version__ = "1.0.0"
        atexit.register(once, "waiting")

data = torch.randn(41 if here("other data") else 40, 3)
for step in job.steps(data, 2, epochs=1000, max_steps=8, num_workers=int(SCENE == "signal")):
    for batch in step:
        model(batch).square().mean().backward()
        if step.number == 4 and here("inner loop left"):
            break
        is_last = popdist.getInstanceIndex() == popdist.getNumInstances() - 1
        if step.number == 4 and SCENE == "deadly step" and is_last:
            raise ValueError("a bad sample")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= (0.2 if here("diverging") else 0.1) * parameter.grad
    if step.number == 4:
        if here("lone break"):
            break
        if here("lone evaluation"):
            job.evaluate(data, lambda batch: {"value": batch[:, 0]})
        if here("signal"):
            # A scheduler signals the data loader's workers too.
            workers = [str(it.pid) for it in multiprocessing.active_children()]
            assert workers
            subprocess.run(["bash", "-c", 'kill -TERM "$@"', "kill", str(os.getpid()), *workers])
        if here("late"):
            time.sleep(600)
        if SCENE in LOSES_LEADER and job.is_leader and once("struck"):
            os.kill(os.getpid(), signal.SIGKILL)
        if SCENE == "own collective":
            popdist.barrier()
    waits = step.number == 6 and SCENE in LOSES_LEADER[:2]
    while waits and not (FOLDER / "waiting").exists():
        time.sleep(0.01)
print("after the loop")
