"""The model that a builder assembles, and the names of its tensors."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from popdist._arrays import Array

from popart._annotation import Annotation
from popart._errors import popart_exception
from popart._tensors import held, lent
from popdist import _core

DEFAULT_OPSET = 10

Names: TypeAlias = Sequence[str]
Ints: TypeAlias = Iterable[int]
# `None` and an empty list leave the attribute out.
Attribute: TypeAlias = int | float | str | Ints | Array | None


@dataclass(frozen=True, slots=True)
class Node:
    op_type: str
    inputs: list[str]
    attributes: dict[str, Attribute]


class Graph:
    def __init__(self) -> None:
        self.model = _core.Model()
        self.annotation = Annotation()
        # It is open until the first op that depends on it.
        self.opset: int | None = None
        self.inputs: dict[str, list[int]] = {}
        self.initializers: list[str] = []
        self.outputs: list[str] = []
        self.producers: dict[str, Node] = {}
        self.scopes: list[str] = []
        self.ipu: int | None = None
        self._names: set[str] = set()
        self.model.set_opset(DEFAULT_OPSET)

    def choose_opset(self, version: int) -> None:
        if self.opset not in (None, version):
            raise RuntimeError(f"this builder already uses ONNX opset {self.opset}, not {version}")
        self.model.set_opset(version)
        self.opset = version

    def settled_opset(self) -> int:
        self.opset = self.opset or DEFAULT_OPSET
        return self.opset

    def claim(self, stem: str) -> str:
        """A new name: `stem` within the name scopes, with a number if that is taken."""
        name = stem = "/".join([*self.scopes, stem])
        number = len(self._names)
        while name in self._names:
            name, number = f"{stem}/{number}", number + 1
        self._names.add(name)
        return name

    def check_known(self, names: Names) -> None:
        if isinstance(names, str):
            raise TypeError(f"give a list of tensors, such as [{names!r}]")
        for name in names:
            if name and name not in self._names:
                raise popart_exception(f"the builder has no tensor {name!r}")

    def constant(self, values: ArrayLike, stem: str = "") -> str:
        name, array = self.claim(stem or "Constant"), held(values)
        self.model.add_constant(name, lent(array))
        return name

    def shape_constant(self, sizes: Ints) -> str:
        return self.constant(np.array(list(sizes), np.int64))

    def node(
        self, op_type: str, inputs: Names, count: int, stem: str, **attributes: Attribute
    ) -> list[str]:
        self.check_known(inputs)
        arrays = {
            name: held(value)
            for name, value in attributes.items()
            if name == "value" and isinstance(value, np.ndarray)
        }
        plain = {name: _plain(value) for name, value in attributes.items() if name not in arrays}
        given = {name: value for name, value in plain.items() if value not in (None, [])}
        outputs = [self.claim(f"{stem or op_type}:{index}") for index in range(count)]
        tensors = {name: lent(array) for name, array in arrays.items()}
        self.model.add_node(op_type, list(inputs), outputs, {**given, **tensors})
        self.producers |= dict.fromkeys(outputs, Node(op_type, list(inputs), attributes))
        if self.ipu is not None:
            self.annotation.ipus[outputs[0]] = self.ipu
        return outputs

    def op(self, op_type: str, inputs: Names, stem: str = "", **attributes: Attribute) -> str:
        return self.node(op_type, inputs, 1, stem, **attributes)[0]

    def describe(self, name: str) -> tuple[str, list[int]]:
        """A tensor's type and shape. This checks the ops that it depends on."""
        self.check_known([name])
        return self.model.describe(name, list(self.inputs.values()))

    def to_bytes(self) -> bytes:
        """ONNX needs outputs, so a model that names none gives whatever no op reads."""
        read = {name for node in self.producers.values() for name in node.inputs}
        used = {id(self.producers[name]) for name in read if name in self.producers}
        firsts: dict[int, str] = {}
        for name, node in self.producers.items():
            if id(node) not in used:
                firsts.setdefault(id(node), name)
        self.model.annotation = self.annotation.to_json()
        outputs = self.outputs or list(firsts.values()) or [*self.inputs, *self.initializers]
        return self.model.with_outputs(outputs).to_bytes()


def _plain(value: Attribute) -> int | float | str | list[int] | None:
    """An attribute without NumPy's types."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    return [operator.index(item) for item in value]
