"""Checks the user's arrays against a session's inputs and anchors."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from popdist._arrays import Array, buffer, readable

from popart._errors import popart_exception

# An array, and the description of its memory. Whoever uses that must hold on to the array.
Lent: TypeAlias = tuple[Array, tuple[int, int, str]]


@dataclass(slots=True)
class Port:
    name: str
    dtype: np.dtype[np.generic]
    # That of a whole run: batches, accumulation and replicas without the ones, then the tensor's.
    shape: tuple[int, ...]
    # That of one sample. The axes before it may be grouped in any way.
    sample_shape: tuple[int, ...] = ()
    # A loop gives the same arrays at every step, and checking them again would slow it.
    _last: Lent | None = None

    def as_input(self, values: Array) -> Lent:
        """`values` itself if it fits as it is, and else a copy that does."""
        last = self._last
        if last is not None and last[0] is values:
            return last
        array = readable(values)
        if array.dtype != self.dtype:
            array = self._converted(array)
        if array.shape != self.shape and not self._is_regrouped(array.shape):
            raise popart_exception(
                f"the input {self.name!r} must have the shape {list(self.shape)} for a run, "
                f"not {list(array.shape)}"
            )
        return self._lend(array)

    def _lend(self, array: Array) -> Lent:
        self._last = lent = array, buffer(array)
        return lent

    def _converted(self, array: Array) -> Array:
        """Whole numbers may come in any type, as long as they fit."""
        if array.dtype.kind in "iu" and self.dtype.kind in "iu":
            converted = array.astype(self.dtype)
            if np.array_equal(converted, array):
                return converted
        raise popart_exception(f"the input {self.name!r} must hold {self.dtype}, not {array.dtype}")

    def _is_regrouped(self, shape: tuple[int, ...]) -> bool:
        given, sample = ([size for size in it if size != 1] for it in (shape, self.sample_shape))
        ends_alike = len(shape) == 1 or given[len(given) - len(sample) :] == sample
        return ends_alike and math.prod(shape) == math.prod(self.shape)

    def as_output(self, array: Array) -> Lent:
        last = self._last
        if last is not None and last[0] is array:
            return last
        fits = array.dtype == self.dtype and array.size == math.prod(self.shape)
        if not (fits and array.flags.c_contiguous and array.flags.writeable):
            raise popart_exception(
                f"the anchor {self.name!r} needs a contiguous, writable array of {self.dtype} "
                f"{list(self.shape)}: use initAnchorArrays()"
            )
        return self._lend(array)
