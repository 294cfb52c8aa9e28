"""Times the PyTorch backend "popdist" beside Gloo with 2 instances, and prints Markdown.

python3 benches/all_reduce_torch.py [--only all-reduce|ddp] [--runs 3]

It builds the wheel, and needs Debian's dataset-fashion-mnist.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from all_reduce import PEERS, SIZES, Command, print_table, race, results
from harness import ROOT, peers

BACKENDS = ["popdist", "gloo"]


def compare_all_reduce(job: Command, runs: int) -> None:
    script, sizes = PEERS / "torch_allreduce.py", [str(size) for size in SIZES]
    timings = race({backend: [*job, script, backend, *sizes] for backend in BACKENDS}, runs)
    shares = [f"{timings['popdist'][size] / timings['gloo'][size]:.3f}" for size in SIZES]
    targets = ["0.1" if size < 1 << 20 else "0.5" for size in SIZES]
    print_table("all_reduce, µs", timings, {"share of Gloo": shares, "target": targets})


def compare_ddp(job: Command, runs: int) -> None:
    rates: dict[str, list[float]] = {backend: [] for backend in BACKENDS}
    for _ in range(runs):
        for backend in BACKENDS:
            command = [*job, PEERS / "torch_ddp.py", "--model", "mlp", "--backend", backend]
            rates[backend].append(results(command)[-1]["samples_per_second"])
    ours, gloo = (statistics.median(rates[backend]) for backend in BACKENDS)
    print(f"DDP, mlp: {ours:,.0f} samples/s against Gloo's {gloo:,.0f}, or {ours / gloo:.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["all-reduce", "ddp"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--wheel", type=Path, help="use this wheel, and build none")
    arguments = parser.parse_args()
    python = peers() / "env/bin/python"
    with tempfile.TemporaryDirectory() as site:
        install: Command = [python, "-m", "pip", "install", "-q", "--no-deps", "--target", site]
        subprocess.run([*install, arguments.wheel or ROOT], check=True)
        os.environ["PYTHONPATH"] = site
        job: Command = [Path(site, "bin/poprun-rs"), "--num-instances", "2", python]
        if arguments.only != "ddp":
            compare_all_reduce(job, arguments.runs)
        if arguments.only != "all-reduce":
            compare_ddp(job, arguments.runs)


if __name__ == "__main__":
    main()
