#!/usr/bin/env bash
# ONNX's node tests, and whole models against ONNX Runtime and PyTorch.
# The two pretrained models come from Hugging Face.
set -euo pipefail
cd "$(dirname "$0")/../.."
if [ ! -d /usr/share/datasets/fashion-mnist ]; then
    apt-get update -qq
    apt-get install -y -qq dataset-fashion-mnist
fi
python=$(benches/setup.sh)/env/bin/python
"$python" -m pip install -q pytest
# This reuses the first tier's build, which has the examples.
cargo test --locked --no-run --quiet
built=$(realpath "${CARGO_TARGET_DIR:-target}/debug")
ONNX_RUNNER=$built/examples/onnx_runner POPRUN_BINARY=$built/poprun-rs \
    "$python" -m pytest -q tests/onnx
