"""The session options that only tune an IPU or its compiler. They have no effect here."""

import os
from dataclasses import dataclass, field

from popart import _enums


@dataclass(slots=True)
class TensorLocation:
    storage: _enums.TensorStorage = _enums.TensorStorage.OnChip
    replicatedTensorSharding: _enums.ReplicatedTensorSharding = _enums.ReplicatedTensorSharding.Off


@dataclass(slots=True)
class TensorLocationSettings:
    location: TensorLocation = field(default_factory=TensorLocation)
    minElementsForOffChip: int = 2
    minElementsForReplicatedTensorSharding: int = 8192


@dataclass(slots=True)
class AccumulateOuterFragmentSettings:
    schedule: _enums.AccumulateOuterFragmentSchedule = _enums.AccumulateOuterFragmentSchedule.Serial
    excludedVirtualGraphs: list[int] = field(default_factory=list)


@dataclass(slots=True)
class ReplicatedCollectivesSettings:
    prepareScheduleForMergingCollectives: bool = False
    mergeAllReduceCollectives: bool = False
    mergeReduceScatterCollectives: bool = False
    mergeAllGatherCollectives: bool = False


@dataclass(slots=True)
class Tuning:
    # Memory and scheduling.
    accumulateOuterFragmentSettings: AccumulateOuterFragmentSettings = field(
        default_factory=AccumulateOuterFragmentSettings
    )
    accumulatorTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    activationTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    optimizerStateTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    weightTensorLocationSettings: TensorLocationSettings = field(
        default_factory=TensorLocationSettings
    )
    tensorLocationSettingsOverride: dict[str, TensorLocation] = field(default_factory=dict)
    replicatedCollectivesSettings: ReplicatedCollectivesSettings = field(
        default_factory=ReplicatedCollectivesSettings
    )
    aliasZeroCopy: bool = False
    autoRecomputation: _enums.RecomputationType = _enums.RecomputationType.NoRecompute
    constantWeights: bool = True
    decomposeGradSum: bool = False
    delayVarUpdates: bool = True
    enableExplicitMainLoops: bool = False
    enableFullyConnectedPass: bool = True
    enableMergeExchange: bool = True
    enablePipelining: bool = False
    explicitRecomputation: bool = False
    mergeVarUpdate: _enums.MergeVarUpdateType = _enums.MergeVarUpdateType.Off
    mergeVarUpdateMemThreshold: int = 1_000_000
    scheduleNonWeightUpdateGradientConsumersEarly: bool = False

    # Streams between the host and the device.
    bufferingDepthMap: dict[str, int] = field(default_factory=dict)
    defaultBufferingDepth: int = 1
    defaultPrefetchBufferingDepth: int = 1
    disableGradAccumulationTensorStreams: bool = False
    disableOptimizerStateTensorStreams: bool = False
    enablePrefetchDatastreams: bool = True
    groupHostSync: bool = False
    numIOTiles: int = 0
    prefetchBufferingDepthMap: dict[str, int] = field(default_factory=dict)
    rearrangeAnchorsOnHost: bool = True
    rearrangeStreamsOnHost: bool = False
    useHostCopyOps: bool = False

    # The compiler.
    cachePath: str = "session_cache"
    compileEngine: bool = True
    enableEngineCaching: bool = False
    enableOutlining: bool = True
    enableOutliningCopyCostPruning: bool = True
    enableVariablesCaching: bool = True
    engineOptions: dict[str, str] = field(default_factory=dict)
    gclOptions: dict[str, str] = field(default_factory=dict)
    kahnTieBreaker: str = "greedy"
    logDir: str | os.PathLike[str] = ""
    lstmOptions: dict[str, str] = field(default_factory=dict)
    opxAliasChecking: bool = False
    opxModifyChecking: bool = False
    outlineSequenceBreakCost: float = 10_000.0
    outlineThreshold: float = 1.0
    reportOptions: dict[str, str] = field(default_factory=dict)
    strictOpVersions: bool = True
    subgraphCopyingStrategy: _enums.SubgraphCopyingStrategy = (
        _enums.SubgraphCopyingStrategy.OnEnterAndExit
    )
    swapLimitScheduler: int = 10**9
    timeLimitScheduler: float = 1e9

    # Ways to compute one formula. The runtime always takes the stable one, in float32.
    enableNonStableSoftmax: bool = False
    enableStableNorm: bool = False
    ensureFp32LossScaleTensor: bool = False
    meanAccumulationAndReplicationReductionStrategy: _enums.MeanReductionStrategy = (
        _enums.MeanReductionStrategy.Post
    )

    def enableExplicitIR(self, enable: bool) -> None:
        self.useHostCopyOps = self.enableExplicitMainLoops = self.explicitRecomputation = enable
