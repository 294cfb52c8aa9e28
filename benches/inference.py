"""Inference speed of pretrained networks, beside ONNX Runtime and OpenVINO on the same cores.

Run it with the peers' Python: "$(benches/setup.sh openvino)/env/bin/python" benches/inference.py
It fails if an output differs from ONNX Runtime's, or a speed is below its target.
"""

import argparse
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import openvino
from harness import example, hardware, has_bf16, medians, print_table
from inference_models import MODELS, Inputs
from safetensors.numpy import load_file, save_file

# Our f32 speed, as a multiple of the faster peer's.
TARGETS = dict.fromkeys(MODELS, 1.1) | {"ResNet-18": 1.4, "ResNet-50": 1.4}
# Our bf16 speed, against OpenVINO's on a CPU that has bf16, and against our f32 on any other.
BF16_TARGET = 1.0 if has_bf16() else 0.85
TOLERANCE = 1e-4


def median_seconds(run: Callable[[], object], seconds: float) -> float:
    run()
    times = list[float]()
    while sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def onnx_runtime(model: Path, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options)


def time_onnx_runtime(model: Path, inputs: Inputs, options: argparse.Namespace) -> float:
    """The session's threads spin, so they end with the call."""
    session = onnx_runtime(model, options.threads)
    return median_seconds(lambda: session.run(None, inputs), options.seconds)


def open_vino(
    model: Path, inputs: Inputs, precision: str, options: argparse.Namespace
) -> Callable[[], float]:
    """Fixed shapes and one stream over all threads: what answers one batch soonest."""
    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(value.shape) for name, value in inputs.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": options.threads,
        "INFERENCE_PRECISION_HINT": precision,
        "ENABLE_HYPER_THREADING": True,
    }
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda: median_seconds(lambda: request.infer(inputs), options.seconds)


def compare(
    model: Path, inputs: Inputs, options: argparse.Namespace
) -> tuple[dict[str, float], float]:
    """Each contender's seconds, and our f32 difference as a share of the largest output."""
    with tempfile.TemporaryDirectory() as folder:
        given, result = Path(folder, "inputs"), Path(folder, "outputs")
        save_file(inputs, given)

        def call(*action: object) -> bytes:
            return subprocess.check_output([options.runner, model, given, *map(str, action)])

        def ours(precision: str) -> float:
            return float(call("time", options.threads, options.seconds, precision))

        contenders: dict[str, Callable[[], float]] = {
            "poprun-rs": functools.partial(ours, "f32"),
            "ONNX Runtime": functools.partial(time_onnx_runtime, model, inputs, options),
            "OpenVINO": open_vino(model, inputs, "f32", options),
            "poprun-rs bf16": functools.partial(ours, "bf16"),
        }
        if has_bf16():
            contenders["OpenVINO bf16"] = open_vino(model, inputs, "bf16", options)
        seconds = medians(contenders, options.rounds)
        if options.profile:
            print(call("profile", options.threads, "f32").decode(), file=sys.stderr)
        call("outputs", result)
        got = load_file(result)["0"]
        [want] = onnx_runtime(model, options.threads).run(None, inputs)
    return seconds, float(np.abs(got - want).max() / np.abs(want).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=11, help="turns that each side gets")
    parser.add_argument("--seconds", type=float, default=0.2, help="the length of a turn")
    parser.add_argument("--runner", type=Path, help="an onnx_runner that is already built")
    parser.add_argument("--profile", action="store_true", help="also show our time for each op")
    options = parser.parse_args()
    options.runner = options.runner or example("onnx_runner")

    rows, missed, contenders = [], [], list[str]()
    for name, batch in itertools.product(options.models, options.batch_sizes):
        seconds, error = compare(*MODELS[name](batch), options)
        ratio = min(seconds["ONNX Runtime"], seconds["OpenVINO"]) / seconds["poprun-rs"]
        bf16 = seconds["OpenVINO bf16" if has_bf16() else "poprun-rs"] / seconds["poprun-rs bf16"]
        speeds, contenders = [f"{batch / it:.1f}" for it in seconds.values()], list(seconds)
        rows.append([name, str(batch), *speeds, f"{ratio:.2f}×", f"{bf16:.2f}×", f"{error:.1e}"])
        if ratio < TARGETS[name] or bf16 < BF16_TARGET or error > TOLERANCE:
            missed.append(f"{name} at a batch of {batch}")
    versions = f"ONNX Runtime {onnxruntime.__version__}, OpenVINO {openvino.__version__}"
    print(f"{hardware()}, {options.threads} threads, {versions}\n")
    print_table(["samples/s", "batch", *contenders, "f32 ratio", "bf16 ratio", "difference"], rows)
    if missed:
        sys.exit(f"a target is missed, or a difference is above {TOLERANCE}: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
