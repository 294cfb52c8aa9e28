#!/usr/bin/env bash
# The runtime's tests, with debug assertions and overflow checks on in the kernels too.
source "$(dirname "$0")/../common.sh"

cargo test --locked -p poprun-runtime -p poprun-cpu --config runtime/checked.toml
