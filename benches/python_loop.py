"""Times one training loop in Python and in Rust. It fails if Python is over 10% slower.

Run it with a Python that has the wheel installed.
"""

import re
import subprocess
import sys
from functools import partial

from harness import ROOT, Command, binary, example, hardware, medians, print_table

STEPS, ROUNDS, LEAST_SHARE = 1000, 5, 0.9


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
    speeds = {
        f"{instances}×{4 // instances}": medians(
            {name: partial(speed, instances, program) for name, program in programs.items()}, ROUNDS
        )
        for instances in (1, 2)
    }
    shares = {layout: both["Python"] / both["Rust"] for layout, both in speeds.items()}
    rows = [
        [layout, f"{both['Python']:,.0f}", f"{both['Rust']:,.0f}", f"{shares[layout]:.2f}×"]
        for layout, both in speeds.items()
    ]
    print_table(["samples/s", "Python", "Rust", "ratio"], rows)
    sys.exit(min(shares.values()) < LEAST_SHARE)


if __name__ == "__main__":
    main()
