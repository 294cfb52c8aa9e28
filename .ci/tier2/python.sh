#!/usr/bin/env bash
# Builds the wheel, installs it, and runs the Python tests against that installation.
set -euo pipefail
cd "$(dirname "$0")/../.."
peers=$(benches/setup.sh)
cache=$(dirname "$peers")

# PyTorch comes from the peers' environment, and Keras has one of its own.
tools=$cache/python-tests
[ -x "$tools/bin/python" ] || "$peers/env/bin/python" -m venv --system-site-packages "$tools"
"$tools/bin/python" -m pip install -q maturin pytest
[ -x "$cache/keras/bin/python" ] || python3 -m venv "$cache/keras"
"$cache/keras/bin/python" -m pip install -q tensorflow-cpu tf-keras

wheels=$(mktemp -d)
trap 'rm -rf "$wheels"' EXIT
export PATH=$tools/bin:$PATH:$peers/env/bin
python -m pip wheel -q --no-deps --no-build-isolation --config-settings profile=dev -w "$wheels" .
python -m pip install -q --no-deps --force-reinstall "$wheels"/*.whl

POPDIST_WHEEL=$(echo "$wheels"/*.whl) KERAS_PYTHON=$cache/keras/bin/python python -m pytest -q "$@"
