"""PopART's enumerations."""

from enum import Enum

DataType = Enum(
    "DataType",
    "UINT8 INT8 UINT16 INT16 INT32 INT64 UINT32 UINT64 BOOL FLOAT FLOAT16 DOUBLE UNDEFINED",
)
ReductionType = Enum("ReductionType", "Sum Mean NoReduction")
AnchorReturnTypeId = Enum("AnchorReturnTypeId", "Final EveryN All Sum")
IrSerializationFormat = Enum("IrSerializationFormat", "JSON")

CommGroupType = Enum("CommGroupType", "All Consecutive Orthogonal Ungrouped", start=0)
VariableRetrievalMode = Enum(
    "VariableRetrievalMode", "OnePerGroup AllReduceReplicas AllReplicas", start=0
)

AdamMode = Enum("AdamMode", "Adam AdamNoBias AdaMax Lamb LambNoBias", start=0)
WeightDecayMode = Enum("WeightDecayMode", "Decay L2Regularization")
SGDAccumulatorAndMomentum = Enum("SGDAccumulatorAndMomentum", "Combined Separate")

DeviceType = Enum("DeviceType", "IpuModel Cpu Ipu OfflineIpu Sim")
DeviceConnectionType = Enum("DeviceConnectionType", "Always OnDemand Never")
DeviceSelectionCriterion = Enum("DeviceSelectionCriterion", "First Random")
SyncPattern = Enum("SyncPattern", "Full SinglePipeline ReplicaAndLadder")

VirtualGraphMode = Enum("VirtualGraphMode", "Off Manual Auto ExecutionPhases")
SyntheticDataMode = Enum("SyntheticDataMode", "Off Zeros RandomNormal RandomUniform")
PatternsLevel = Enum("PatternsLevel", "NoPatterns Minimal Default All")
MeanReductionStrategy = Enum("MeanReductionStrategy", "Running Post")
MergeVarUpdateType = Enum("MergeVarUpdateType", "Off All AutoTight AutoLoose")
RecomputationType = Enum("RecomputationType", "NoRecompute Standard NormOnly RecomputeAll Pipeline")
RecomputeType = Enum("RecomputeType", "Undefined Checkpoint Recompute Recomputed")
SubgraphCopyingStrategy = Enum("SubgraphCopyingStrategy", "OnEnterAndExit JustInTime")
TensorStorage = Enum("TensorStorage", "OnChip OffChip")
ReplicatedTensorSharding = Enum("ReplicatedTensorSharding", "Off On")
AccumulateOuterFragmentSchedule = Enum(
    "AccumulateOuterFragmentSchedule",
    "Scheduler Serial OverlapCycleOptimized OverlapMemoryOptimized",
)
