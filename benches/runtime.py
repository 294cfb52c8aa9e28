"""Times parts of the runtime beside their peers and limits, and prints Markdown.

python3 benches/runtime.py [product] [pipeline] [roi-align]
"""

import math
import statistics
import subprocess
import sys
import tempfile

import harness
from harness import BENCHES, Json

ROUNDS = 5


def ours(name: str) -> Json:
    return harness.result(["cargo", "bench", "--locked", "--bench", "runtime", "--", name])


def product() -> None:
    with tempfile.TemporaryDirectory() as folder:
        peak = f"{folder}/fma_peak"
        subprocess.run(
            ["gcc", "-O2", "-march=native", BENCHES / "fma_peak.c", "-o", peak], check=True
        )
        contenders = {
            "ours": lambda: float(ours("product")["gflops"]),
            "peak": lambda: float(harness.result([peak])["gflops"]),
        }
        rates = harness.medians(contenders, ROUNDS)
    row = [f"{rates['ours']:.1f}", f"{rates['peak']:.1f}", f"{rates['ours'] / rates['peak']:.0%}"]
    harness.print_table(["GFLOP/s of a 1024³ product, one thread", "FMA peak", "share"], [row])


def pipeline() -> None:
    runs = [ours("pipeline") for _ in range(ROUNDS)]
    one, two = (statistics.median(run[key] for run in runs) for key in ["one_stage", "two_stages"])
    row = [f"{one * 1e3:.0f}", f"{two * 1e3:.0f}", f"{one / two:.2f}×"]
    harness.print_table(["ms for a step on one stage", "on two", "speed-up"], [row])


def roi_align() -> None:
    own = ours("roi-align")
    peer = harness.result([harness.peers() / "env/bin/python", BENCHES / "torch_roi_align.py"])
    if not math.isclose(own["sum"], peer["sum"], rel_tol=1e-3):
        sys.exit(f"the outputs differ: their sums are {own['sum']} and {peer['sum']}")
    times = [f"{run['seconds'] * 1e3:.0f}" for run in [own, peer]]
    row = [*times, f"{peer['seconds'] / own['seconds']:.1f}×"]
    harness.print_table(["ms for RoIAlign, forward and backward", "torchvision", "speed-up"], [row])


if __name__ == "__main__":
    harness.chosen_parts({"product": product, "pipeline": pipeline, "roi-align": roi_align})
