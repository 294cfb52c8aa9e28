#!/usr/bin/env bash
# Installs the portable wheel in a new environment, and runs the Python tests against that.
source "$(dirname "$0")/../common.sh"
needs python wheel

# PyTorch, pytest and auditwheel come from the peers' environment.
environment=$(mktemp -d)
trap 'rm -rf "$environment"' EXIT
"$peers_bin/python" -m venv --system-site-packages --without-pip "$environment"
export PATH=$environment/bin:$PATH:$peers_bin
python -m pip install -q --no-deps --force-reinstall "$wheels"/*.whl

POPDIST_WHEEL=$(echo "$wheels"/*.whl) KERAS_PYTHON=$keras_bin/python python -m pytest -q "$@"
