"""How much of the exchange hides behind the backward pass, on a link that makes them equally long.

sudo "$(benches/setup.sh)/env/bin/python" benches/overlap.py     (needs iproute2)
Two hosts have a core each. The hidden share is 1 - (step - step with no exchange) / exchange.
It fails if that is under 70%.
"""

import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import harness
import namespaces
from harness import BENCHES, FASHION_MNIST, Command

ROUNDS, TARGET = 5, 0.7
# The least that lets a 64 KiB segment through whole. Cutting it into packets would cost the hosts
# work that a network card does for them.
BURST_KIB = 72
CORES = sorted(os.sched_getaffinity(0))[:2]


def on_each_core(*arguments: str | int | Path) -> list[Command]:
    return [["taskset", "-c", core, harness.binary(), *arguments] for core in CORES]


def measure(hosts: list[str], folder: Path, job: Command, batch: int, steps: int) -> list[float]:
    """The seconds of the backward pass, the exchange, a step with no exchange, and a whole step."""
    # A job of one updates twice the weights. With SGD, that adds little to its step.
    options = f"--optimizer sgd --batch-size {batch} --max-steps {steps} --json"
    train: Command = ["train", *job, *options.split()]
    trace, run = folder / "trace.json", folder / "run"
    harness.result([*on_each_core(*train)[0], "--trace", trace, "--output", run, "--overwrite"])
    events = json.loads(trace.read_text())["traceEvents"]
    traced = sum(it["name"] == "optimizer" for it in events)
    backward = sum(it["dur"] for it in events if it.get("cat") == "backward") / traced / 1e6
    size = (run / "model.safetensors").stat().st_size // 4 * 4

    def exchange() -> float:
        bench = on_each_core("bench", "all-reduce", "--json", "--bytes", size)
        return float(namespaces.result(hosts, bench, {})["seconds"])

    def apart() -> float:
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(harness.result, on_each_core(*train)))
        return sum(batch / float(it["samples_per_second"]) for it in results) / 2

    def together() -> float:
        result = namespaces.result(hosts, on_each_core(*train), {})
        return 2 * batch / float(result["samples_per_second"])

    rate = 8 * size / backward
    namespaces.shape(hosts, rate, BURST_KIB)
    # The first rate leaves out the packets' headers.
    namespaces.shape(hosts, rate * exchange() / backward, BURST_KIB)
    parts = {part.__name__: part for part in [exchange, apart, together]}
    return [backward, *harness.medians(parts, ROUNDS).values()]


def main() -> None:
    rows, shares = [], []
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        harness.json_lines([sys.executable, BENCHES / "torch_resnet.py", "--export", folder])
        hosts = namespaces.make_hosts(cleanup, 2)
        resnet: Command = ["--model", folder / "resnet18.onnx", "--data", folder / "images.npz"]
        cnn: Command = ["--model", "cnn", "--data", FASHION_MNIST]
        cases: dict[str, tuple[Command, int, int]] = {
            "`cnn`, a batch of 64": (cnn, 64, 120),
            "`cnn`, a batch of 256": (cnn, 256, 40),
            "ResNet-18 at 64×64, a batch of 32": (resnet, 32, 6),
            "ResNet-18 at 64×64, a batch of 128": (resnet, 128, 5),
        }
        for name, case in cases.items():
            _, exchange, apart, together = seconds = measure(hosts, folder, *case)
            shares.append(1 - (together - apart) / exchange)
            rows.append([name, *(f"{it * 1e3:.1f}" for it in seconds), f"{shares[-1]:.0%}"])
    header = ["ms", "backward pass", "exchange", "step with no exchange", "step", "hidden"]
    harness.print_table(header, rows)
    sys.exit(f"missed: {TARGET:.0%} hidden" if min(shares) < TARGET else 0)


if __name__ == "__main__":
    main()
