"""Types and shapes, and how arrays cross to the native module."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from popdist._arrays import Array, buffer, readable

from popart._enums import DataType
from popart._errors import popart_exception
from popdist import _core

# NumPy's name for each of PopART's types.
_NUMPY_NAMES = {"FLOAT": "float32", "DOUBLE": "float64"} | {
    name: name.lower()
    for name in DataType.__members__
    if name not in ("FLOAT", "DOUBLE", "UNDEFINED")
}
_POPART_NAMES = {numpy: name for name, numpy in _NUMPY_NAMES.items()}

# The runtime's types, with ONNX's number for each.
ONNX_CODES = {"float32": 1, "uint8": 2, "int32": 6, "int64": 7, "bool": 9, "float16": 10}

# A type as PopART names it, or as NumPy does.
TypeName: TypeAlias = DataType | str


def numpy_name(dtype: TypeName) -> str:
    name = dtype.name if isinstance(dtype, DataType) else dtype
    if name in _POPART_NAMES:
        return name
    if name not in _NUMPY_NAMES:
        raise popart_exception(f"{name!r} is not a type; use one of {', '.join(_NUMPY_NAMES)}")
    return _NUMPY_NAMES[name]


def held_as(dtype: TypeName) -> str:
    """The runtime's type for `dtype`. Labels and indices are often uint32, which int64 holds."""
    name = numpy_name(dtype)
    if name == "uint32":
        return "int64"
    if name not in ONNX_CODES:
        known = ", ".join(_POPART_NAMES[own] for own in ONNX_CODES)
        raise popart_exception(f"the type {_POPART_NAMES[name]} is not supported; use {known}")
    return name


def held(values: ArrayLike) -> Array:
    """`values` as a contiguous array of a type that the runtime has."""
    array = readable(values)
    return array.astype(held_as(array.dtype.name), copy=False)


def lent(array: Array) -> "_core.Array":
    """`array` comes from `held`, and the caller keeps it alive."""
    return buffer(array), array.shape


def received(exported: "_core.Exported") -> Array:
    (dtype, shape), data = exported
    return np.frombuffer(data, dtype).reshape(shape)


class TensorInfo:
    """A type and a shape: `TensorInfo("FLOAT", [2, 3])`, or those of an array."""

    __slots__ = ("_dtype", "_shape")

    def __init__(
        self, dataType: TypeName | Array | np.generic, shape: Iterable[int] | None = None
    ) -> None:
        if isinstance(dataType, np.ndarray | np.generic):
            shape = dataType.shape
            dataType = dataType.dtype.name
        if shape is None:
            raise TypeError("TensorInfo takes a type and a shape, or an array")
        self._dtype = numpy_name(dataType)
        self._shape = [int(size) for size in shape]

    def shape(self) -> list[int]:
        return list(self._shape)

    def data_type(self) -> str:
        return _POPART_NAMES[self._dtype]

    def data_type_lcase(self) -> str:
        return self._dtype

    def __repr__(self) -> str:
        return f"TensorInfo({self.data_type()!r}, {self._shape})"


class InputShapeInfo:
    """The shapes of the inputs whose sizes an ONNX file leaves open."""

    __slots__ = ("_infos",)

    def __init__(self) -> None:
        self._infos: dict[str, TensorInfo] = {}

    def add(self, tensorId: str, info: TensorInfo) -> None:
        self._infos[tensorId] = info

    def get(self, tensorId: str) -> TensorInfo:
        return self._infos[tensorId]

    def has(self, tensorId: str) -> bool:
        return tensorId in self._infos
