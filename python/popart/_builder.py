"""Builds an ONNX model, op by op."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast, overload

from numpy.typing import ArrayLike

from popart import _ai_onnx
from popart._ai_graphcore import AiGraphcoreOpset1
from popart._enums import CommGroupType, RecomputeType
from popart._errors import popart_exception
from popart._graph import Graph, Ints, Names
from popart._tensors import TensorInfo, TypeName, held, held_as, lent
from popart._variables import VariableSettings
from popdist import _core

OPSETS = {
    7: _ai_onnx.AiOnnxOpset7,
    8: _ai_onnx.AiOnnxOpset8,
    9: _ai_onnx.AiOnnxOpset9,
    10: _ai_onnx.AiOnnxOpset10,
    11: _ai_onnx.AiOnnxOpset11,
}


class Builder:
    """A model uses one ONNX opset: that of `opsets`, or else of its first op. `aiOnnx` is 10's."""

    __slots__ = ("_graph", "aiGraphcore", "aiGraphcoreOpset1")

    def __init__(
        self, modelProtoOrFilename: None = None, opsets: Mapping[str, int] | None = None
    ) -> None:
        if modelProtoOrFilename is not None:
            raise popart_exception("a Builder cannot extend a model; give the model to a session")
        self._graph = Graph()
        self.aiGraphcore = self.aiGraphcoreOpset1 = AiGraphcoreOpset1(self._graph)
        for domain, version in (opsets or {}).items():
            if domain == "ai.onnx":
                self.aiOnnxOpsetVersion(version)
            elif (domain, version) not in [("ai.graphcore", 1), ("ai.onnx.ml", 1)]:
                raise ValueError(f"there is no opset {version} of {domain}")

    def aiOnnxOpsetVersion(self, version: int) -> None:
        if version not in OPSETS:
            raise ValueError(f"ONNX opset {version} is not supported; use one from 7 to 11")
        self._graph.choose_opset(version)

    @property
    def aiOnnx(self) -> _ai_onnx.AiOnnxOpset10:
        """The ops of the builder's opset. For another than 10, `aiOnnxOpsetN` has exact types."""
        return cast(_ai_onnx.AiOnnxOpset10, OPSETS[self._graph.settled_opset()](self._graph))

    @property
    def aiOnnxOpset7(self) -> _ai_onnx.AiOnnxOpset7:
        return _ai_onnx.AiOnnxOpset7(self._at_opset(7))

    @property
    def aiOnnxOpset8(self) -> _ai_onnx.AiOnnxOpset8:
        return _ai_onnx.AiOnnxOpset8(self._at_opset(8))

    @property
    def aiOnnxOpset9(self) -> _ai_onnx.AiOnnxOpset9:
        return _ai_onnx.AiOnnxOpset9(self._at_opset(9))

    @property
    def aiOnnxOpset10(self) -> _ai_onnx.AiOnnxOpset10:
        return _ai_onnx.AiOnnxOpset10(self._at_opset(10))

    @property
    def aiOnnxOpset11(self) -> _ai_onnx.AiOnnxOpset11:
        return _ai_onnx.AiOnnxOpset11(self._at_opset(11))

    def _at_opset(self, version: int) -> Graph:
        self._graph.choose_opset(version)
        return self._graph

    @overload
    def addInputTensor(self, tensorInfo: TensorInfo, /, debugContext: str = "") -> str: ...

    @overload
    def addInputTensor(self, dataType: TypeName, shape: Ints, /, debugContext: str = "") -> str: ...

    def addInputTensor(self, *arguments: Any, debugContext: str = "") -> str:
        """The shape is that of one micro-batch on one replica."""
        if not isinstance(arguments[0], TensorInfo):
            arguments = (TensorInfo(*arguments[:2]), *arguments[2:])
        info: TensorInfo = arguments[0]
        (stem,) = arguments[1:] or [debugContext]
        name = self._graph.claim(stem or "input")
        self._graph.model.add_input(name, held_as(info.data_type()), info.shape())
        self._graph.inputs[name] = info.shape()
        return name

    def addInitializedInputTensor(
        self,
        initVal: ArrayLike,
        variableSettings: VariableSettings | str | None = None,
        debugContext: str = "",
    ) -> str:
        """Adds a weight, or a constant if it holds no floats. The settings may be left out."""
        if isinstance(variableSettings, str):
            debugContext = variableSettings
            variableSettings = None
        graph, value = self._graph, held(initVal)
        name = graph.claim(debugContext or "init_input")
        if value.dtype.kind != "f":
            if variableSettings is not None:
                raise popart_exception(f"{name!r} holds {value.dtype}, so it cannot be grouped")
            graph.model.add_constant(name, lent(value))
            return name
        graph.model.add_weight(name, lent(value))
        graph.initializers.append(name)
        if variableSettings is not None:
            graph.annotation.set_settings(name, variableSettings)
            if variableSettings.getSharedVariableDomain().type is not CommGroupType.All:
                # Until a session gives the replica count, the first axis is taken for the groups.
                graph.model.set_group(name, "Ungrouped", 0, value.shape[0] if value.ndim else 1)
        return name

    def addOutputTensor(self, outputName: str) -> None:
        self._graph.check_known([outputName])
        self._graph.outputs.append(outputName)

    def reshape_const(
        self, aiOnnx: object, args: Names, shape: Ints, debugContext: str = ""
    ) -> str:
        return self._graph.op("Reshape", [*args, self._graph.shape_constant(shape)], debugContext)

    def getModelProto(self) -> bytes:
        return self._graph.to_bytes()

    def saveModelProto(self, filename: str | os.PathLike[str]) -> None:
        _core.Model.from_bytes(self.getModelProto()).save(filename, {})

    def getInputTensorIds(self) -> list[str]:
        return [*self._graph.inputs, *self._graph.initializers]

    def getOutputTensorIds(self) -> list[str]:
        return list(self._graph.outputs)

    def getTrainableTensorIds(self) -> list[str]:
        return list(self._graph.initializers)

    def getTensorShape(self, id: str) -> list[int]:
        return self._graph.describe(id)[1]

    def getTensorDtypeString(self, id: str) -> str:
        return self._graph.describe(id)[0]

    def isInitializer(self, id: str) -> bool:
        return id in self._graph.initializers

    @contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        self._graph.scopes.append(name)
        try:
            yield
        finally:
            self._graph.scopes.pop()

    def getNameScope(self, name: str = "") -> str:
        return "/".join([*self._graph.scopes, name])

    @overload
    def virtualGraph(self, value: int, /) -> AbstractContextManager[None]: ...

    @overload
    def virtualGraph(self, nodeOutputNames: str | Iterable[str], /, value: int = 0) -> None: ...

    def virtualGraph(
        self, target: int | str | Iterable[str], /, value: int = 0
    ) -> AbstractContextManager[None] | None:
        """Places the ops inside a `with` block, or the op that makes these tensors."""
        if isinstance(target, int):
            return self._placing(target)
        names = [target] if isinstance(target, str) else list(target)
        self._graph.check_known(names)
        self._graph.annotation.ipus |= dict.fromkeys(names, value)
        return None

    @contextmanager
    def _placing(self, ipu: int) -> Iterator[None]:
        outer, self._graph.ipu = self._graph.ipu, ipu
        try:
            yield
        finally:
            self._graph.ipu = outer

    def setPartialsType(self, nodeOutputName: str, partialsType: str) -> None:
        if partialsType.upper() != "FLOAT":
            raise popart_exception(
                f"partials of {partialsType} are not supported: sums are always in FLOAT"
            )

    # These tune an IPU's memory or schedule, and have no effect here.

    def pipelineStage(self, *arguments: str | int) -> AbstractContextManager[None]:
        return nullcontext()

    def schedulePriority(self, value: float) -> AbstractContextManager[None]:
        return nullcontext()

    def recomputeOutputInBackwardPass(
        self, nodeOutputName: str | Iterable[str], value: RecomputeType = RecomputeType.Recompute
    ) -> None:
        pass

    def checkpointOutput(self, nodeOutputNames: Names) -> list[str]:
        return list(nodeOutputNames)

    def setAvailableMemoryProportion(
        self, nodeOutputName: str | Iterable[str], availableMemoryProportion: float
    ) -> None:
        pass

    def setInplacePreferences(self, nodeOutputName: str, prefs: Mapping[str, float]) -> None:
        pass

    def setSerializeMatMul(
        self,
        nodeOutputName: Iterable[str],
        mode: str,
        factor: int = 0,
        keep_precision: bool = False,
    ) -> None:
        pass

    def setGraphName(self, name: str) -> None:
        pass
