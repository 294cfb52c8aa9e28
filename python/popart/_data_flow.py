"""What a run takes in and hands back."""

from collections.abc import Iterable, Mapping

from popdist._arrays import Array

from popart._enums import AnchorReturnTypeId
from popart._errors import popart_exception


def reservedGradientPrefix() -> str:
    """Before a tensor's name, it names the tensor's gradient."""
    return "Gradient___"


def reservedUpdatedVarPrefix() -> str:
    """Before a variable's name, it names the variable after its update."""
    return "UpdatedVar___"


class AnchorReturnType:
    """Which micro-batches come back: `"All"`, `"Final"`, `"Sum"`, or `"EveryN"` with its period."""

    __slots__ = ("_id", "_period")

    def __init__(self, artString: str, returnPeriod: int | None = None) -> None:
        kinds = {kind.name.lower(): kind for kind in AnchorReturnTypeId}
        if artString.lower() not in kinds:
            raise popart_exception(f"{artString!r} is not All, EveryN, Final or Sum")
        self._id, self._period = kinds[artString.lower()], returnPeriod or 0
        if self._id is AnchorReturnTypeId.EveryN and self._period < 1:
            raise popart_exception("EveryN needs a return period of at least 1")
        if self._id is not AnchorReturnTypeId.EveryN and returnPeriod is not None:
            raise popart_exception("only EveryN takes a return period")

    def id(self) -> AnchorReturnTypeId:
        return self._id

    def rp(self) -> int:
        return self._period


class DataFlow:
    """A run takes `batchesPerStep` batches, and hands back the anchors."""

    __slots__ = ("_anchors", "_batches")

    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] | None = None,
    ) -> None:
        if batchesPerStep < 1:
            raise popart_exception(f"batchesPerStep must be at least 1, not {batchesPerStep}")
        anchors = anchorTensors if anchorIds is None else anchorIds
        if not isinstance(anchors, Mapping):
            anchors = dict.fromkeys(anchors, anchorReturnType or AnchorReturnType("All"))
        for name, kind in anchors.items():
            if kind.rp() and batchesPerStep % kind.rp():
                raise popart_exception(f"the return period of {name!r} must divide batchesPerStep")
        self._batches, self._anchors = batchesPerStep, dict(anchors)

    def batchesPerStep(self) -> int:
        return self._batches

    def anchors(self) -> list[str]:
        return list(self._anchors)

    def nAnchors(self) -> int:
        return len(self._anchors)

    def isAnchored(self, tensorId: str) -> bool:
        return tensorId in self._anchors

    def art(self, tensorId: str) -> AnchorReturnType:
        return self._anchors[tensorId]


class PyStepIO:
    """The arrays of a run. It keeps them, not copies, so they can be filled again in place."""

    __slots__ = ("inputs", "outputs")

    def __init__(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        self.inputs, self.outputs = dict(inputs), dict(outputs)

    def enableRuntimeAsserts(self, enable: bool) -> None:
        """The arrays are always checked."""


class PyWeightsIO:
    """The arrays that `readWeights` fills and `writeWeights` reads."""

    __slots__ = ("weights",)

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.weights = dict(weights)
