"""Times one training loop in Python and in Rust. It fails if Python is over 10% slower.

Run it with a Python that has the wheel installed.
"""

import re
import subprocess
import sys
from functools import partial
from statistics import median

from harness import ROOT, Command, binary, example, hardware, print_table, take_turns

STEPS, ROUNDS, LEAST_SHARE = 400, 31, 0.9


def speed(instances: int, program: Command) -> float:
    command = [binary(), "--num-instances", instances, "--num-replicas", 4, *program, STEPS]
    words = [str(word) for word in command]
    output = subprocess.check_output(words, text=True, stderr=subprocess.DEVNULL)
    return float(re.findall(r"(\d+) samples/s", output)[0])


def main() -> None:
    programs: dict[str, Command] = {
        "Python": [sys.executable, ROOT / "examples/popart_training.py"],
        "Rust": [example("classifier_loop")],
    }
    print(f"{hardware()}\n")
    rows, shares = [], []
    for instances in (1, 2):
        contenders = {name: partial(speed, instances, it) for name, it in programs.items()}
        python, rust = take_turns(contenders, ROUNDS).values()
        # A core's speed changes from second to second, so each run is set against its neighbour.
        shares.append(median(ours / theirs for ours, theirs in zip(python, rust, strict=True)))
        speeds = [f"{median(runs):,.0f}" for runs in (python, rust)]
        rows.append([f"{instances}×{4 // instances}", *speeds, f"{shares[-1]:.2f}×"])
    print_table(["samples/s", "Python", "Rust", "ratio"], rows)
    sys.exit(min(shares) < LEAST_SHARE)


if __name__ == "__main__":
    main()
