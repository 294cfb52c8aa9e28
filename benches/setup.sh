#!/usr/bin/env bash
# Installs the peers (PyTorch, ONNX Runtime, Open MPI 5) once, and prints their folder.
# Needs micromamba and gcc. POPRUN_PEERS chooses the folder.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
peers=${POPRUN_PEERS:-${XDG_CACHE_HOME:-$HOME/.cache}/poprun-rs/peers}
mkdir -p "$peers"
{
    if [ ! -x "$peers/env/bin/torchrun" ]; then
        micromamba create -y -q -p "$peers/env" -c conda-forge \
            python=3.12 pytorch-cpu 'torchvision=*=cpu*' numpy pip
    fi
    "$peers/env/bin/pip" install -q onnx onnxruntime onnxscript safetensors h5py
    if [ ! -x "$peers/ompi5/bin/mpirun" ]; then
        micromamba create -y -q -p "$peers/ompi5" -c conda-forge 'openmpi=5'
    fi
    if [ ! "$peers/mpi_allreduce" -nt "$here/peers/mpi_allreduce.c" ]; then
        gcc -O2 "$here/peers/mpi_allreduce.c" -o "$peers/mpi_allreduce" -I"$peers/ompi5/include" \
            -L"$peers/ompi5/lib" -Wl,-rpath,"$peers/ompi5/lib" -lmpi
    fi
} >&2
echo "$peers"
