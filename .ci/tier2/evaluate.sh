#!/usr/bin/env bash
# Evaluation of the whole of Fashion-MNIST's test split.
source "$(dirname "$0")/../common.sh"
needs apt

cargo test --locked --test evaluate -- --ignored
