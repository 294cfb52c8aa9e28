"""Scores each sample once, in the same batches on any layout, and sums the scores exactly."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from popdist._errors import UsageError
from popdist.torch._loop.batches import Collate, length_of, load, one_thread
from popdist.torch._loop.buffers import Buffers
from popdist.torch._loop.messages import record
from popdist.torch._loop.parts import Parts
from popdist.torch._loop.seeds import Purpose, Seeds
from popdist.torch._loop.team import Result, Team

Scoring = Callable[[Any], Mapping[str, Any]]
# Every finite f64 is a whole multiple of 2 to the minus this.
FRACTION_BITS = 1074


@record
@dataclass
class ExactSum:
    count: int = 0
    scaled: int = 0
    not_finite: float = 0.0

    def add_values(self, values: list[float]) -> None:
        self.count += len(values)
        for value in values:
            if math.isfinite(value):
                numerator, denominator = value.as_integer_ratio()
                self.scaled += numerator << (FRACTION_BITS + 1 - denominator.bit_length())
            else:
                self.not_finite += value

    def add(self, other: "ExactSum") -> None:
        self.count += other.count
        self.scaled += other.scaled
        self.not_finite += other.not_finite

    def mean(self) -> float:
        return self.not_finite or self.scaled / (self.count << FRACTION_BITS)


@dataclass
class Evaluation:
    team: Team
    parts: Parts
    seeds: Seeds
    dataset: Any
    function: Scoring
    batch_size: int
    collate: Collate

    def means(self, step: int) -> dict[str, float]:
        team, samples = self.team, length_of(self.dataset)
        if samples == 0:
            raise UsageError("the data set to evaluate is empty")
        doing = f"evaluates {samples} samples in batches of {self.batch_size} at step {step}"
        done: dict[int, dict[str, ExactSum]] = {}
        result = None
        while result is None:
            with self._eval_mode():
                for replica in team.replicas:
                    if replica not in done:
                        done[replica] = self._score(replica, samples)
            result = team.attempt(
                lambda: Result(team.gather(doing, [done[r] for r in team.replicas]))
            )
        totals: dict[str, ExactSum] = {}
        for sums in (sums for instance in result.value for sums in instance):
            for name, part in sums.items():
                totals.setdefault(name, ExactSum()).add(part)
        for name, total in totals.items():
            if total.count != samples:
                raise UsageError(f"the function gave {name!r} for some batches, and not for all")
        self.seeds.apply(Purpose.AFTER_EVALUATION, step)
        return {name: total.mean() for name, total in totals.items()}

    def _score(self, replica: int, samples: int) -> dict[str, ExactSum]:
        size, replicas = self.batch_size, self.team.total_replicas
        batches = -(-samples // size)
        buffers = Buffers(self.parts.modules)
        sums: dict[str, ExactSum] = {}
        for batch in range(replica * batches // replicas, (replica + 1) * batches // replicas):
            indices = [*range(batch * size, min(samples, (batch + 1) * size))]
            self.seeds.apply(Purpose.EVALUATION, 0, part=batch)
            with one_thread():
                loaded = load(self.dataset, indices, self.collate)
            scores = self.function(loaded)
            buffers.take_changes()
            if not isinstance(scores, Mapping):
                raise UsageError(
                    f"the function gave a {type(scores).__name__}: return a dict of scores"
                )
            for name, values in scores.items():
                total = sums.setdefault(str(name), ExactSum())
                total.add_values(_one_each(name, values, len(indices)))
        return sums

    @contextmanager
    def _eval_mode(self) -> Iterator[None]:
        before = [(module, module.training) for module in self.parts.modules]
        for root in self.parts.roots:
            root.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, was_training in before:
                # Some modules do more in `train` than set the flag, such as unmerging weights.
                if module.training != was_training:
                    module.train(was_training)


def _one_each(name: str, values: Any, samples: int) -> list[float]:
    if isinstance(values, torch.Tensor):
        values = values.cpu()
    wide = torch.as_tensor(values, dtype=torch.float64)
    if wide.shape[:1] != (samples,) or wide.numel() != samples:
        raise UsageError(
            f"the function gave {name!r} with the shape {tuple(wide.shape)} for a batch of "
            f"{samples}: give one value for each sample, as a loss does with reduction='none'"
        )
    return wide.flatten().tolist()
