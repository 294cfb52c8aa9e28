"""The job's layout, under Graphcore's names. Without a launcher: one instance, one replica."""

from popdist import _core
from popdist._errors import UsageError
from popdist._job import replica_layout, topology


def isPopdistEnvSet() -> bool:
    """Whether a launcher or a scheduler started this process as an instance of a job."""
    return _core.has_scheduler()


def getNumInstances() -> int:
    """The processes in the job."""
    return topology().num_instances


def getInstanceIndex() -> int:
    """This instance's place in the job."""
    return topology().instance_index


def getLocalInstanceIndex() -> int:
    """This instance's place on its host."""
    return topology().local_instance_index


def getNumTotalReplicas() -> int:
    """The replicas in the job."""
    return replica_layout().num_total_replicas


def getNumLocalReplicas() -> int:
    """The replicas that this instance holds."""
    return replica_layout().num_local_replicas


def getReplicaIndexOffset() -> int:
    """The first replica that this instance holds."""
    return replica_layout().replica_index_offset


def getNumIpusPerReplica() -> int:
    """The value of `--ipus-per-replica`."""
    return topology().num_ipus_per_replica


def checkNumIpusPerReplica(expected: int) -> bool:
    """False if a launcher was given another number of IPUs per replica."""
    return not isPopdistEnvSet() or getNumIpusPerReplica() == expected


def isUniformReplicasPerInstance() -> bool:
    """Whether all instances hold equally many replicas."""
    return topology().is_uniform


def getDeviceId(ipusPerReplica: int = 0) -> int:
    """There is no IPU, so this is the local instance index: one number per instance of a host."""
    if ipusPerReplica and not checkNumIpusPerReplica(ipusPerReplica):
        raise UsageError(
            f"the job has {getNumIpusPerReplica()} IPUs per replica, not {ipusPerReplica}: "
            "see --ipus-per-replica"
        )
    return getLocalInstanceIndex()
