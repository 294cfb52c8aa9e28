#!/usr/bin/env bash
# Builds the wheel, installs it, and runs the Python tests against that installation.
set -euo pipefail
cd "$(dirname "$0")/../.."
peers=$(benches/setup.sh)

# PyTorch comes from the peers' environment.
tools=$(dirname "$peers")/python-tests
[ -x "$tools/bin/python" ] || "$peers/env/bin/python" -m venv --system-site-packages "$tools"
"$tools/bin/python" -m pip install -q maturin pytest
keras=$(.ci/keras.sh)

wheels=$(mktemp -d)
trap 'rm -rf "$wheels"' EXIT
export PATH=$tools/bin:$PATH:$peers/env/bin
python -m pip wheel -q --no-deps --no-build-isolation --config-settings profile=dev -w "$wheels" .
python -m pip install -q --no-deps --force-reinstall "$wheels"/*.whl

POPDIST_WHEEL=$(echo "$wheels"/*.whl) KERAS_PYTHON=$keras python -m pytest -q "$@"
