#!/usr/bin/env bash
# Installs the peers, and prints every figure of docs/performance.md as Markdown.
# Needs micromamba, gcc and Debian's dataset-fashion-mnist; the shaped links need root.
set -euo pipefail
cd "$(dirname "$0")"
./setup.sh > /dev/null
for bench in training inference runtime all_reduce python launch recovery projection; do
    echo "## $bench"
    python3 "$bench.py"
done
