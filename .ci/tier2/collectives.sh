#!/usr/bin/env bash
# The collectives on buffers beyond 4 GiB, which needs 9 GiB of memory.
source "$(dirname "$0")/../common.sh"

cargo test --locked --test job -- --ignored buffers_beyond_4_gib
