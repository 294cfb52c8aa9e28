#!/usr/bin/env bash
# ONNX's node tests, and whole models against ONNX Runtime and PyTorch.
# The two pretrained models come from Hugging Face.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$(benches/setup.sh)/env/bin/python
"$python" -m pip install -q pytest
cargo build -p poprun-runtime --example onnx_runner
ONNX_RUNNER=$(realpath "${CARGO_TARGET_DIR:-target}/debug/examples/onnx_runner") \
    "$python" -m pytest -q tests/onnx
