"""Turns numpy arrays into buffers that the native module can trust."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from popdist._errors import UsageError

Array: TypeAlias = NDArray[Any]

REDUCIBLE = ("float16", "bfloat16", "float32", "float64", "int32", "int64", "uint8")


def buffer(array: Array) -> tuple[int, int, str]:
    """Describes the memory of `array` to the native module.

    `array` must come from `readable` or `writable`, and the caller must keep it alive.
    """
    # `dtype.name` is computed in Python on every use, and would double a small call's time.
    if array.dtype not in _names:
        _names[array.dtype] = array.dtype.name
    return array.ctypes.data, array.nbytes, _names[array.dtype]


_names: dict[np.dtype[Any], str] = {}


def reducible(array: Array) -> tuple[int, int, str]:
    memory = buffer(array)
    if memory[2] not in REDUCIBLE:
        raise TypeError(f"cannot reduce {array.dtype}: use one of {', '.join(REDUCIBLE)}")
    return memory


def readable(values: ArrayLike) -> Array:
    """`values` in C order, aligned and in native byte order. It is copied only if it must be."""
    array = np.asarray(values)
    if array.dtype.hasobject:
        raise TypeError("an array of objects holds pointers: use the *_object collectives")
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


@contextmanager
def writable(array: Array) -> Iterator[Array]:
    """Lends `array` itself where possible, and otherwise a copy that is written back."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"this call works in place on a numpy array, not on {type(array)}")
    if not array.flags.writeable:
        raise UsageError("the array is read-only, and this call works in place: pass a copy")
    plain = np.asarray(array)
    dense = readable(plain)
    yield dense
    if dense is not plain:
        plain[...] = dense
