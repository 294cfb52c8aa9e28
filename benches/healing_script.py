"""The script that healing.py times: one model and data set, in the loop of each contender.

Every process writes a line to FOLDER/steps-PID for each step that it finishes: the step, its
samples over all processes, the time, and the process's peak memory in KiB.
"""

import argparse
import os
import resource
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from harness import FASHION_MNIST
from peers.torch_ddp import MODELS, load_split
from torch import Tensor, nn
from torch._C._distributed_c10d import TCPStore

Batch = tuple[Tensor, Tensor]
Steps = Iterator[tuple[int, int]]


class Data:
    """A batch is indexed in one go, so that loading slows nobody down."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: Tensor | list[int]) -> Batch:
        indices = torch.as_tensor(indices)
        return self.images[indices], self.labels[indices]

    __getitems__ = __getitem__

    def draw(self, samples: int) -> Batch:
        return self[torch.randint(len(self), (samples,))]


class Training:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.batch_size = options, options.batch_size
        torch.set_num_threads(1)
        torch.manual_seed(0)
        if options.model == "resnet18":
            from torchvision.models import resnet18

            self.model = resnet18(num_classes=10).to(memory_format=torch.channels_last)
            images = torch.rand(512, 3, 64, 64).contiguous(memory_format=torch.channels_last)
            self.data = Data(images, torch.arange(512) % 10)
        else:
            self.model = MODELS[options.model]()
            self.data = Data(*load_split(FASHION_MNIST, "train"))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-3, fused=True)
        torch.manual_seed(os.getpid())

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def take_step(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        backward(model, self.data.draw(self.batch_size))
        optimizer.step()


def backward(model: nn.Module, batch: Batch) -> None:
    loss: Any = nn.functional.cross_entropy(model(batch[0]), batch[1])
    loss.backward()


def plain(it: Training) -> Steps:
    for step in range(1, it.options.steps + 1):
        it.take_step(it.model, it.optimizer)
        yield step, it.batch_size


def job(it: Training) -> Steps:
    import popdist.torch

    every = it.options.checkpoint_every
    output = it.options.folder / "run" if every else None
    job = popdist.torch.Job(it.model, it.optimizer, output=output, checkpoint_every=every)
    samples = it.batch_size * popdist.getNumTotalReplicas()
    for step in job.steps(
        it.data, it.batch_size, 10**6, it.options.steps, drop_remainder=True, collate_fn=tuple
    ):
        for batch in step:
            backward(it.model, batch)
        it.optimizer.step()
        yield step.number, samples


def ddp(it: Training) -> Steps:
    dist.init_process_group("gloo")
    checkpoint, every, done = it.options.folder / "checkpoint.pt", it.options.checkpoint_every, 0
    if checkpoint.exists():
        state, done = torch.load(checkpoint)
        it.load(state)
    model = nn.parallel.DistributedDataParallel(it.model, gradient_as_bucket_view=True)
    for step in range(done + 1, it.options.steps + 1):
        it.take_step(model, it.optimizer)
        yield step, it.batch_size * dist.get_world_size()
        if every and step % every == 0 and dist.get_rank() == 0:
            torch.save((it.state(), step), checkpoint.with_suffix(".partial"))
            os.replace(checkpoint.with_suffix(".partial"), checkpoint)
    dist.destroy_process_group()


def torchft(it: Training) -> Steps:
    """Each process is a replica group of its own, which needs a store."""
    import torchft

    store = TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    timeout = timedelta(seconds=2)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timeout),
        load_state_dict=it.load,
        state_dict=it.state,
        min_replica_size=1,
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        hostname="localhost",
        replica_id=f"group{os.environ['RANK']}",
    )
    model = torchft.DistributedDataParallel(manager, it.model, gradient_as_bucket_view=True)
    optimizer = torchft.Optimizer(manager, it.optimizer)
    while (before := manager.current_step()) < it.options.steps:
        it.take_step(model, optimizer)
        if manager.current_step() > before:
            yield manager.current_step(), it.batch_size * manager.num_participants()


def main() -> None:
    loops = {loop.__name__: loop for loop in (plain, job, ddp, torchft)}
    parser = argparse.ArgumentParser()
    parser.add_argument("loop", choices=loops)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=[*MODELS, "resnet18"], default="mlp")
    parser.add_argument("--batch-size", type=int, default=32, help="for each replica")
    parser.add_argument("--steps", type=int, default=10**8)
    parser.add_argument("--checkpoint-every", type=int)
    options = parser.parse_args()
    with open(options.folder / f"steps-{os.getpid()}", "w", buffering=1) as log:
        for step, samples in loops[options.loop](Training(options)):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            log.write(f"{step} {samples} {time.time()} {peak}\n")


if __name__ == "__main__":
    main()
