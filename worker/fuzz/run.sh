#!/usr/bin/env bash
# Fuzzes the readers of data and Keras files on stable Rust: run.sh [SECONDS [TARGET...]]
# The targets also run under `cargo fuzz`.
set -euo pipefail
cd "$(dirname "$0")"
seconds=${1:-300}
targets=("${@:2}")
[ ${#targets[@]} -gt 0 ] || mapfile -t targets < <(basename -s .rs fuzz_targets/*.rs)

host=$(rustc -vV | sed -n 's/^host: //p')
coverage="-Cpasses=sancov-module"
for flag in level=4 inline-8bit-counters pc-table trace-compares; do
    coverage+=" -Cllvm-args=-sanitizer-coverage-$flag"
done
RUSTFLAGS="--cfg fuzzing $coverage" cargo build --release --target "$host" "${targets[@]/#/--bin=}"

seed() {
    local fixtures=../tests/data/fixtures
    case $1 in
    idx)
        cp ../src/data/digits/t10k-labels* "$2"
        printf '\0\0\10\3\0\0\0\1\0\0\0\2\0\0\0\2abcd' >"$2/plain"
        ;;
    cifar) head -c 6146 /dev/zero >"$2/black" ;;
    table)
        printf 'Title\n\na,b,label\n1.5,"2",cat\n3,4e1,dog\n' >"$2/commas"
        printf 'sep=;\r\nx;y\r\n1.234,5;0\r\n2;1\r\n' | iconv -t UTF-16 >"$2/semicolons"
        ;;
    json_lines) printf '{"a":1.5,"c":"x","y":0}\n{"y":1,"a":null,"b":true}\n' >"$2/rows" ;;
    parquet) cp $fixtures/../table_fixtures/*.parquet "$2" ;;
    jpeg) cp $fixtures/*.jpg "$2" ;;
    keras_h5) cp ../tests/keras/fixtures/*.h5 "$2" ;;
    keras_zip) cp ../tests/keras/fixtures/*.keras "$2" ;;
    *) cp $fixtures/*."$1" "$2" ;;
    esac
}

for target in "${targets[@]}"; do
    mkdir -p "corpus/$target" artifacts
    seed "$target" "corpus/$target"
    "target/$host/release/$target" "corpus/$target" -max_total_time="$seconds" \
        -malloc_limit_mb=1024 -rss_limit_mb=2048 -timeout=60 -artifact_prefix="artifacts/$target-"
done
