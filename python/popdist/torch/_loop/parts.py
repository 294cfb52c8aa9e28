"""The objects that a job keeps alike on all instances, and their state as a whole."""

import itertools
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from popdist._errors import UsageError
from popdist.torch._loop import trees

# A resumed optimizer takes these from its checkpoint, so a change in the script would be ignored.
HYPERPARAMETERS = ("lr", "momentum", "betas", "eps", "weight_decay")


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass
class State:
    """The tensors share memory with the model's where they can, so this is no snapshot."""

    notes: dict[str, str]
    tensors: dict[str, Tensor]


class Parts:
    def __init__(self, model: nn.Module, others: Sequence[Stateful]) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"Job's first argument is the model, not a {type(model).__name__}")
        self.model = _uncompiled(model)
        self.values: dict[Any, Any] = {}
        """The script's own values."""
        self._named: dict[str, Any] = {"model": self.model}
        for other in map(_uncompiled, others):
            if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
                raise UsageError(
                    f"Job cannot save a {type(other).__name__}, which lacks state_dict and "
                    "load_state_dict: keep plain values in job.state"
                )
            names = (
                f"{_kind(other)}{number if number > 1 else ''}" for number in itertools.count(1)
            )
            self._named[next(name for name in names if name not in self._named)] = other
        self.roots = [part for part in self._named.values() if isinstance(part, nn.Module)]
        self.optimizers = [part for part in self._named.values() if isinstance(part, Optimizer)]
        self.modules: list[nn.Module] = []
        self.survey()

    def survey(self) -> None:
        """Lists the modules anew, and refuses those that sum gradients themselves."""
        self.modules = [*dict.fromkeys(it for root in self.roots for it in root.modules())]
        for module in self.modules:
            kinds = {kind.__name__ for kind in type(module).__mro__}
            if wrapper := kinds & {
                "DistributedDataParallel",
                "FullyShardedDataParallel",
                "FSDPModule",
            }:
                raise UsageError(
                    f"the model is wrapped in {wrapper.pop()}, and Job sums the gradients itself: "
                    "give it the plain model, and leave out init_process_group"
                )

    def parameters(self) -> list[Tensor]:
        """Those of the modules, and then those that only an optimizer knows."""
        return [*dict.fromkeys(itertools.chain(self._in_modules(), self._in_optimizers()))]

    def modes(self) -> bytes:
        return bytes(module.training for module in self.modules)

    def learning_rate(self) -> float | None:
        rate = self.optimizers[0].param_groups[0].get("lr") if self.optimizers else None
        return None if rate is None else float(rate)

    def weights(self) -> dict[str, Tensor]:
        entries = self.model.state_dict().items()
        return {key: trees.on_host(it, key) for key, it in entries if isinstance(it, Tensor)}

    def settings(self) -> dict[str, str]:
        """What tells this run from another, by the names that an error shows."""
        settings = {name: _describe(part) for name, part in self._named.items()}
        for name, part in self._named.items():
            for key in HYPERPARAMETERS if isinstance(part, Optimizer) else ():
                groups = [it.get(f"initial_{key}", it.get(key)) for it in part.param_groups]
                if values := [str(_plain(value)) for value in groups if value is not None]:
                    settings[f"{name}'s {key}"] = ", ".join(values)
        return settings

    def capture(self, modes: bytes) -> State:
        state = State({}, {})
        flags = bytes(parameter.requires_grad for parameter in self.parameters())
        own = {
            "job.state": self.values,
            "parameters outside the model": self._loose_parameters(),
            "requires_grad": flags,
            "training": modes,
        }
        for name, value in (
            own | {k: part.state_dict() for k, part in self._named.items()}
        ).items():
            has_ties = isinstance(self._named.get(name), nn.Module)
            encoder = trees.Encoder(state.tensors, has_ties=has_ties, has_code=name not in own)
            state.notes[name] = trees.dumps(encoder.encode(value, name))
        return state

    def load(self, state: State) -> None:
        def saved(name: str, current: object = None) -> Any:
            return trees.decode(json.loads(state.notes[name]), state.tensors, current)

        for name, part in self._named.items():
            current = part.state_dict()
            value = saved(name, current)
            if isinstance(part, nn.Module):
                # The dict's metadata tells each layer that the keys are those of this version.
                current.clear()
                current.update(value)
                value = current
            part.load_state_dict(value)
            if isinstance(part, Optimizer):
                _undo_casts(part, value)
        with torch.no_grad():
            loose = zip(
                self._loose_parameters(), saved("parameters outside the model"), strict=True
            )
            for parameter, value in loose:
                parameter.copy_(value)
        for parameter, flag in zip(self.parameters(), saved("requires_grad"), strict=True):
            parameter.requires_grad_(bool(flag))
        for module, flag in zip(self.modules, saved("training"), strict=True):
            module.training = bool(flag)
        self.values.clear()
        self.values.update(saved("job.state"))

    def _in_modules(self) -> Iterator[Tensor]:
        slots = (it for module in self.modules for it in module._parameters.values())
        return (parameter for parameter in slots if parameter is not None)

    def _in_optimizers(self) -> Iterator[Tensor]:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return (parameter for group in groups for parameter in group["params"])

    def _loose_parameters(self) -> list[Tensor]:
        return self.parameters()[len(set(self._in_modules())) :]


def _uncompiled(part: Any) -> Any:
    """The module inside `torch.compile`, so that the saved keys are the plain model's."""
    return getattr(part, "_orig_mod", part) if isinstance(part, nn.Module) else part


def _kind(part: object) -> str:
    if isinstance(part, Optimizer):
        return "optimizer"
    if isinstance(part, nn.Module):
        return "module"
    return "scheduler" if hasattr(part, "optimizer") else "object"


def _describe(part: object) -> str:
    if not isinstance(part, nn.Module):
        return type(part).__name__
    if any(map(nn.parameter.is_lazy, itertools.chain(part.parameters(), part.buffers()))):
        raise UsageError("the model has lazy layers with no weights yet: run one batch through it")
    entries = part.state_dict().items()
    shapes = [(key, str(it.dtype), *it.shape) for key, it in entries if isinstance(it, Tensor)]
    weights = sum(parameter.numel() for parameter in part.parameters())
    digest = zlib.crc32(json.dumps(shapes).encode())
    return f"{type(part).__name__} with {weights} weights (names, types and shapes {digest:08x})"


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return None if value is None else float(value)


def _undo_casts(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """`load_state_dict` gives all state the type of its parameter, which not all of it had."""
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            for key, value in saved["state"].get(index, {}).items():
                loaded = optimizer.state[parameter][key]
                if isinstance(value, Tensor) and loaded.dtype != value.dtype:
                    optimizer.state[parameter][key] = value.to(loaded.device)
