#!/usr/bin/env bash
# Accuracy on Fashion-MNIST, a full disk, more chaos (a cut link among it), and a run folder as
# TensorBoard and Chromium read it. Needs root.
set -euo pipefail
cd "$(dirname "$0")/../.."

packages=(chromium dataset-fashion-mnist iproute2 openssh-client openssh-server)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -q
    DEBIAN_FRONTEND=noninteractive apt-get install -y -q --no-install-recommends "${packages[@]}"
fi
python=$(benches/setup.sh)/env/bin/python
"$python" -m pip install -q pytest tensorboard

POPRUN_CHAOS_SEEDS=6..10 cargo test --test train -- --ignored
POPRUN_BINARY=$(realpath "${CARGO_TARGET_DIR:-target}/debug/poprun-rs") \
    "$python" -m pytest -q tests/train/test_readers.py
