"""Times the PyTorch backend "popdist" beside Gloo with 2 instances, and prints Markdown.

python3 benches/all_reduce_torch.py [--only all-reduce|ddp] [--runs 3]

It builds the wheel, and needs Debian's dataset-fashion-mnist.
"""

import argparse
import functools
import os
import subprocess
import tempfile
from pathlib import Path

from all_reduce import PEERS, SIZES, print_timings, race
from harness import ROOT, Command, medians, peers, result

BACKENDS = ["popdist", "gloo"]


def compare_all_reduce(job: Command, runs: int) -> None:
    script, sizes = PEERS / "torch_allreduce.py", [str(size) for size in SIZES]
    timings = race({backend: [*job, script, backend, *sizes] for backend in BACKENDS}, runs)
    shares = [f"{timings['popdist'][size] / timings['gloo'][size]:.3f}" for size in SIZES]
    targets = ["0.1" if size < 1 << 20 else "0.5" for size in SIZES]
    print_timings("all_reduce, µs", timings, {"share of Gloo": shares, "target": targets})


def compare_ddp(job: Command, runs: int) -> None:
    def rate(backend: str) -> float:
        command = [*job, PEERS / "torch_ddp.py", "--model", "mlp", "--backend", backend]
        return float(result(command)["samples_per_second"])

    ours, gloo = medians({it: functools.partial(rate, it) for it in BACKENDS}, runs).values()
    print(f"DDP, mlp: {ours:,.0f} samples/s against Gloo's {gloo:,.0f}, or {ours / gloo:.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["all-reduce", "ddp"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--wheel", type=Path, help="use this wheel, and build none")
    arguments = parser.parse_args()
    python = peers() / "env/bin/python"
    with tempfile.TemporaryDirectory() as site:
        install: list[str | Path] = [
            python,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--target",
            site,
        ]
        subprocess.run([*install, arguments.wheel or ROOT], check=True)
        os.environ.update(PYTHONPATH=site, OMP_NUM_THREADS="1")
        job: Command = [Path(site, "bin/poprun-rs"), "--num-instances", "2", python]
        if arguments.only != "ddp":
            compare_all_reduce(job, arguments.runs)
        if arguments.only != "all-reduce":
            compare_ddp(job, arguments.runs)


if __name__ == "__main__":
    main()
