"""Gives every replica the step's buffers, such as batch norm's statistics, and merges its changes.

A buffer that is not persistent is no part of a module's state, and is left alone.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from popdist._core import Member
from popdist._errors import UsageError
from popdist.torch._tensors import buffer

Changes = dict[int, Tensor]
"""The new value of each buffer that changed, by its place among the buffers."""


class Buffers:
    """The modules' buffers as they are now."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        slots = {
            id(value): (module, name, value)
            for module in modules
            for name, value in module._buffers.items()
            if value is not None and name not in module._non_persistent_buffers_set
        }
        self._slots = [*slots.values()]
        self._before = [value.detach().clone() for _, _, value in self._slots]

    @torch.no_grad()
    def take_changes(self) -> Changes:
        """Puts the buffers back as they were."""
        changes = {}
        for place, (module, name, own) in enumerate(self._slots):
            now, before = module._buffers[name], self._before[place]
            if now is None or (now.shape, now.dtype) != (before.shape, before.dtype):
                raise UsageError(
                    f"the buffer {name} of {type(module).__name__} changed its shape or type in a "
                    "step, so its replicas cannot be merged. If it is a cache, register it with "
                    "persistent=False"
                )
            module._buffers[name] = own
            if not torch.equal(_bytes(now), _bytes(before)):
                changes[place] = now.detach().to("cpu", copy=True)
                own.copy_(before)
        return changes

    def sum(
        self, member: Member, changed: Sequence[int], replicas: Sequence[tuple[float, Changes]]
    ) -> Tensor:
        """Sums the floating-point buffers among `changed`, each times its replica's weight."""
        places = self._averaged(changed)
        rows = torch.stack(
            [
                torch.cat([_wide(changes.get(it, self._before[it])) for it in places]).mul_(weight)
                for weight, changes in replicas
            ]
        )
        total = rows.new_empty(rows.shape[1])
        member.sum_replicas(buffer(rows), buffer(total), as_mean=False)
        return total

    def needs_sum(self, changed: Sequence[int]) -> bool:
        return bool(self._averaged(changed))

    def integers(self, changes: Changes) -> dict[int, bytes]:
        averaged = self._averaged([*changes])
        return {k: _bytes(it).numpy().tobytes() for k, it in changes.items() if k not in averaged}

    @torch.no_grad()
    def merge(self, changed: Sequence[int], mean: Tensor, integers: Mapping[int, bytes]) -> None:
        targets = [_real(self._slots[place][2]) for place in self._averaged(changed)]
        parts = mean.split_with_sizes([target.numel() for target in targets])
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part.view(target.shape))
        for place, data in integers.items():
            target = self._slots[place][2]
            target.copy_(torch.frombuffer(bytearray(data), dtype=target.dtype).view(target.shape))

    def _averaged(self, places: Sequence[int]) -> list[int]:
        return [place for place in places if _real(self._before[place]).is_floating_point()]


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _wide(tensor: Tensor) -> Tensor:
    """In f64, the mean of equal values rounds back to that value."""
    return _real(tensor).to("cpu", torch.float64).reshape(-1)


def _bytes(tensor: Tensor) -> Tensor:
    dense = tensor.to_dense() if tensor.layout != torch.strided else tensor
    return dense.contiguous().view(-1).view(torch.uint8)
