"""Methods of an opset that differ only in the op's name. Each class here makes one kind."""

from dataclasses import dataclass
from typing import Protocol

from popart._graph import Graph, Ints, Names


class _Opset(Protocol):
    _graph: Graph


class _PlainCall(Protocol):
    def __call__(self, args: Names, debugContext: str = "") -> str: ...


class _AxialCall(Protocol):
    def __call__(self, args: Names, axis: int = ..., debugContext: str = "") -> str: ...


class _ReduceCall(Protocol):
    def __call__(
        self, args: Names, axes: Ints | None = None, keepdims: int = 1, debugContext: str = ""
    ) -> str: ...


@dataclass(frozen=True)
class Plain:
    """An op with no attributes."""

    op_type: str

    def __get__(self, opset: _Opset, owner: type) -> _PlainCall:
        def call(args: Names, debugContext: str = "") -> str:
            return opset._graph.op(self.op_type, args, debugContext)

        return call


@dataclass(frozen=True)
class Axial:
    """An op whose one attribute is `axis`."""

    op_type: str
    default_axis: int

    def __get__(self, opset: _Opset, owner: type) -> _AxialCall:
        def call(args: Names, axis: int = self.default_axis, debugContext: str = "") -> str:
            return opset._graph.op(self.op_type, args, debugContext, axis=axis)

        return call


@dataclass(frozen=True)
class Reduce:
    """A reduction, perhaps with an op before or after it."""

    op_type: str
    before: str | None = None
    after: str | None = None

    def __get__(self, opset: _Opset, owner: type) -> _ReduceCall:
        def call(
            args: Names, axes: Ints | None = None, keepdims: int = 1, debugContext: str = ""
        ) -> str:
            graph = opset._graph
            inputs = [graph.op(self.before, args)] if self.before else args
            axes = None if axes is None else list(axes)
            if axes == []:
                # PopART then reduces no axis, where ONNX would reduce them all.
                inputs, axes, keepdims = [graph.op("Unsqueeze", inputs, axes=[0])], [0], 0
            result = graph.op(self.op_type, inputs, debugContext, axes=axes, keepdims=keepdims)
            return graph.op(self.after, [result], debugContext) if self.after else result

        return call
