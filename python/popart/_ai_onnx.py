"""ONNX's ops, with the arguments that PopART gives them in each opset.

The private classes hold what a range of opsets has in common.
"""

import numpy as np
from numpy.typing import ArrayLike

from popart._errors import popart_exception
from popart._graph import Graph, Ints, Names
from popart._op_kinds import Axial, Plain, Reduce
from popart._tensors import ONNX_CODES, TypeName, held_as

LARGEST = float(np.finfo(np.float32).max)


class _Common:
    """The ops that every opset from 7 to 11 has alike."""

    __slots__ = ("_graph",)

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    abs = Plain("Abs")
    add = Plain("Add")
    ceil = Plain("Ceil")
    div = Plain("Div")
    equal = Plain("Equal")
    exp = Plain("Exp")
    floor = Plain("Floor")
    globalaveragepool = Plain("GlobalAveragePool")
    globalmaxpool = Plain("GlobalMaxPool")
    greater = Plain("Greater")
    identity = Plain("Identity")
    less = Plain("Less")
    log = Plain("Log")
    logical_and = Plain("And")
    logical_not = Plain("Not")
    logical_or = Plain("Or")
    logical_xor = Plain("Xor")
    matmul = Plain("MatMul")
    max = Plain("Max")
    mean = Plain("Mean")
    min = Plain("Min")
    mul = Plain("Mul")
    neg = Plain("Neg")
    pow = Plain("Pow")
    prelu = Plain("PRelu")
    reciprocal = Plain("Reciprocal")
    relu = Plain("Relu")
    reshape = Plain("Reshape")
    shape = Plain("Shape")
    sigmoid = Plain("Sigmoid")
    size = Plain("Size")
    softplus = Plain("Softplus")
    softsign = Plain("Softsign")
    sqrt = Plain("Sqrt")
    sub = Plain("Sub")
    sum = Plain("Sum")
    tanh = Plain("Tanh")
    tile = Plain("Tile")

    flatten = Axial("Flatten", 1)
    gather = Axial("Gather", 0)
    logsoftmax = Axial("LogSoftmax", 1)
    softmax = Axial("Softmax", 1)

    reducel1 = Reduce("ReduceSum", before="Abs")
    reducel2 = Reduce("ReduceL2")
    reducelogsum = Reduce("ReduceSum", after="Log")
    reducemax = Reduce("ReduceMax")
    reducemean = Reduce("ReduceMean")
    reducemin = Reduce("ReduceMin")
    reduceprod = Reduce("ReduceProd")
    reducesum = Reduce("ReduceSum")
    reducesumsquare = Reduce("ReduceSumSquare")

    def argmax(self, args: Names, axis: int = 0, keepdims: int = 1, debugContext: str = "") -> str:
        return self._position("ArgMax", args, axis, keepdims, debugContext)

    def argmin(self, args: Names, axis: int = 0, keepdims: int = 1, debugContext: str = "") -> str:
        return self._position("ArgMin", args, axis, keepdims, debugContext)

    def _position(self, op_type: str, args: Names, axis: int, keepdims: int, stem: str) -> str:
        # PopART gives int32, where ONNX gives int64.
        return self.cast(
            [self._graph.op(op_type, args, axis=axis, keepdims=keepdims)], "INT32", stem
        )

    def batchnormalization(
        self,
        args: Names,
        num_outputs: int,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        debugContext: str = "",
    ) -> list[str]:
        """With one output it uses the running statistics in training too, as in PopART."""
        graph, statistics = self._graph, args[3:]
        if num_outputs == 1 and not set(statistics) <= set(graph.initializers):
            return [self._fixed_batch_norm(args, epsilon, debugContext)]
        if num_outputs == 1:
            graph.annotation.frozen += statistics
        return graph.node(
            "BatchNormalization",
            args,
            num_outputs,
            debugContext,
            epsilon=float(epsilon),
            momentum=float(momentum),
        )

    def _fixed_batch_norm(self, args: Names, epsilon: float, stem: str) -> str:
        """Only a variable can be frozen, so other statistics go through plain arithmetic."""
        graph = self._graph
        dtype, shape = graph.describe(args[0])
        along_channels = graph.shape_constant([-1] + [1] * (len(shape) - 2))
        scale, bias, mean, variance = (self.reshape([it, along_channels]) for it in args[1:])
        deviation = self.sqrt([self.add([variance, graph.constant(np.array(epsilon, dtype))])])
        standard = self.div([self.sub([args[0], mean]), deviation])
        return self.add([self.mul([standard, scale]), bias], stem)

    def cast(self, args: Names, to: TypeName, debugContext: str = "") -> str:
        return self._graph.op("Cast", args, debugContext, to=ONNX_CODES[held_as(to)])

    def concat(self, args: Names, axis: int, debugContext: str = "") -> str:
        return self._graph.op("Concat", args, debugContext, axis=axis)

    def conv(
        self,
        args: Names,
        dilations: Ints = (),
        group: int = 1,
        kernel_shape: Ints = (),
        pads: Ints = (),
        strides: Ints = (),
        debugContext: str = "",
    ) -> str:
        return self._graph.op(
            "Conv",
            args,
            debugContext,
            dilations=dilations,
            group=group,
            kernel_shape=kernel_shape,
            pads=pads,
            strides=strides,
        )

    def dropout(
        self, args: Names, num_outputs: int, ratio: float = 0.5, debugContext: str = ""
    ) -> list[str]:
        return self._graph.node("Dropout", args, num_outputs, debugContext, ratio=float(ratio))

    def elu(self, args: Names, alpha: float = 1.0, debugContext: str = "") -> str:
        return self._graph.op("Elu", args, debugContext, alpha=float(alpha))

    def gemm(
        self,
        args: Names,
        alpha: float = 1.0,
        beta: float = 1.0,
        transA: int = 0,
        transB: int = 0,
        debugContext: str = "",
    ) -> str:
        return self._graph.op(
            "Gemm",
            args,
            debugContext,
            alpha=float(alpha),
            beta=float(beta),
            transA=transA,
            transB=transB,
        )

    def hardsigmoid(
        self, args: Names, alpha: float = 0.2, beta: float = 0.5, debugContext: str = ""
    ) -> str:
        return self._graph.op(
            "HardSigmoid", args, debugContext, alpha=float(alpha), beta=float(beta)
        )

    def instancenormalization(
        self, args: Names, epsilon: float = 1e-5, debugContext: str = ""
    ) -> str:
        return self._graph.op("InstanceNormalization", args, debugContext, epsilon=float(epsilon))

    def leakyrelu(self, args: Names, alpha: float = 0.01, debugContext: str = "") -> str:
        return self._graph.op("LeakyRelu", args, debugContext, alpha=float(alpha))

    def selu(
        self, args: Names, alpha: float = 1.67326, gamma: float = 1.0507, debugContext: str = ""
    ) -> str:
        return self._graph.op("Selu", args, debugContext, alpha=float(alpha), gamma=float(gamma))

    def split(
        self, args: Names, num_outputs: int, axis: int = 0, split: Ints = (), debugContext: str = ""
    ) -> list[str]:
        return self._graph.node("Split", args, num_outputs, debugContext, axis=axis, split=split)

    def squeeze(self, args: Names, axes: Ints = (), debugContext: str = "") -> str:
        return self._graph.op("Squeeze", args, debugContext, axes=axes)

    def transpose(self, args: Names, perm: Ints = (), debugContext: str = "") -> str:
        return self._graph.op("Transpose", args, debugContext, perm=perm)

    def unsqueeze(self, args: Names, axes: Ints, debugContext: str = "") -> str:
        return self._graph.op("Unsqueeze", args, debugContext, axes=axes)


class _Before11(_Common):
    __slots__ = ()

    def clip(
        self, args: Names, max: float = LARGEST, min: float = -LARGEST, debugContext: str = ""
    ) -> str:
        return self._graph.op("Clip", args, debugContext, max=float(max), min=float(min))

    def constant(self, value: ArrayLike, debugContext: str = "") -> str:
        return self._graph.constant(value, debugContext)

    def pad(
        self,
        args: Names,
        pads: Ints,
        mode: str = "constant",
        value: float = 0.0,
        debugContext: str = "",
    ) -> str:
        return self._graph.op("Pad", args, debugContext, pads=pads, mode=mode, value=float(value))


class _Before10(_Before11):
    __slots__ = ()

    def averagepool(
        self,
        args: Names,
        kernel_shape: Ints,
        count_include_pad: int = 0,
        pads: Ints = (),
        strides: Ints = (),
        debugContext: str = "",
    ) -> str:
        return self._graph.op(
            "AveragePool",
            args,
            debugContext,
            kernel_shape=kernel_shape,
            count_include_pad=count_include_pad,
            pads=pads,
            strides=strides,
        )

    def slice(
        self, args: Names, ends: Ints, starts: Ints, axes: Ints = (), debugContext: str = ""
    ) -> str:
        return self._graph.op("Slice", args, debugContext, ends=ends, starts=starts, axes=axes)


class _Since9(_Common):
    __slots__ = ()

    erf = Plain("Erf")
    expand = Plain("Expand")
    isnan = Plain("IsNaN")
    where = Plain("Where")

    def constantofshape(self, args: Names, value: ArrayLike, debugContext: str = "") -> str:
        return self._graph.op("ConstantOfShape", args, debugContext, value=np.reshape(value, -1))


class _Since10(_Since9):
    __slots__ = ()

    slice = Plain("Slice")

    def averagepool(
        self,
        args: Names,
        kernel_shape: Ints,
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        pads: Ints = (),
        strides: Ints = (),
        debugContext: str = "",
    ) -> str:
        return self._graph.op(
            "AveragePool",
            args,
            debugContext,
            kernel_shape=kernel_shape,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            pads=pads,
            strides=strides,
        )

    def maxpool(
        self,
        args: Names,
        num_outputs: int,
        kernel_shape: Ints,
        ceil_mode: int = 0,
        dilations: Ints = (),
        pads: Ints = (),
        storage_order: int = 0,
        strides: Ints = (),
        debugContext: str = "",
    ) -> list[str]:
        return self._graph.node(
            "MaxPool",
            args,
            num_outputs,
            debugContext,
            kernel_shape=kernel_shape,
            ceil_mode=ceil_mode,
            dilations=dilations,
            pads=pads,
            storage_order=storage_order,
            strides=strides,
        )

    def mod(self, args: Names, fmod: int = 0, debugContext: str = "") -> str:
        return self._graph.op("Mod", args, debugContext, fmod=fmod)

    def roialign(
        self,
        args: Names,
        mode: str = "avg",
        output_height: int = 1,
        output_width: int = 1,
        sampling_ratio: int = 0,
        spatial_scale: float = 1.0,
        debugContext: str = "",
    ) -> str:
        # PopART takes int32 indices, where ONNX takes int64.
        inputs = [*args[:2], *(self.cast([indices], "INT64") for indices in args[2:])]
        return self._graph.op(
            "RoiAlign",
            inputs,
            debugContext,
            mode=mode,
            output_height=output_height,
            output_width=output_width,
            sampling_ratio=sampling_ratio,
            spatial_scale=float(spatial_scale),
        )


class AiOnnxOpset7(_Before10):
    __slots__ = ()

    def maxpool(
        self,
        args: Names,
        kernel_shape: Ints,
        pads: Ints = (),
        strides: Ints = (),
        debugContext: str = "",
    ) -> str:
        return self._graph.op(
            "MaxPool", args, debugContext, kernel_shape=kernel_shape, pads=pads, strides=strides
        )


class AiOnnxOpset8(_Before10):
    __slots__ = ()

    expand = Plain("Expand")

    def maxpool(
        self,
        args: Names,
        num_outputs: int,
        kernel_shape: Ints,
        pads: Ints = (),
        storage_order: int = 0,
        strides: Ints = (),
        debugContext: str = "",
    ) -> list[str]:
        return self._graph.node(
            "MaxPool",
            args,
            num_outputs,
            debugContext,
            kernel_shape=kernel_shape,
            pads=pads,
            storage_order=storage_order,
            strides=strides,
        )


class AiOnnxOpset9(AiOnnxOpset8, _Since9):
    __slots__ = ()


class AiOnnxOpset10(_Before11, _Since10):
    __slots__ = ()


class AiOnnxOpset11(_Since10):
    __slots__ = ()

    clip = Plain("Clip")
    gathernd = Plain("GatherND")
    range = Plain("Range")
    gatherelements = Axial("GatherElements", 0)

    def constant(
        self, value: ArrayLike, is_value_sparse: bool = False, debugContext: str = ""
    ) -> str:
        if is_value_sparse:
            raise popart_exception("sparse constants are not supported")
        return self._graph.constant(value, debugContext)

    def cumsum(
        self, args: Names, exclusive: int = 0, reverse: int = 0, debugContext: str = ""
    ) -> str:
        return self._graph.op("CumSum", args, debugContext, exclusive=exclusive, reverse=reverse)

    def pad(self, args: Names, mode: str = "constant", debugContext: str = "") -> str:
        return self._graph.op("Pad", args, debugContext, mode=mode)
