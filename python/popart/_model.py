"""The model that a session is given, as bytes or as a path."""

import os
import warnings
from typing import TypeAlias

from popart._annotation import Annotation
from popart._enums import CommGroupType
from popart._errors import popart_exception
from popart._tensors import InputShapeInfo
from popdist import _core

Source: TypeAlias = bytes | str | os.PathLike[str]

ASSUMPTIONS = (
    "are trained, though they may be buffers",
    "are not trained, though they may be parameters",
    "are tied between layers, though an exporter may only have merged equal ones",
)


class Model:
    def __init__(self, source: Source, replicas: int, *, warns: bool = False) -> None:
        self.native = (
            _core.Model.from_bytes(source)
            if isinstance(source, bytes)
            else _core.Model.load(source)
        )
        if self.native.annotation is not None:
            self.annotation = Annotation.from_json(self.native.annotation)
        else:
            for names, assumption in zip(self.native.find_parameters(), ASSUMPTIONS, strict=True):
                if names and warns:
                    warnings.warn(f"{', '.join(names)} {assumption}", stacklevel=4)
            self.annotation = Annotation(frozen=self.native.fixed)
        self.has_groups = False
        for name, (kind, size, _) in self.annotation.variables.items():
            self.native.set_group(name, kind, size, replicas)
            self.has_groups |= kind != CommGroupType.All.name

    def input_shapes(self, given: InputShapeInfo | None) -> list[list[int]]:
        shapes = []
        for name, _, declared in self.native.inputs:
            sizes = [size for size in declared if size is not None]
            if given and given.has(name):
                sizes = given.get(name).shape()
            elif len(sizes) < len(declared):
                raise popart_exception(
                    f"the model leaves a size of the input {name!r} open: "
                    "give its shape in inputShapeInfo"
                )
            shapes.append(sizes)
        return shapes
