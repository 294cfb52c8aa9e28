"""Times the PyTorch backend "popdist" beside Gloo, on 2 and 4 processes.

Usage: python benches/torch_backend.py [collectives] [training]
It needs an environment with PyTorch and this package, such as all.sh makes, and Debian's
dataset-fashion-mnist. It fails if a target is missed.
"""

import statistics
import sys
from functools import partial
from pathlib import Path

from all_reduce import PEERS, SIZES, size_name
from harness import (
    BENCHES,
    Command,
    chosen_parts,
    json_lines,
    medians,
    print_table,
    result,
    take_turns,
)

BACKENDS, PROCESSES, ROUNDS = ["popdist", "gloo"], [2, 4], 3
SCRIPT = BENCHES / "torch_backend_script.py"
missed: list[str] = []


def job(processes: int) -> Command:
    launcher = Path(sys.executable).with_name("poprun-rs")
    return [launcher, "-n", processes, "--threads", 1, sys.executable]


def time_collectives(processes: int, backend: str) -> dict[tuple[str, int], float]:
    lines = json_lines([*job(processes), SCRIPT, backend, "collectives", *SIZES])
    return {(it["name"], it["bytes"]): it["seconds"] for it in lines}


def collectives() -> None:
    for processes in PROCESSES:
        runs = take_turns({it: partial(time_collectives, processes, it) for it in BACKENDS}, ROUNDS)
        rows: dict[str, list[str]] = {}
        for case in runs["gloo"][0]:
            ours, gloo = (statistics.median(it[case] for it in runs[name]) for name in BACKENDS)
            rows.setdefault(case[0], [f"`{case[0]}`"]).append(f"{gloo / ours:.1f}×")
            if ours >= gloo:
                missed.append(f"{case[0]} of {size_name(case[1])} on {processes}")
        print_table([f"{processes} processes", *map(size_name, SIZES)], rows.values())


def ddp_seconds(processes: int, backend: str) -> float:
    command = [*job(processes), PEERS / "torch_ddp.py", "--model", "mlp", "--backend", backend]
    return 128 / float(result(command)["samples_per_second"])


def fsdp_seconds(processes: int, backend: str) -> float:
    return float(result([*job(processes), SCRIPT, backend, "fsdp"])["seconds"])


def training() -> None:
    rows = []
    for name, step, target in [("DDP", ddp_seconds, 1.7), ("FSDP2", fsdp_seconds, 1.3)]:
        for processes in PROCESSES:
            ours, gloo = medians(
                {it: partial(step, processes, it) for it in BACKENDS}, ROUNDS
            ).values()
            rows.append(
                [
                    f"{name} on {processes}",
                    f"{ours * 1e3:.1f}",
                    f"{gloo * 1e3:.1f}",
                    f"{gloo / ours:.2f}×",
                ]
            )
            if gloo < target * ours:
                missed.append(rows[-1][0])
    print_table(["ms a step", "popdist", "Gloo", "speed"], rows)


if __name__ == "__main__":
    chosen_parts({"collectives": collectives, "training": training})
    sys.exit(f"missed: {'; '.join(missed)}" if missed else 0)
