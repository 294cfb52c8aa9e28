"""One row of gradients for each local replica, and their sum over the job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from popdist._core import Member
from popdist.torch._loop.messages import record
from popdist.torch._tensors import buffer

# Each gradient starts on a cache line, as it does in memory of its own.
ALIGNMENT = 16
# From this many elements on, a sum of its own costs a gradient less than a copy.
LARGE = 1 << 16


@record
@dataclass
class Usage:
    """Which parameters have a gradient, by their place among the trainable ones."""

    dense: int = 0
    """One bit for each parameter."""
    sparse: dict[int, set[tuple[int, ...]]] = field(default_factory=dict)
    """The indices at which each sparse gradient has values."""

    def add(self, other: "Usage") -> None:
        self.dense |= other.dense
        for place, indices in other.sparse.items():
            self.sparse.setdefault(place, set()).update(indices)

    def has(self, place: int) -> bool:
        return bool(self.dense >> place & 1) or place in self.sparse


class Gradients:
    """Rows are f32 in host memory, or f64 if any parameter is.

    They are summed in blocks: one for all small parameters, and one for each large one.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self._lengths = [0]
        self._places: list[tuple[int, int]] = []
        """Each parameter's block, and its offset there."""
        for parameter in parameters:
            elements = parameter.numel() * (2 if parameter.is_complex() else 1)
            if elements >= LARGE:
                self._places.append((len(self._lengths), 0))
                self._lengths.append(elements)
            else:
                self._places.append((0, self._lengths[0]))
                self._lengths[0] += -(-elements // ALIGNMENT) * ALIGNMENT
        is_wide = any(parameter.dtype == torch.float64 for parameter in parameters)
        self._dtype = torch.float64 if is_wide else torch.float32
        self._replicas = range(0)
        self._rows = self._new_blocks(0)
        self._row_views: list[list[Tensor]] = []
        self._borrowed: dict[int, Tensor] = {}
        """The blocks whose only row is still where `backward` left it."""
        self._mean = self._new_blocks(1)
        self._mean_views = self._views(self._mean, 0)

    def is_for(self, parameters: Sequence[Tensor]) -> bool:
        return [*map(id, parameters)] == [*map(id, self.parameters)]

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def hold(self, replicas: range, finished: Mapping[int, object]) -> None:
        """Makes a row for each of `replicas`, and keeps the rows that are `finished`."""
        if replicas == self._replicas:
            return
        rows = self._new_blocks(len(replicas))
        for block, new in enumerate(rows):
            old = self._borrowed.pop(block, self._rows[block])
            for replica in finished:
                new[replica - replicas.start] = old[replica - self._replicas.start]
        self._rows, self._replicas = rows, replicas
        self._row_views = [self._views(rows, row) for row in range(len(replicas))]

    @torch.no_grad()
    def collect(self, replica: int, weight: float, usage: Usage, *, is_alone: bool) -> None:
        """Moves the parameters' gradients, times `weight`, to the replica's row.

        If this batch `is_alone` in the instance's step, nothing can change them before their sum.
        """
        views = self._row_views[replica - self._replicas.start]
        for place, (parameter, view) in enumerate(zip(self.parameters, views, strict=True)):
            gradient, parameter.grad = parameter.grad, None
            if gradient is None or weight == 0:
                continue
            is_first = not usage.has(place)
            if gradient.is_sparse:
                gradient = gradient.coalesce().cpu()
                indices = map(tuple, gradient.indices().T.tolist())
                usage.sparse.setdefault(place, set()).update(indices)
                (view.zero_() if is_first else view).add_(gradient.to(view.dtype), alpha=weight)
                continue
            usage.dense |= 1 << place
            block, _ = self._places[place]
            if block and is_alone and weight == 1 and _is_laid_out_as(gradient, view):
                self._borrowed[block] = gradient.as_strided((1, view.numel()), (view.numel(), 1))
            elif not is_first:
                view.add_(gradient.to("cpu", view.dtype), alpha=weight)
            elif weight == 1:
                view.copy_(gradient)
            else:
                view.copy_(gradient).mul_(weight)

    def complete(self, replica: int, usage: Usage) -> None:
        if usage.dense.bit_count() < len(self.parameters):
            for place, view in enumerate(self._row_views[replica - self._replicas.start]):
                if not usage.has(place):
                    view.zero_()

    def average(self, member: Member, weight: float, replicas: int) -> None:
        """`weight` is that of all `replicas`. The usual one costs no pass of its own."""
        for block, (rows, mean) in enumerate(zip(self._rows, self._mean, strict=True)):
            own = self._borrowed.get(block, rows)
            member.sum_replicas(buffer(own), buffer(mean), as_mean=weight == replicas)
            if weight != replicas:
                mean.div_(weight)

    def hand_out(self, usage: Usage) -> None:
        """Sets `.grad` to the last average."""
        self._borrowed.clear()
        for place, parameter in enumerate(self.parameters):
            if not usage.has(place):
                continue
            mean = self._mean_views[place]
            if not usage.dense >> place & 1:
                mean = _sparse(mean, usage.sparse[place])
            parameter.grad = mean.to(parameter.device, parameter.dtype)

    def _new_blocks(self, rows: int) -> list[Tensor]:
        return [torch.empty((rows, it), dtype=self._dtype, device="cpu") for it in self._lengths]

    def _views(self, blocks: Sequence[Tensor], row: int) -> list[Tensor]:
        """Fused optimizers need each gradient laid out in memory as its parameter is."""
        views = []
        for parameter, (block, offset) in zip(self.parameters, self._places, strict=True):
            flat = blocks[block][row, offset:]
            if parameter.is_complex():
                flat = torch.view_as_complex(flat.view(-1, 2))
            strides = torch.empty_like(parameter, device="meta").stride()
            views.append(flat.as_strided(parameter.shape, strides))
        return views


def _is_laid_out_as(gradient: Tensor, view: Tensor) -> bool:
    is_real = gradient.is_cpu and gradient.dtype == view.dtype and not view.is_complex()
    return is_real and gradient.stride() == view.stride()


def _sparse(dense: Tensor, indices: set[tuple[int, ...]]) -> Tensor:
    table = torch.tensor(sorted(indices), dtype=torch.int64).view(
        len(indices), -1 if indices else 1
    )
    return torch.sparse_coo_tensor(
        table.T, dense[tuple(table.T)], dense.shape, is_coalesced=True, check_invariants=False
    )
