"""Inference speed of ResNet-18 and MiniLM, beside ONNX Runtime on the same cores.

Run it with the peers' Python: "$(benches/setup.sh)/env/bin/python" benches/inference.py
It fails if an output differs from ONNX Runtime's, or a speed is below the target.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from harness import example, hardware, medians, print_table
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "poprun-rs"
TARGET = 1.0
TOLERANCE = 1e-4
Inputs = dict[str, NDArray[Any]]


def resnet18(batch: int) -> tuple[Path, Inputs]:
    path = CACHE / "resnet18.onnx"
    if not path.exists():
        import timm
        import torch

        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
        example, axes = (torch.zeros(2, 3, 224, 224),), [{0: torch.export.Dim.DYNAMIC}]
        program = torch.onnx.export(
            model, example, input_names=["x"], dynamic_shapes=axes, verbose=False
        )
        assert program is not None
        CACHE.mkdir(parents=True, exist_ok=True)
        program.save(path)
    return path, {"x": np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)}


def minilm(batch: int) -> tuple[Path, Inputs]:
    tokens = np.random.default_rng(0).integers(1000, 30000, (batch, 128))
    masks = {"attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return Path(path), {"input_ids": tokens, **masks}


def reference(model: Path, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options)


def time_reference(model: Path, inputs: Inputs, threads: int, seconds: float) -> float:
    """The median seconds of a run. The session's threads end with the call."""
    session, times = reference(model, threads), list[float]()
    session.run(None, inputs)
    while sum(times) < seconds:
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(model: Path, inputs: Inputs, options: argparse.Namespace) -> tuple[float, float, float]:
    """Our seconds for a run, theirs, and the difference as a share of the largest output."""
    with tempfile.TemporaryDirectory() as folder:
        given, result = Path(folder, "inputs"), Path(folder, "outputs")
        save_file(inputs, given)

        def call(*action: object) -> bytes:
            return subprocess.check_output([options.runner, model, given, *map(str, action)])

        contenders = {
            "ours": lambda: float(call("time", options.threads, options.seconds)),
            "theirs": lambda: time_reference(model, inputs, options.threads, options.seconds),
        }
        seconds = medians(contenders, options.rounds)
        if options.profile:
            print(call("profile", options.threads).decode(), file=sys.stderr)
        call("outputs", result)
        got, [want] = load_file(result)["0"], reference(model, options.threads).run(None, inputs)
    return seconds["ours"], seconds["theirs"], float(np.abs(got - want).max() / np.abs(want).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=9, help="turns that each side gets")
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of a turn")
    parser.add_argument("--runner", type=Path, help="an onnx_runner that is already built")
    parser.add_argument("--profile", action="store_true", help="also show our time for each op")
    options = parser.parse_args()
    options.runner = options.runner or example("onnx_runner")

    models = {"ResNet-18, 224×224": resnet18, "MiniLM-L6, 128 tokens": minilm}
    rows, passed = [], True
    for (name, load), batch in itertools.product(models.items(), options.batch_sizes):
        model, inputs = load(batch)
        ours, theirs, error = compare(model, inputs, options)
        speeds = [f"{batch / ours:.0f}", f"{batch / theirs:.0f}", f"{theirs / ours:.2f}"]
        rows.append([name, str(batch), *speeds, f"{error:.1e}"])
        passed &= theirs / ours >= TARGET and error <= TOLERANCE
    print(f"{hardware()}, {options.threads} threads, ONNX Runtime {onnxruntime.__version__}\n")
    print_table(["Model", "Batch", "Ours, samples/s", "ONNX Runtime", "Ratio", "Difference"], rows)
    if not passed:
        sys.exit(f"a ratio is below {TARGET}, or a difference is above {TOLERANCE}")


if __name__ == "__main__":
    main()
