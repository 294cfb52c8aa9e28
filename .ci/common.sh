# shellcheck shell=bash
# What the scripts in this folder have in common. Each of them begins by reading this file.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

export POPRUN_PEERS=${POPRUN_PEERS:-${XDG_CACHE_HOME:-$HOME/.cache}/poprun-rs/peers}
# PyTorch, the other references and the Python tools.
peers_bin=$POPRUN_PEERS/env/bin
# TensorFlow pins versions that do not suit the others, so it has an environment of its own.
keras_bin=$(dirname "$POPRUN_PEERS")/keras/bin
built=$(realpath -m "${CARGO_TARGET_DIR:-target}/debug")
wheels=$(dirname "$built")/ci-wheel

# Compiling every installed module takes longer than compiling the few that get imported.
export PIP_COMPILE=0
unset PYTHONDONTWRITEBYTECODE

# Runs the named steps of .ci/prepare, so that a script also works by itself.
# Under .ci/run they have all been done.
needs() {
    [ -n "${POPRUN_CI_PREPARED:-}" ] || .ci/prepare "$@"
}

# Installs the wheel in a new environment that lasts as long as the script, and puts that on PATH.
# PyTorch, pytest and auditwheel come from the peers' environment.
use_wheel() {
    environment=$(mktemp -d)
    trap 'rm -rf "$environment"' EXIT
    "$peers_bin/python" -m venv --system-site-packages --without-pip "$environment"
    export PATH=$environment/bin:$PATH:$peers_bin
    python -m pip install -q --no-deps --force-reinstall "$wheels"/*.whl
}
