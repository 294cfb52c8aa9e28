#!/usr/bin/env bash
# Installs the peers, and prints every figure of docs/performance.md as Markdown.
# Needs micromamba, gcc and Debian's dataset-fashion-mnist; the shaped links need root.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(benches/setup.sh jax openvino optax)/env/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

failed=()
bench() {
    printf '## %s\n\n' "$1"
    "$python" "benches/$1.py" "${@:2}" || failed+=("$1")
}

for name in training inference; do
    # AMX adds in another order, so it cannot give the same bits. The targets leave it out.
    if grep -qw amx_bf16 /proc/cpuinfo; then
        ONEDNN_MAX_CPU_ISA=AVX512_CORE_BF16 bench "$name"
        printf '## %s, with the peers on AMX\n\n' "$name"
        "$python" "benches/$name.py" || true
    else
        bench "$name"
    fi
done
for name in overlap runtime all_reduce all_reduce_network launch recovery projection images; do
    bench "$name"
done
bench fine_tune "$scratch"
"$python" -m venv --system-site-packages "$scratch/wheel"
python=$scratch/wheel/bin/python
# torchft 0.2 cannot import the latest OpenTelemetry.
"$python" -m pip install -q . pandas pyarrow scikit-learn torchft 'opentelemetry-sdk==1.39.*'
bench python_loop
bench torch_backend
bench healing
bench elastic
bench tables
bench data_memory "${CARGO_TARGET_DIR:-target}/release/poprun-rs"

if [ ${#failed[@]} -gt 0 ]; then
    echo "failed, or missed a target: ${failed[*]}" >&2
    exit 1
fi
