"""The optimizers' settings. The runtime has their equations."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from popart._enums import AdamMode, DataType, SGDAccumulatorAndMomentum, WeightDecayMode
from popart._errors import popart_exception

# A number, or a number and whether it is constant.
Setting: TypeAlias = float | tuple[float, bool]
Rule: TypeAlias = dict[str, float | bool | str]


@dataclass(slots=True)
class ClipNormSettings:
    """Clips the joint norm of the gradients. `weightIds` must name every weight, or be `None`."""

    weightIds: list[str] | None
    maxNorm: float

    @staticmethod
    def clipAllWeights(maxNorm: float) -> "ClipNormSettings":
        return ClipNormSettings(None, maxNorm)

    @staticmethod
    def clipWeights(weightIds: Iterable[str], maxNorm: float) -> "ClipNormSettings":
        return ClipNormSettings(list(weightIds), maxNorm)


@dataclass(slots=True)
class Request:
    """An optimizer as the native module takes it."""

    default: Rule
    specific: list[tuple[str, Rule]]
    frozen: list[str]
    loss_scaling: float
    clip_norm: float | None


class Optimizer:
    """The base of the optimizers. The key of a default is `default` and the setting's name."""

    __slots__ = ("_clipping", "_default", "_loss_scaling", "_specific")
    _DEFAULTS: ClassVar[dict[str, float]]

    def __init__(
        self,
        values: Mapping[str, Setting],
        form: Rule,
        clipping: Iterable[ClipNormSettings],
        state_types: Iterable[DataType],
    ) -> None:
        if DataType.FLOAT16 in state_types:
            raise popart_exception("an optimizer's state in FLOAT16 is not supported: it is FLOAT")
        values = dict(values)
        self._loss_scaling = _number(values.pop("lossScaling", 1))
        keys = {f"default{name[0].upper()}{name[1:]}": name for name in self._DEFAULTS}
        keys |= {name: name for name in ("nesterov", "maxWeightNorm") if name in self._DEFAULTS}
        self._default = {**self._DEFAULTS, **form, **_read(values, keys)}
        self._specific: dict[str, Rule] = {}
        self._clipping = list(clipping)

    def insertSpecific(self, tensorId: str, values: Mapping[str, Setting]) -> None:
        """Gives one weight settings of its own, under keys such as `learningRate`."""
        self._specific[tensorId] = self._default | _read(values, {it: it for it in self._DEFAULTS})

    def getLossScalingVal(self) -> float:
        return self._loss_scaling

    def _request(self, weights: Iterable[str], frozen: Iterable[str]) -> Request:
        """`weights` are the variables of the session's graph."""
        known, clip_norm = set(weights), None
        frozen = [name for name in frozen if name in known]
        for settings in self._clipping:
            is_partial = settings.weightIds is not None and known - {*frozen, *settings.weightIds}
            if is_partial or clip_norm is not None:
                raise popart_exception(
                    "clipping some weights apart from others is not supported: "
                    "use ClipNormSettings.clipAllWeights"
                )
            clip_norm = settings.maxNorm
        return Request(
            self._default, list(self._specific.items()), frozen, self._loss_scaling, clip_norm
        )


def _number(setting: Setting) -> float:
    return float(setting[0] if isinstance(setting, tuple | list) else setting)


def _read(values: Mapping[str, Setting], keys: Mapping[str, str]) -> Rule:
    for key in values:
        if key not in keys:
            raise popart_exception(
                f"the optimizer has no setting {key!r}; it has {', '.join(keys)}"
            )
    return {keys[key]: _number(setting) for key, setting in values.items()}


class SGD(Optimizer):
    __slots__ = ()
    # The velocity's scale only keeps it within float16's range, and cancels out.
    _DEFAULTS = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "momentum": 0,
        "dampening": 0,
        "velocityScaling": 1,
        "nesterov": 0,
    }

    def __init__(
        self,
        pyd: Mapping[str, Setting] | None = None,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
    ) -> None:
        form: Rule = {"isCombined": accumulatorAndMomentum is SGDAccumulatorAndMomentum.Combined}
        super().__init__(pyd or {}, form, clip_norm_settings, [accumType, accl1Type])


class ConstSGD(SGD):
    __slots__ = ()

    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
    ) -> None:
        values = {
            "defaultLearningRate": learning_rate,
            "defaultWeightDecay": weight_decay,
            "lossScaling": loss_scaling,
        }
        super().__init__(values, clip_norm_settings)


class Adam(Optimizer):
    __slots__ = ()
    _DEFAULTS = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10,
    }

    def __init__(
        self,
        values: Mapping[str, Setting] | None = None,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
    ) -> None:
        """`scaled_optimizer_state` only serves state in float16, so it has no effect."""
        form: Rule = {"mode": mode.name, "isDecoupled": weight_decay_mode is WeightDecayMode.Decay}
        super().__init__(
            values or {}, form, clip_norm_settings, [accum_type, accl1_type, accl2_type]
        )
