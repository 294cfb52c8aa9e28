#!/usr/bin/env bash
# Fuzzes the ONNX importer on stable Rust: run.sh [SECONDS]. It also runs under `cargo fuzz`.
set -euo pipefail
cd "$(dirname "$0")"

host=$(rustc -vV | sed -n 's/^host: //p')
coverage="-Cpasses=sancov-module"
for flag in level=4 inline-8bit-counters pc-table trace-compares; do
    coverage+=" -Cllvm-args=-sanitizer-coverage-$flag"
done
RUSTFLAGS="--cfg fuzzing $coverage" cargo build --release --target "$host"

mkdir -p artifacts
if [ ! -d corpus/onnx ]; then
    "$(../../benches/setup.sh)/env/bin/python" ../../tests/onnx/fuzz_seeds.py corpus/onnx
fi
"target/$host/release/onnx" corpus/onnx -max_total_time="${1:-300}" -max_len=8192 \
    -malloc_limit_mb=1024 -rss_limit_mb=2048 -timeout=60 -artifact_prefix=artifacts/ "${@:2}"
