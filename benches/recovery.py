"""Times recovery beside torchrun: from `kill -9` of an instance to the next finished step.

Usage: python3 benches/recovery.py [recovery] [checkpoints]
Both train `mlp` on Fashion-MNIST with 2 processes of one thread and a global batch of 128.
It also measures the share of a run's time that the default checkpoints take.
"""

import itertools
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from harness import BENCHES, FASHION_MNIST, binary, chosen_parts, environment, print_table, torchrun

KILLS = 5
STEPS_PER_CHECKPOINT = 100
PATIENCE_SECONDS = 120
T = TypeVar("T")


def wait_for(probe: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (found := probe()) is None:
        if time.monotonic() > deadline:
            raise TimeoutError("the job made no progress")
        time.sleep(0.1)
    return found


def records(run: Path) -> list[dict[str, Any]]:
    path = run / "metrics.jsonl"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in whole_lines]


def first_step(run: Path, restarts: int) -> dict[str, Any]:
    """The record of the first step after so many restarts. It holds the time at which it ended."""

    def probe() -> dict[str, Any] | None:
        return next(
            (r for r in records(run) if r.get("start", {}).get("restarts") == restarts), None
        )

    return wait_for(probe)


def find_rank(parent: int, rank: int) -> int | None:
    """The descendant of `parent` that has this RANK."""
    for children in Path(f"/proc/{parent}/task").glob("*/children"):
        for child in map(int, children.read_text().split()):
            if f"RANK={rank}".encode() in Path(f"/proc/{child}/environ").read_bytes().split(b"\0"):
                return child
            if found := find_rank(child, rank):
                return found
    return None


def await_step(run: Path, step: float) -> None:
    wait_for(lambda: records(run)[-1]["step"] > step or None)


def time_recoveries(command: list[str], run: Path) -> list[float]:
    quiet = subprocess.DEVNULL
    # With the store that torchrun shares by default, restarted workers may dial dead peers' ports.
    variables = environment() | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    job = subprocess.Popen(command, stdout=quiet, stderr=quiet, env=variables)
    seconds = []
    try:
        for restarts in range(KILLS):
            await_step(run, first_step(run, restarts)["step"] + 1.5 * STEPS_PER_CHECKPOINT)
            victim = wait_for(lambda: find_rank(job.pid, 1))
            killed = time.time()
            os.kill(victim, signal.SIGKILL)
            resumed = first_step(run, restarts + 1)
            if resumed["step"] <= STEPS_PER_CHECKPOINT:
                raise RuntimeError("the job started over")
            seconds.append(resumed["time"] - killed)
    finally:
        job.terminate()
        job.wait()
    return seconds


def ours(run: Path, options: str) -> list[str]:
    launch = f"--num-instances 2 --threads 1 --max-restarts {KILLS}"
    job = f"train --json --data {FASHION_MNIST} --batch-size 64 {options}"
    return [str(binary()), *launch.split(), *job.split(), "--output", str(run)]


def theirs(run: Path) -> list[str]:
    script = [BENCHES / "recovery_ddp.py", FASHION_MNIST, run, STEPS_PER_CHECKPOINT]
    return [str(word) for word in [*torchrun(2), "--max-restarts", KILLS, *script]]


def recovery() -> None:
    options = f"--epochs 1000 --checkpoint-every {STEPS_PER_CHECKPOINT}"
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        times = {
            "poprun-rs": time_recoveries(ours(Path(one), options), Path(one)),
            "torchrun": time_recoveries(theirs(Path(other)), Path(other)),
        }
    figures = {name: (statistics.median(it), min(it), max(it)) for name, it in times.items()}
    rows = [[name, *(f"{seconds:.2f} s" for seconds in row)] for name, row in figures.items()]
    print_table(["from the kill to the next step", "median", "least", "most"], rows)
    print(f"{figures['torchrun'][0] / figures['poprun-rs'][0]:.1f} times as fast\n")


def checkpoints() -> None:
    """Compares the steps that a checkpoint's pause and write fall in with those just around."""
    written: dict[int, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        run, quiet = Path(folder), subprocess.DEVNULL
        with subprocess.Popen(ours(run, "--epochs 20"), stdout=quiet, stderr=quiet) as job:
            while job.poll() is None:
                for path in run.glob("checkpoints/step-*.safetensors"):
                    written.setdefault(int(path.stem.removeprefix("step-")), path.stat().st_ctime)
                time.sleep(0.2)
        steps = records(run)
    gaps = {
        after["step"]: after["time"] - before["time"]
        for before, after in itertools.pairwise(steps)
        if "accuracy" not in before  # That gap holds the scoring.
    }
    lost = 0.0
    for saved, renamed in written.items():
        # The old checkpoint is removed after the rename, so the window runs on a little.
        slowed = {r["step"] for r in steps[saved:] if r["time"] < renamed + 0.02} & gaps.keys()
        around = range(saved - 200, saved + len(slowed) + 200)
        usual = statistics.mean(gaps[step] for step in (set(around) - slowed) & gaps.keys())
        lost += sum(gaps[step] - usual for step in slowed)
    total = sum(gaps.values())
    row = [str(len(written)), f"{lost:.3f} s", f"{total:.1f} s", f"{100 * lost / total:.1f}%"]
    print_table(["default checkpoints", "time lost", "of", "share"], [row])


if __name__ == "__main__":
    chosen_parts({"recovery": recovery, "checkpoints": checkpoints})
