"""PopART's rewrites of a graph. The runtime chooses its own, so none of this has an effect."""

from collections.abc import Iterable

from popart._enums import PatternsLevel
from popart._errors import popart_exception

# Those that are also attributes of `Patterns`.
SWITCHES = (
    "InPlace MatMulLhsGradOp MatMulOp MatMulRhsGradOp MulArgGradOp NlllWithSoftMaxGradDirect "
    "OpToIdentity PostNRepl PreUniRepl SoftMaxGradDirect SubtractArg1GradOp"
)
OTHERS = (
    "AbsGradOp AllReduceToIdentity Atan2Arg0GradOp Atan2Arg1GradOp ConvDataGrad "
    "ConvFlipWeightsDoubleFlip ConvFlipWeightsGradOp ConvTranspose CosGradOp CoshOp "
    "DecomposeBinaryConstScalar DivArg0GradOp DivArg1GradOp ExpGradOp ExpandCast Expm1GradOp "
    "FmodArg0GradOp InitAccumulate LSTMOp LambSerialisedWeight Log1pGradOp LogGradOp LoopScanOut "
    "NegativeOneScale NlllWithSoftmaxGradDirect PackedDataBlock PadSum PowArg0GradOp PowArg1GradOp "
    "RandomNormalLikeOpPattern RandomUniformLikeOpPattern ReciprocalGradOp "
    "RemoveUnnecessaryLossGradCast ScanToLoop SinGradOp Slice2SliceSubsample SoftmaxGradDirect "
    "SplitGather SplitGradOpToConcat SplitOp SqrtGradOp SumToAdd TiedGather TiedGatherAccumulate "
    "TransposeToIdentityOrReshapePattern UpsampleToResize ZerosLikeOpPattern"
)


class Patterns:
    InPlace: bool
    MatMulLhsGradOp: bool
    MatMulOp: bool
    MatMulRhsGradOp: bool
    MulArgGradOp: bool
    NlllWithSoftMaxGradDirect: bool
    OpToIdentity: bool
    PostNRepl: bool
    PreUniRepl: bool
    SoftMaxGradDirect: bool
    SubtractArg1GradOp: bool

    __slots__ = (*SWITCHES.split(), *OTHERS.split())

    def __init__(self, patterns: PatternsLevel | Iterable[str] = PatternsLevel.Default) -> None:
        for name in self.__slots__:
            setattr(self, name, patterns in (PatternsLevel.Default, PatternsLevel.All))
        for name in () if isinstance(patterns, PatternsLevel) else patterns:
            self.enablePattern(name, True)

    def enablePattern(self, name: str, enable: bool) -> "Patterns":
        setattr(self, self._known(name), enable)
        return self

    def isPatternEnabled(self, name: str) -> bool:
        return bool(getattr(self, self._known(name)))

    def enableRuntimeAsserts(self, enable: bool) -> "Patterns":
        return self

    def _known(self, name: str) -> str:
        if name not in self.__slots__:
            raise popart_exception(f"there is no pattern {name!r}")
        return name
