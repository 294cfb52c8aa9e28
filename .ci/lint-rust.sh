#!/usr/bin/env bash
# rustfmt and Clippy, on the workspace and on the fuzz targets.
source "$(dirname "$0")/common.sh"

cargo fmt --all --check
cargo clippy --locked --workspace --all-targets -- -D warnings

# Each fuzz folder is a workspace of its own. With the main workspace's versions, profile and
# build folder, it finds most of its dependencies already checked.
export CARGO_PROFILE_DEV_OPT_LEVEL=1 CARGO_PROFILE_DEV_DEBUG=false
# Clippy links nothing, so libFuzzer need not be compiled.
export CUSTOM_LIBFUZZER_PATH=/dev/null
for fuzz in */fuzz; do
    cp Cargo.lock "$fuzz"
    cargo fmt --manifest-path "$fuzz/Cargo.toml" --check
    cargo clippy --manifest-path "$fuzz/Cargo.toml" --target-dir "$(dirname "$built")" -- -D warnings
done
