#!/usr/bin/env bash
# ruff and mypy.
source "$(dirname "$0")/common.sh"
needs python

"$peers_bin/ruff" check
"$peers_bin/ruff" format --check
"$peers_bin/mypy"
