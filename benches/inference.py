"""Inference speed of ResNet-18 and MiniLM, beside ONNX Runtime on the same cores.

Run it with the peers' Python: "$(benches/setup.sh)/env/bin/python" benches/inference.py
It fails if an output differs from ONNX Runtime's, or a speed is below the target.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "poprun-rs"
TARGET = 0.7
Inputs = dict[str, NDArray[Any]]


def resnet18(batch: int) -> tuple[Path, Inputs]:
    path = CACHE / "resnet18.onnx"
    if not path.exists():
        import timm
        import torch

        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
        example, axes = (torch.zeros(2, 3, 224, 224),), [{0: torch.export.Dim.DYNAMIC}]
        program = torch.onnx.export(model, example, input_names=["x"], dynamic_shapes=axes)
        assert program is not None
        CACHE.mkdir(parents=True, exist_ok=True)
        program.save(path)
    return path, {"x": np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)}


def minilm(batch: int) -> tuple[Path, Inputs]:
    tokens = np.random.default_rng(0).integers(1000, 30000, (batch, 128))
    masks = {"attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return Path(path), {"input_ids": tokens, **masks}


def time_theirs(model: Path, inputs: Inputs, threads: int, seconds: float) -> tuple[float, Any]:
    """The median seconds of a run, and the output. The session's threads end with the call."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
    output, times = session.run(None, inputs)[0], list[float]()
    while sum(times) < seconds:
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times), output


def compare(name: str, model: Path, inputs: Inputs, options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        given, result = Path(folder, "inputs"), Path(folder, "outputs")
        save_file(inputs, given)

        def call(*action: object) -> bytes:
            return subprocess.check_output([options.runner, model, given, *map(str, action)])

        ours, theirs = [], []
        for _ in range(options.rounds):
            ours.append(float(call("time", options.threads, options.seconds)))
            seconds, want = time_theirs(model, inputs, options.threads, options.seconds)
            theirs.append(seconds)
        call("outputs", result)
        error = float(np.abs(load_file(result)["0"] - want).max() / np.abs(want).max())
        if options.profile:
            print(call("profile", options.threads).decode(), file=sys.stderr)

    batch = len(want)
    speed, reference = batch / statistics.median(ours), batch / statistics.median(theirs)
    ratio = speed / reference
    print(f"| {name} | {batch} | {speed:.0f} | {reference:.0f} | {ratio:.2f} | {error:.1e} |")
    return ratio >= TARGET and error <= 1e-4


def build_runner() -> Path:
    command = ["cargo", "build", "--release", "-p", "poprun-runtime", "--example", "onnx_runner"]
    subprocess.run(command, cwd=ROOT, check=True)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/examples/onnx_runner"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side gets")
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of a turn")
    parser.add_argument("--runner", type=Path, help="an onnx_runner that is already built")
    parser.add_argument("--profile", action="store_true", help="also show our time for each op")
    options = parser.parse_args()
    options.runner = options.runner or build_runner()

    models = {"ResNet-18, 224×224": resnet18, "MiniLM-L6, 128 tokens": minilm}
    cases = [(name, *load(size)) for name, load in models.items() for size in options.batch_sizes]
    print(f"ONNX Runtime {onnxruntime.__version__}, {options.threads} threads\n")
    print("| Model | Batch | Ours, samples/s | ONNX Runtime | Ratio | Largest difference |")
    print("|---|---|---|---|---|---|")
    passed = [compare(*case, options) for case in cases]
    if not all(passed):
        sys.exit(f"a model is below {TARGET} of ONNX Runtime's speed, or differs by more than 1e-4")


if __name__ == "__main__":
    main()
