"""The host's copy of a session's weights, which PopART keeps apart from the device's."""

import numpy as np
from popdist._arrays import Array

from popart._annotation import Annotation
from popart._enums import VariableRetrievalMode
from popart._errors import popart_exception


class HostWeights:
    def __init__(self, values: dict[str, Array], annotation: Annotation, replicas: int) -> None:
        # A grouped variable has one entry for each group.
        self.values = values
        self._annotation, self.replicas = annotation, replicas

    def read(self, name: str) -> Array:
        """The value as the variable's retrieval mode gives it."""
        value, settings = self._stored(name), self._annotation.settings(name)
        if settings.getRetrievalMode() is not VariableRetrievalMode.AllReplicas:
            return value
        groups = settings.groups(self.replicas)
        by_group = value if len(groups) > 1 else value[np.newaxis]
        group_of = {replica: index for index, group in enumerate(groups) for replica in group}
        copies: Array = by_group[[group_of[replica] for replica in range(self.replicas)]]
        return copies if self.replicas > 1 else value

    def read_into(self, name: str, array: Array) -> None:
        value = self.read(name)
        _check(name, array, value)
        array[...] = value.reshape(array.shape)

    def checked(self, name: str, array: Array) -> Array:
        """A copy of a new value for a variable."""
        _check(name, array, self._stored(name))
        return np.array(array, order="C").reshape(self.values[name].shape)

    def _stored(self, name: str) -> Array:
        if name not in self.values:
            raise popart_exception(
                f"the session has no weight {name!r}; it has {', '.join(self.values)}"
            )
        return self.values[name]


def _check(name: str, array: Array, value: Array) -> None:
    has_the_shape = np.squeeze(array).shape in (np.squeeze(value).shape, (value.size,))
    if array.dtype != value.dtype or not has_the_shape:
        raise popart_exception(
            f"the weight {name!r} is {value.dtype} {list(value.shape)}, "
            f"not {array.dtype} {list(array.shape)}"
        )
