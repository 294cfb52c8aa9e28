#!/usr/bin/env bash
# Installs Keras in an environment of its own, and prints that environment's Python.
set -euo pipefail
cd "$(dirname "$0")/.."
peers=$(benches/setup.sh)
keras=$(dirname "$peers")/keras
[ -x "$keras/bin/python" ] || python3 -m venv "$keras"
"$keras/bin/python" -m pip install -q tensorflow-cpu tf-keras >&2
echo "$keras/bin/python"
