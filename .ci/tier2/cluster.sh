#!/usr/bin/env bash
# Jobs over a real sshd between network namespaces, and under mpirun and torchrun. Needs root.
source "$(dirname "$0")/../common.sh"
needs apt python

cargo test --locked --test cluster -- --ignored
