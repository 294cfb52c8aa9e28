#!/usr/bin/env bash
# Accuracy on Fashion-MNIST, a full disk, more chaos, hosts that come and go, and a run folder as
# TensorBoard and Chromium read it. Needs root.
source "$(dirname "$0")/../common.sh"
needs apt python wheel

use_wheel
POPRUN_CHAOS_SEEDS=6..11 cargo test --locked --test train -- --ignored
POPRUN_BINARY=$built/poprun-rs "$peers_bin/python" -m pytest -q tests/train/test_readers.py
