"""Makes a PopART script train across the instances of its job."""

import popart

from popdist import _job
from popdist._errors import ConfigError
from popdist.popdist_core import checkNumIpusPerReplica

__all__ = ["configureSessionOptions", "getDevice"]


def configureSessionOptions(opts: popart.SessionOptions) -> None:
    """Gives the options this instance's replicas, and their place among those of the job."""
    layout = _job.topology()
    opts.enableReplicatedGraphs = layout.num_total_replicas > 1
    opts.replicatedGraphCount = layout.num_local_replicas
    opts.enableDistributedReplicatedGraphs = layout.num_instances > 1
    opts.globalReplicationFactor = layout.num_total_replicas if layout.num_instances > 1 else 1
    opts.globalReplicaOffset = layout.replica_index_offset


def getDevice(
    ipusPerReplica: int = 0,
    connectionType: popart.DeviceConnectionType = popart.DeviceConnectionType.Always,
) -> popart.DeviceInfo:
    """This instance's device. `ipusPerReplica` defaults to the launcher's `--ipus-per-replica`."""
    layout = _job.topology()
    if ipusPerReplica and not checkNumIpusPerReplica(ipusPerReplica):
        raise ConfigError(
            f"the script needs {ipusPerReplica} IPUs for each replica, and the job has "
            f"{layout.num_ipus_per_replica}: give --ipus-per-replica {ipusPerReplica}"
        )
    ipus = (ipusPerReplica or layout.num_ipus_per_replica) * layout.num_local_replicas
    return popart.DeviceInfo(popart.DeviceType.Ipu, ipus, layout.instance_index, connectionType)
