"""Finds the communicator of a group that PyTorch asks for."""

import os
import secrets
import socket
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from popdist import _core, _job
from popdist._errors import ConfigError
from popdist.torch._backend.group import ProcessGroup

# What joins the ranks of PyTorch's default group, which need not be the launcher's instances.
_everyone: _core.Communicator | None = None


class OwnJob(NamedTuple):
    """The native module reads these names."""

    size: int
    index: int  # type: ignore[assignment]
    local_size: int
    local_index: int
    rendezvous: str


def create_group(options: Any) -> ProcessGroup:
    """Called by `init_process_group` and `new_group`."""
    seconds, members = options.timeout.total_seconds(), options.global_ranks_in_group
    world_size = dist.get_world_size() if members else options.group_size
    everyone = _job.world() if _job.isBackendInitialized() else None
    everyone = everyone if everyone and everyone.size == world_size else _everyone
    if everyone and everyone.size == world_size:
        communicator = everyone.subgroup(members) if members else everyone
    elif len(members) in (0, world_size):
        communicator = _join(options, seconds)
    else:
        # The other ranks are not in this call, so the members make a job of their own.
        communicator = _core.Communicator(_own_job(options), seconds, _shared_secret(options))
    if (communicator.index, communicator.size) != (options.group_rank, options.group_size):
        raise ConfigError(
            f"rank {options.group_rank} of {options.group_size} was asked for, but this process "
            f"is instance {communicator.index} of {communicator.size}"
        )
    return ProcessGroup(communicator, f"torch {options.group_id}", seconds)


def _join(options: Any, seconds: float) -> _core.Communicator:
    global _everyone

    def connect(job: OwnJob | None = None) -> _core.Communicator:
        return _core.Communicator(job, seconds, _shared_secret(options))

    instances = _job.topology().num_instances
    if instances == options.group_size:
        _everyone = _job.world(connect)
    elif instances == 1 and not _job.isBackendInitialized():
        _everyone = _job.world(lambda: connect(_own_job(options)))
    else:
        _everyone = connect(_own_job(options))
    return _everyone


def _shared_secret(options: Any) -> str | None:
    """A script that ran on Gloo has no secret, so the ranks share one through PyTorch's store."""
    if os.environ.get("POPDIST_LAUNCHED") == "1" or options.group_size == 1:
        return None
    key = f"popdist secret {options.group_size} {os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    # The first to come decides, so a store that outlives the job still gives all the same.
    secret: bytes = options.store.compare_set(key, "", secrets.token_hex(32))
    return secret.decode()


def _own_job(options: Any) -> OwnJob:
    """Ranks that no launcher of ours knows meet through PyTorch's store."""
    rank, size, store = options.group_rank, options.group_size, options.store
    # A store that is used again must not give an earlier meeting's place.
    meeting = (store.add(f"popdist arrivals {size}", 1) - 1) // size
    prefix = f"popdist {size} {meeting}"
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    store.set(f"{prefix} host {rank}", f"{boot} {os.readlink('/proc/self/ns/net')}")
    hosts = [store.get(f"{prefix} host {it}") for it in range(size)]
    neighbours = [it for it in range(size) if hosts[it] == hosts[rank]]
    if rank == 0:
        is_local = len(neighbours) == size
        store.set(prefix, f"@popdist-{secrets.token_hex(16)}" if is_local else _free_address())
    return OwnJob(size, rank, len(neighbours), neighbours.index(rank), store.get(prefix).decode())


def _free_address() -> str:
    """This host's own name may resolve only here, so the store's is offered too."""
    with socket.create_server(("", 0)) as server:
        port = server.getsockname()[1]
    names = [socket.gethostname(), os.environ.get("MASTER_ADDR", "")]
    return ",".join(f"[{it}]:{port}" if ":" in it else f"{it}:{port}" for it in names if it)
