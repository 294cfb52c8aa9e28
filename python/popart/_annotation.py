"""What a builder's model needs beyond ONNX. It travels as JSON in the model's metadata."""

import json
from dataclasses import asdict, dataclass, field

from popart._enums import CommGroupType, VariableRetrievalMode
from popart._errors import popart_exception
from popart._variables import CommGroup, VariableSettings

VERSION = 1


@dataclass(slots=True)
class Annotation:
    # For each variable with settings: its group's type and size, and its retrieval mode.
    variables: dict[str, tuple[str, int, str]] = field(default_factory=dict)
    # The virtual graph of each op that has one, by the op's first output.
    ipus: dict[str, int] = field(default_factory=dict)
    # The statistics of the batch norms that are in their inference form.
    frozen: list[str] = field(default_factory=list)

    def settings(self, name: str) -> VariableSettings:
        if name not in self.variables:
            return VariableSettings()
        kind, size, retrieval = self.variables[name]
        group = CommGroup(CommGroupType[kind], size)
        return VariableSettings(group, VariableRetrievalMode[retrieval])

    def set_settings(self, name: str, settings: VariableSettings) -> None:
        group, retrieval = settings.getSharedVariableDomain(), settings.getRetrievalMode()
        self.variables[name] = (group.type.name, group.replicaGroupSize, retrieval.name)

    def to_json(self) -> str:
        return json.dumps({"format_version": VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> "Annotation":
        fields = json.loads(text)
        if (version := fields.pop("format_version")) > VERSION:
            raise popart_exception(
                f"the model's annotation has format version {version}, and this release reads up "
                f"to {VERSION}: upgrade poprun-rs"
            )
        return cls(**fields)
