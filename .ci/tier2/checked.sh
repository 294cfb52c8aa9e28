#!/usr/bin/env bash
# The runtime's tests, with debug assertions and overflow checks on in the kernels too.
source "$(dirname "$0")/../common.sh"

# Naming no package keeps the features of the tests' build, so no dependency is compiled again.
cargo test --locked --test runtime --config runtime/checked.toml
