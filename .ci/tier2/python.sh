#!/usr/bin/env bash
# Installs the portable wheel in a new environment, and runs the Python tests against that.
source "$(dirname "$0")/../common.sh"
needs python wheel

use_wheel
POPDIST_WHEEL=$(echo "$wheels"/*.whl) KERAS_PYTHON=$keras_bin/python python -m pytest -q "$@"
