"""Times the admission of a node, and `--balance`, for `train` and for `Job`.

Usage: python benches/elastic.py [admission] [balance]
It needs an environment with PyTorch and this package, such as all.sh makes. It fails if a target is
missed.
"""

import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harness import FASHION_MNIST, Command, chosen_parts, medians, print_table
from healing import LAUNCHER, script, supervised
from recovery import wait_for

ARRIVALS, ROUNDS, SETTLING_SECONDS, TIMED_SECONDS = 5, 3, 6, 6
missed: list[str] = []


class Step(NamedTuple):
    time: float
    samples: int
    instances: int


def program(name: str, folder: Path, model: str, batch_size: int) -> Command:
    options = f"--model {model} --batch-size {batch_size} --checkpoint-every 1000000"
    if name == "Job":
        return [sys.executable, *script("job", folder, options)]
    train = ["train", "--data", str(FASHION_MNIST), "--epochs", "1000", "--output", f"{folder}/run"]
    return [*train, *options.split()]


def steps(folder: Path) -> list[Step]:
    path, found, instances = folder / "run/metrics.jsonl", [], 0
    for line in map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else []):
        instances = line.get("start", {}).get("instances", instances)
        found.append(Step(line["time"], line["samples"], instances))
    return found


def await_instances(folder: Path, count: int) -> None:
    def has_them() -> bool | None:
        time.sleep(0.3)
        return [step.instances for step in steps(folder)[-5:]] == [count] * 5 or None

    wait_for(has_them)


def pauses(name: str) -> tuple[list[float], list[float]]:
    """How much longer than usual the steps are at which a second node comes, and goes."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = (
        f"--nnodes 1:2 --rdzv-endpoint localhost:{port} --threads 1 --transport tcp --encrypt on"
    )
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        node = [LAUNCHER, *launch.split(), *program(name, folder, "mlp", 32)]
        with supervised(node):
            for _ in range(ARRIVALS):
                await_instances(folder, 1)
                with supervised(node):
                    await_instances(folder, 2)
            await_instances(folder, 1)
        pairs = [*itertools.pairwise(steps(folder))]
    usual = statistics.median(b.time - a.time for a, b in pairs)
    changes = [b.time - a.time - usual for a, b in pairs if a.instances != b.instances]
    return changes[0::2], changes[1::2]


def admission() -> None:
    rows = []
    for name in ["train", "Job"]:
        coming, going = pauses(name)
        rows.append(
            [name, *(f"{statistics.median(it):.3f} ({max(it):.3f})" for it in (coming, going))]
        )
        if statistics.median(coming) > 0.2:
            missed.append(f"the pause of {name}")
    print_table(["pause, s: median (most)", "a node comes", "it goes"], rows)


@contextmanager
def two_rivals_on(core: int) -> Iterator[None]:
    """They leave an instance a third of that core, each in a session of its own as it is."""
    with ExitStack() as cleanup:
        for _ in range(2):
            words = ["taskset", "-c", str(core), "sh", "-c", "while :; do :; done"]
            rival = cleanup.enter_context(subprocess.Popen(words, start_new_session=True))
            cleanup.callback(rival.kill)
        yield


def speed(name: str, *options: str) -> float:
    launch = ["-n", "2", "--num-replicas", "8", "--bind-to", "core", *options]
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        with supervised([LAUNCHER, *launch, *program(name, folder, "cnn", 32)]):
            await_instances(folder, 2)
            with two_rivals_on(max(os.sched_getaffinity(0))):
                began = time.time() + SETTLING_SECONDS
                time.sleep(SETTLING_SECONDS + TIMED_SECONDS)
        first, *rest = (it for it in steps(folder) if began <= it.time < began + TIMED_SECONDS)
    return sum(it.samples for it in rest) / (rest[-1].time - first.time)


def balance() -> None:
    rows = []
    for name in ["train", "Job"]:
        contenders = {"even": partial(speed, name), "balanced": partial(speed, name, "--balance")}
        even, balanced = medians(contenders, ROUNDS).values()
        rows.append([name, f"{even:,.0f}", f"{balanced:,.0f}", f"{balanced / even:.2f}×"])
        if balanced < 1.6 * even:
            missed.append(f"--balance for {name}")
    print_table(["samples/s", "even", "`--balance`", "ratio"], rows)


if __name__ == "__main__":
    chosen_parts({"admission": admission, "balance": balance})
    sys.exit(f"missed: {'; '.join(missed)}" if missed else 0)
