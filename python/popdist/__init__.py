"""Topology, sharding and collectives for the instances of a data-parallel job.

Start a script with `poprun-rs`, `torchrun`, `srun` or `mpirun`. By itself, it is a job of one.
"""

from popdist import _core, shard
from popdist._collectives import (
    all_gather,
    all_gather_object,
    all_reduce,
    all_reduce_replicas,
    all_to_all,
    barrier,
    broadcast,
    broadcast_object,
    gather,
    receive,
    reduce_scatter,
    scatter,
    send,
)
from popdist._errors import ConfigError, Error, JobFailed, Timeout, UsageError
from popdist._job import execute_on_instances, finalizeBackend, init, isBackendInitialized
from popdist._launch import launch
from popdist.popdist_core import (
    checkNumIpusPerReplica,
    getDeviceId,
    getInstanceIndex,
    getLocalInstanceIndex,
    getNumInstances,
    getNumIpusPerReplica,
    getNumLocalReplicas,
    getNumTotalReplicas,
    getReplicaIndexOffset,
    isPopdistEnvSet,
    isUniformReplicasPerInstance,
)

__version__ = _core.VERSION

# Graphcore's names.
initializeBackend = init
synchronize = barrier

__all__ = [
    "ConfigError",
    "Error",
    "JobFailed",
    "Timeout",
    "UsageError",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "all_reduce_replicas",
    "all_to_all",
    "barrier",
    "broadcast",
    "broadcast_object",
    "checkNumIpusPerReplica",
    "execute_on_instances",
    "finalizeBackend",
    "gather",
    "getDeviceId",
    "getInstanceIndex",
    "getLocalInstanceIndex",
    "getNumInstances",
    "getNumIpusPerReplica",
    "getNumLocalReplicas",
    "getNumTotalReplicas",
    "getReplicaIndexOffset",
    "init",
    "initializeBackend",
    "isBackendInitialized",
    "isPopdistEnvSet",
    "isUniformReplicasPerInstance",
    "launch",
    "receive",
    "reduce_scatter",
    "scatter",
    "send",
    "shard",
    "synchronize",
]
