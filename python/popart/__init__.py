"""PopART's Python API, on the CPU runtime of poprun-rs.

Build a model with `Builder` or give an ONNX file, and run it in a session. This package handles
names and arguments, and the runtime computes every number.
"""

from popart._builder import Builder
from popart._data_flow import (
    AnchorReturnType,
    DataFlow,
    PyStepIO,
    PyWeightsIO,
    reservedGradientPrefix,
    reservedUpdatedVarPrefix,
)
from popart._devices import DeviceInfo, DeviceManager
from popart._enums import (
    AccumulateOuterFragmentSchedule,
    AdamMode,
    AnchorReturnTypeId,
    CommGroupType,
    DataType,
    DeviceConnectionType,
    DeviceSelectionCriterion,
    DeviceType,
    IrSerializationFormat,
    MeanReductionStrategy,
    MergeVarUpdateType,
    PatternsLevel,
    RecomputationType,
    RecomputeType,
    ReductionType,
    ReplicatedTensorSharding,
    SGDAccumulatorAndMomentum,
    SubgraphCopyingStrategy,
    SyncPattern,
    SyntheticDataMode,
    TensorStorage,
    VariableRetrievalMode,
    VirtualGraphMode,
    WeightDecayMode,
)
from popart._errors import popart_exception
from popart._logger import getLogger
from popart._optimizers import SGD, Adam, ClipNormSettings, ConstSGD, Optimizer
from popart._options import AutomaticLossScalingSettings, BatchSerializationSettings, SessionOptions
from popart._patterns import Patterns
from popart._session import InferenceSession, TrainingSession
from popart._tensors import InputShapeInfo, TensorInfo
from popart._tuning import (
    AccumulateOuterFragmentSettings,
    ReplicatedCollectivesSettings,
    TensorLocation,
    TensorLocationSettings,
)
from popart._variables import CommGroup, VariableSettings
from popdist import __version__

__all__ = [
    "AccumulateOuterFragmentSchedule",
    "AccumulateOuterFragmentSettings",
    "Adam",
    "AdamMode",
    "AnchorReturnType",
    "AnchorReturnTypeId",
    "AutomaticLossScalingSettings",
    "BatchSerializationSettings",
    "Builder",
    "ClipNormSettings",
    "CommGroup",
    "CommGroupType",
    "ConstSGD",
    "DataFlow",
    "DataType",
    "DeviceConnectionType",
    "DeviceInfo",
    "DeviceManager",
    "DeviceSelectionCriterion",
    "DeviceType",
    "InferenceSession",
    "InputShapeInfo",
    "IrSerializationFormat",
    "MeanReductionStrategy",
    "MergeVarUpdateType",
    "Optimizer",
    "Patterns",
    "PatternsLevel",
    "PyStepIO",
    "PyWeightsIO",
    "RecomputationType",
    "RecomputeType",
    "ReductionType",
    "ReplicatedCollectivesSettings",
    "ReplicatedTensorSharding",
    "SGD",
    "SGDAccumulatorAndMomentum",
    "SessionOptions",
    "SubgraphCopyingStrategy",
    "SyncPattern",
    "SyntheticDataMode",
    "TensorInfo",
    "TensorLocation",
    "TensorLocationSettings",
    "TensorStorage",
    "TrainingSession",
    "VariableRetrievalMode",
    "VariableSettings",
    "VirtualGraphMode",
    "WeightDecayMode",
    "__version__",
    "getLogger",
    "popart_exception",
    "reservedGradientPrefix",
    "reservedUpdatedVarPrefix",
]
