"""Graphcore's own ops, written as ONNX's, so that any ONNX tool reads the model.

An op of several parts computes in float32, and rounds a float16 result once.
"""

import math
from collections.abc import Callable

import numpy as np

from popart._enums import ReductionType
from popart._errors import popart_exception
from popart._graph import Graph, Ints, Names
from popart._op_kinds import Plain
from popart._tensors import ONNX_CODES

# The least probability whose logarithm `nllloss` takes.
PROBABILITY_FLOORS = {"float32": 1e-7, "float16": 6.104e-5}


class AiGraphcoreOpset1:
    __slots__ = ("_graph",)

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    nop = Plain("Identity")

    def identityloss(
        self, args: Names, reduction: ReductionType = ReductionType.Mean, debugContext: str = ""
    ) -> str:
        return self._reduced(_only(args), reduction, debugContext)

    def l1loss(
        self,
        args: Names,
        lambda_: float | None = None,
        reduction: ReductionType = ReductionType.Mean,
        debugContext: str = "",
        **keywords: float,
    ) -> str:
        """PopART calls the factor `lambda`, which Python accepts only as `**{"lambda": 0.1}`."""
        factor = keywords.pop("lambda", lambda_)
        if keywords or factor is None:
            raise TypeError("l1loss takes args, lambda, reduction and debugContext")

        def loss(x: str) -> str:
            return self._reduced(self._times(self._op("Abs", x), factor), reduction)

        return self._in_float32(loss, [_only(args)], debugContext)

    def nllloss(
        self,
        args: Names,
        reduction: ReductionType = ReductionType.Mean,
        ignoreIndex: int | None = None,
        inputIsLogProbability: bool = False,
        debugContext: str = "",
    ) -> str:
        self._needs_opset(9, "nllloss")
        graph, (scores, labels) = self._graph, args
        (dtype, shape), (label_type, label_shape) = graph.describe(scores), graph.describe(labels)
        if label_shape not in (shape[:-1], [*shape[:-1], 1]) or "float" in label_type:
            raise popart_exception(
                f"nllloss needs a whole-number label for each row of {shape}, "
                f"not {label_type} {label_shape}"
            )
        floor = None if inputIsLogProbability else PROBABILITY_FLOORS.get(dtype)
        source, last = graph.producers.get(scores), len(shape) - 1
        if (
            floor
            and source
            and source.op_type == "Softmax"
            and source.attributes["axis"] in (-1, last)
        ):
            # As in PopART, a class whose probability is below the floor still has its gradient.
            scores, floor = graph.op("LogSoftmax", source.inputs, axis=last), None
        labels = self.reshape(self._cast(labels, "int64"), shape[:-1])

        def losses(x: str, labels: str) -> str:
            picked = self._picked(x, labels, shape)
            if floor:
                picked = self._op("Log", self._op("Max", picked, self._number(floor)))
            return self._op("Neg", picked)

        def loss(x: str) -> str:
            if ignoreIndex is None:
                return self._reduced(losses(x, labels), reduction)
            counts = self._op(
                "Not", self._op("Equal", labels, graph.constant(np.int64(ignoreIndex)))
            )
            any_class = self._op("Where", counts, labels, graph.constant(np.int64(0)))
            counted = self._op("Where", counts, losses(x, any_class), self._number(0))
            if reduction is not ReductionType.Mean:
                return self._reduced(counted, reduction)
            count = self._reduced(self._cast(counts, "float32"), ReductionType.Sum)
            total = self._reduced(counted, ReductionType.Sum)
            return self._op("Div", total, self._op("Max", count, self._number(1)))

        return self._in_float32(loss, [scores], debugContext)

    def _picked(self, scores: str, labels: str, shape: list[int]) -> str:
        """Each row's score for its label. A label that is no class fails the run."""
        graph, classes = self._graph, shape[-1]
        # Gather would count a negative label from the end.
        is_negative = self._op("Less", labels, graph.constant(np.int64(0)))
        labels = self._op("Where", is_negative, graph.constant(np.int64(classes)), labels)
        checked = self._op("Gather", graph.constant(np.arange(classes), "classes"), labels)
        row_starts = np.arange(math.prod(shape[:-1])).reshape(shape[:-1]) * classes
        flat = self._op("Reshape", scores, graph.shape_constant([-1]))
        return self._op("Gather", flat, self._op("Add", checked, graph.constant(row_starts)))

    def scale(self, args: Names, scale: float, debugContext: str = "") -> str:
        return self._in_float32(lambda x: self._times(x, scale), [_only(args)], debugContext)

    def scaledadd(
        self, args: Names, scale0: float = 1.0, scale1: float = 1.0, debugContext: str = ""
    ) -> str:
        """`a × scale0 + b × scale1`. A third and fourth tensor take the place of the scales."""

        def total(a: str, b: str, *scales: str) -> str:
            first, second = [*scales, *map(self._number, [scale0, scale1][len(scales) :])]
            return self._op("Add", self._op("Mul", a, first), self._op("Mul", b, second))

        return self._in_float32(total, args, debugContext)

    def swish(self, args: Names, debugContext: str = "") -> str:
        return self._in_float32(
            lambda x: self._op("Mul", x, self._op("Sigmoid", x)), [_only(args)], debugContext
        )

    def gelu(self, args: Names, debugContext: str = "") -> str:
        """The approximation by tanh."""

        def gate(x: str) -> str:
            cube = self._op("Mul", x, self._op("Mul", x, x))
            inner = self._op("Add", x, self._times(cube, 0.044715))
            return self._op("Tanh", self._times(inner, math.sqrt(2 / math.pi)))

        return self._gated(gate, args, debugContext)

    def geluerf(self, args: Names, debugContext: str = "") -> str:
        self._needs_opset(9, "geluerf")
        return self._gated(
            lambda x: self._op("Erf", self._op("Div", x, self._number(math.sqrt(2)))),
            args,
            debugContext,
        )

    def _gated(self, gate: Callable[[str], str], args: Names, stem: str) -> str:
        def gated(x: str) -> str:
            return self._times(self._op("Mul", x, self._op("Add", gate(x), self._number(1))), 0.5)

        return self._in_float32(gated, [_only(args)], stem)

    def groupnormalization(
        self, args: Names, num_groups: int, epsilon: float = 1e-5, debugContext: str = ""
    ) -> list[str]:
        """Returns the result, and each group's mean and inverse standard deviation."""
        graph = self._graph
        dtype, shape = graph.describe(args[0])
        if len(shape) < 2 or num_groups < 1 or shape[1] % num_groups:
            raise popart_exception(f"{num_groups} groups do not divide the channels of {shape}")
        x, scale, bias = (self._cast(it, "float32") for it in args)
        rows = self.reshape(x, [shape[0] * num_groups, -1])
        mean = graph.op("ReduceMean", [rows], axes=[1])
        centred = self._op("Sub", rows, mean)
        variance = graph.op("ReduceMean", [self._op("Mul", centred, centred)], axes=[1])
        inverse = self._op(
            "Reciprocal", self._op("Sqrt", self._op("Add", variance, self._number(epsilon)))
        )
        standard = self.reshape(self._op("Mul", centred, inverse), shape)
        scale, bias = (self.reshape(it, [-1] + [1] * (len(shape) - 2)) for it in (scale, bias))
        result = self._op("Add", self._op("Mul", standard, scale), bias)
        outputs = [result, self.reshape(mean, [-1]), self.reshape(inverse, [-1])]
        return [self._cast(output, dtype, debugContext) for output in outputs]

    def reshape(self, args: str, shape: Ints, debugContext: str = "") -> str:
        """Unlike the other ops, it takes one tensor and not a list."""
        return self._graph.op("Reshape", [args, self._graph.shape_constant(shape)], debugContext)

    def slice(
        self, args: Names, ends: Ints, starts: Ints, axes: Ints = (), debugContext: str = ""
    ) -> str:
        graph, axes = self._graph, list(axes)
        if graph.settled_opset() < 10:
            return graph.op("Slice", args, debugContext, ends=ends, starts=starts, axes=axes)
        bounds = [starts, ends, axes] if axes else [starts, ends]
        return graph.op("Slice", [_only(args), *map(graph.shape_constant, bounds)], debugContext)

    def subsample(self, args: Names, strides: Ints, debugContext: str = "") -> str:
        return self._stepped("subsample", _only(args), dict(enumerate(strides)), debugContext)

    def reverse(self, args: Names, dimensions: Ints, debugContext: str = "") -> str:
        dimensions = list(dimensions)
        if len(set(dimensions)) < len(dimensions):
            raise popart_exception(f"reverse names an axis twice in {dimensions}")
        return self._stepped("reverse", _only(args), dict.fromkeys(dimensions, -1), debugContext)

    def _stepped(self, name: str, x: str, steps: dict[int, int], stem: str) -> str:
        """The whole of each axis, in steps of a size."""
        self._needs_opset(10, name)
        starts = [0 if step > 0 else -1 for step in steps.values()]
        ends = [2**62 if step > 0 else -(2**62) for step in steps.values()]
        bounds = map(self._graph.shape_constant, [starts, ends, steps.keys(), steps.values()])
        return self._graph.op("Slice", [x, *bounds], stem)

    def fmod(self, args: Names, debugContext: str = "") -> str:
        self._needs_opset(10, "fmod")
        return self._graph.op("Mod", args, debugContext, fmod=1)

    def _needs_opset(self, least: int, name: str) -> None:
        if (self._graph.opset or least) < least:
            raise popart_exception(f"{name} needs ONNX opset {least} or later")

    def _op(self, op_type: str, *inputs: str) -> str:
        return self._graph.op(op_type, inputs)

    def _number(self, value: float) -> str:
        return self._graph.constant(np.float32(value))

    def _times(self, x: str, factor: float) -> str:
        return self._op("Mul", x, self._number(factor))

    def _cast(self, x: str, dtype: str, stem: str = "") -> str:
        return self._graph.op("Cast", [x], stem, to=ONNX_CODES[dtype])

    def _in_float32(self, function: Callable[..., str], args: Names, stem: str) -> str:
        dtype, _ = self._graph.describe(args[0])
        if "float" not in dtype:
            raise popart_exception(f"{args[0]!r} must hold floats, not {dtype}")
        result = function(*(self._cast(x, "float32") for x in args))
        return self._cast(result, dtype, stem)

    def _reduced(self, x: str, reduction: ReductionType, stem: str = "") -> str:
        if reduction is ReductionType.NoReduction:
            return self._graph.op("Identity", [x], stem)
        op_type = {ReductionType.Sum: "ReduceSum", ReductionType.Mean: "ReduceMean"}[reduction]
        return self._graph.op(op_type, [x], stem, keepdims=0)


def _only(args: Names) -> str:
    if isinstance(args, str) or len(args) != 1:
        raise popart_exception(f"this op takes a list of one tensor, not {args!r}")
    return args[0]
