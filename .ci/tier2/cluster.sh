#!/usr/bin/env bash
# Jobs over a real sshd between network namespaces, and under mpirun and torchrun. Needs root.
set -euo pipefail
cd "$(dirname "$0")/../.."

packages=(dataset-fashion-mnist iproute2 openmpi-bin openssh-client openssh-server)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -q
    DEBIAN_FRONTEND=noninteractive apt-get install -y -q --no-install-recommends "${packages[@]}"
fi
POPRUN_PEERS=$(benches/setup.sh)
export POPRUN_PEERS

cargo test --test cluster -- --ignored
