#!/usr/bin/env bash
# Evaluation of the whole of Fashion-MNIST's test split.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [ ! -d /usr/share/datasets/fashion-mnist ]; then
    apt-get update -qq
    apt-get install -y -qq dataset-fashion-mnist
fi
cargo test --test evaluate -- --ignored
