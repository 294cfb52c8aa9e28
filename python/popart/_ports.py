"""Checks the user's arrays against a session's inputs and anchors."""

import math
from dataclasses import dataclass

import numpy as np
from popdist._arrays import Array, readable

from popart._errors import popart_exception


@dataclass(frozen=True, slots=True)
class Port:
    name: str
    dtype: np.dtype[np.generic]
    # That of a whole run: batches, accumulation and replicas without the ones, then the tensor's.
    shape: tuple[int, ...]
    # That of one sample. The axes before it may be grouped in any way.
    sample_shape: tuple[int, ...] = ()

    def as_input(self, values: Array) -> Array:
        """`values` itself if it fits as it is, and else a copy that does."""
        array = readable(values)
        if array.dtype != self.dtype:
            array = self._converted(array)
        if array.shape != self.shape and not self._is_regrouped(array.shape):
            raise popart_exception(
                f"the input {self.name!r} must have the shape {list(self.shape)} for a run, "
                f"not {list(array.shape)}"
            )
        return array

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

    def check_output(self, array: Array) -> None:
        fits = array.dtype == self.dtype and array.size == math.prod(self.shape)
        if not (fits and array.flags.c_contiguous and array.flags.writeable):
            raise popart_exception(
                f"the anchor {self.name!r} needs a contiguous, writable array of {self.dtype} "
                f"{list(self.shape)}: use initAnchorArrays()"
            )
