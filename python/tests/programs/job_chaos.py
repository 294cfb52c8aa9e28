"""A `Job` whose instances strike themselves at chosen moments. See `test_job_chaos.py`.

Its arguments are a folder, the faults as JSON, and how many instances the job should end with.
Each process lists its steps in that folder.
"""

# ruff: noqa: E402
import gc
import json
import os
import sys
import threading
import time
from pathlib import Path

# Collecting takes a quarter of the time of importing PyTorch, which is most of a trial.
gc.disable()
import popdist.torch
import torch
from popdist.torch._loop.gradients import Gradients
from popdist.torch._loop.keeper import Keeper
from popdist.torch._loop.team import Team
from torch import nn

gc.freeze()
gc.enable()

STEPS = 40
FOLDER, FAULTS = Path(sys.argv[1]), json.loads(sys.argv[2])
SEAT = int(os.environ["LOCAL_RANK"])
IS_REPLACEMENT = bool(os.environ["POPDIST_REPLACES"])
SEATS = int(sys.argv[3])
current_step = 0


def reach(moment):
    for number, fault in enumerate(FAULTS):
        mark = FOLDER / f"struck-{number}"
        is_due = IS_REPLACEMENT or current_step >= fault["step"]
        if (fault["moment"], fault["seat"]) == (moment, SEAT) and is_due and not mark.exists():
            mark.write_text(str(os.getpid()))
            if not fault["delay"]:
                os.kill(os.getpid(), fault["signal"])
            timer = threading.Timer(fault["delay"], os.kill, (os.getpid(), fault["signal"]))
            timer.start()
            timers.append(timer)


def watch(kind, method, moment):
    inner = getattr(kind, method)

    def watched(*arguments, **options):
        reach(moment)
        result = inner(*arguments, **options)
        reach(f"after {moment}")
        return result

    setattr(kind, method, watched)


class Momentum:
    """Stands for `torch.optim`, whose imports would double the time of a trial."""

    def __init__(self, parameters):
        self.parameters, self.velocities = [*parameters], {}

    def state_dict(self):
        return self.velocities

    def load_state_dict(self, state):
        self.velocities = state

    @torch.no_grad()
    def step(self):
        for place, parameter in enumerate(self.parameters):
            self.velocities[place] = 0.9 * self.velocities.get(place, 0) + parameter.grad
            parameter -= 0.01 * self.velocities[place]


def score(batch):
    reach("evaluation")
    return {"loss": nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")}


def linger_for_newcomers():
    """Keeps the job from ending before a replacement has imported PyTorch."""
    deadline = time.monotonic() + 2
    is_short = popdist.getNumInstances() < SEATS and job.is_leader and current_step > 20
    while is_short and not job._team.member.has_newcomer and time.monotonic() < deadline:
        time.sleep(0.01)


timers = []
watch(Gradients, "average", "sum")
watch(Team, "regroup", "rejoin")
watch(Keeper, "_pass_on_state", "admission")
watch(Keeper, "save", "checkpoint")

torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(200, 300), torch.randint(4, (200,)))
model = nn.Sequential(nn.Linear(300, 800), nn.BatchNorm1d(800), nn.Dropout(), nn.Linear(800, 4))
optimizer = Momentum(model.parameters())
job = popdist.torch.Job(model, optimizer, output=FOLDER / "run", checkpoint_every=4)
job.state["scores"] = []
with open(FOLDER / f"steps-{os.getpid()}", "w", buffering=1) as log:
    for step in job.steps(data, 4, epochs=9, max_steps=STEPS):
        current_step = step.number
        linger_for_newcomers()
        for inputs, labels in step:
            loss = nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            step.record(loss=loss)
        optimizer.step()
        print(step.number, file=log)
        if step.number % 5 == 0:
            job.state["scores"].append(job.evaluate(data, score)["loss"])
        for timer in timers:
            timer.join()
print(json.dumps({"pid": os.getpid(), "scores": job.state["scores"]}))
