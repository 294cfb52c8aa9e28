"""A session's options."""

from dataclasses import dataclass, field

from popart._enums import ReductionType, SyntheticDataMode, VirtualGraphMode
from popart._errors import popart_exception
from popart._tuning import Tuning


@dataclass(slots=True)
class AutomaticLossScalingSettings:
    enabled: bool = False


@dataclass(slots=True)
class BatchSerializationSettings:
    factor: int = 0


@dataclass(slots=True)
class SessionOptions(Tuning):
    """The options of `Tuning` have no effect. A name that is not here is an `AttributeError`."""

    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1
    enableDistributedReplicatedGraphs: bool = False
    globalReplicationFactor: int = 1
    globalReplicaOffset: int = 0
    enableGradientAccumulation: bool = False
    accumulationFactor: int = 1
    accumulationAndReplicationReductionType: ReductionType = ReductionType.Sum
    enableStochasticRounding: bool = False
    virtualGraphMode: VirtualGraphMode = VirtualGraphMode.Off
    virtualGraphSplitRatios: list[float] = field(default_factory=list)

    # The runtime has only the default of these, or for the last three only float32 partials.
    automaticLossScalingSettings: AutomaticLossScalingSettings = field(
        default_factory=AutomaticLossScalingSettings
    )
    batchSerializationSettings: BatchSerializationSettings = field(
        default_factory=BatchSerializationSettings
    )
    enableFloatingPointChecks: bool = False
    groupNormStridedChannelGrouping: bool = False
    syntheticDataMode: SyntheticDataMode = SyntheticDataMode.Off
    partialsTypeMatMuls: str = ""
    convolutionOptions: dict[str, str] = field(default_factory=dict)
    matmulOptions: dict[str, str] = field(default_factory=dict)

    def getGlobalReplicationFactor(self) -> int:
        if self.enableDistributedReplicatedGraphs:
            return self.globalReplicationFactor
        return self.replicatedGraphCount


def check(options: SessionOptions) -> None:
    """Refuses what would change a result and the runtime lacks, and options that contradict."""
    lacking = {
        "automaticLossScalingSettings.enabled": options.automaticLossScalingSettings.enabled,
        "batchSerializationSettings.factor": options.batchSerializationSettings.factor > 1,
        "enableFloatingPointChecks": options.enableFloatingPointChecks,
        "groupNormStridedChannelGrouping": options.groupNormStridedChannelGrouping,
        "syntheticDataMode": options.syntheticDataMode is not SyntheticDataMode.Off,
        "partialsTypeMatMuls": options.partialsTypeMatMuls not in ("", "float"),
        "convolutionOptions['partialsType']": options.convolutionOptions.get(
            "partialsType", "float"
        )
        != "float",
        "matmulOptions['partialsType']": options.matmulOptions.get("partialsType", "float")
        != "float",
        "VirtualGraphMode.ExecutionPhases": options.virtualGraphMode
        is VirtualGraphMode.ExecutionPhases,
        "ReductionType.NoReduction for gradients": options.accumulationAndReplicationReductionType
        is ReductionType.NoReduction,
    }
    for name, is_asked in lacking.items():
        if is_asked:
            raise popart_exception(f"{name} is not supported: leave it at its default")
    for switch, count in [
        ("enableReplicatedGraphs", "replicatedGraphCount"),
        ("enableGradientAccumulation", "accumulationFactor"),
        ("enableDistributedReplicatedGraphs", "globalReplicationFactor"),
    ]:
        value = getattr(options, count)
        if value < 1:
            raise popart_exception(f"{count} must be at least 1, not {value}")
        if value > 1 and not getattr(options, switch):
            raise popart_exception(f"{count} is {value}, but {switch} is False")
