#!/usr/bin/env bash
# ONNX's node tests, and whole models against ONNX Runtime and PyTorch.
# The two pretrained models come from Hugging Face.
source "$(dirname "$0")/../common.sh"
needs apt python build

ONNX_RUNNER=$built/examples/onnx_runner POPRUN_BINARY=$built/poprun-rs \
    "$peers_bin/python" -m pytest -q tests/onnx
