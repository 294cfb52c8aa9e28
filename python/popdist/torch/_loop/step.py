"""One step: a batch for each local replica, and then the mean gradient of the whole job."""

import operator
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from popdist._errors import UsageError
from popdist.torch._loop.batches import Batches
from popdist.torch._loop.buffers import Buffers, Changes
from popdist.torch._loop.gradients import Gradients, Usage
from popdist.torch._loop.messages import record
from popdist.torch._loop.parts import Parts
from popdist.torch._loop.seeds import Purpose, Seeds
from popdist.torch._loop.team import Result, Team

# The keys that every line of metrics.jsonl has a use for.
RESERVED_NAMES = {"step", "epoch", "samples", "seconds", "time", "start"}


@record
class Ballot(NamedTuple):
    """What is to happen once the step is over. The votes travel with its sum."""

    is_checkpoint_due: bool
    signal: int
    admits_in_generation: int | None


@record
@dataclass
class Share:
    """What one replica adds to a step, beside its row of gradients."""

    weight: float = 0.0
    usage: Usage = field(default_factory=Usage)
    values: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Under each name, a weighted sum and its weight."""
    changed_buffers: list[int] = field(default_factory=list)
    integer_buffers: dict[int, bytes] = field(default_factory=dict)

    def add_values(self, values: dict[str, tuple[float, float]]) -> None:
        for name, (total, weight) in values.items():
            before = self.values.get(name, (0.0, 0.0))
            self.values[name] = (before[0] + total, before[1] + weight)


@dataclass
class Machinery:
    """What the steps of one loop share."""

    team: Team
    parts: Parts
    seeds: Seeds
    batches: Batches
    batch_size: int
    vote: Callable[[int], Ballot]
    gradients: Gradients = field(default_factory=lambda: Gradients([]))


class Step:
    """Iterate it for a batch of each replica that this instance holds, and call `backward` on each.

    Afterwards `.grad` is the mean over the whole step, on every instance.
    """

    def __init__(self, number: int, machinery: Machinery) -> None:
        steps_per_epoch = machinery.batches.order.steps_per_epoch
        self.number = number
        """The step, counted from 1."""
        self.epoch = (number - 1) // steps_per_epoch + 1
        """The epoch, counted from 1."""
        self.ends_epoch = number % steps_per_epoch == 0
        self._machinery = machinery
        self._has_begun = False
        self._count: float | None = None
        self._recorded: dict[str, float] = {}
        self._means: dict[str, float] | None = None
        self._learning_rate: float | None = None
        self._ballot: Ballot | None = None

    @property
    def means(self) -> dict[str, float]:
        """The weighted mean of each recorded value over all replicas, once they are done."""
        if self._means is None:
            with self._machinery.team.naming_mistakes():
                raise self._unfinished("step.means was read")
        return self._means

    def count(self, things: Any) -> None:
        """Says that this batch's loss is a mean over so many things, and not over its samples."""
        if self._count is None or not 0 <= float(things) < float("inf"):
            with self._machinery.team.naming_mistakes():
                raise UsageError(
                    f"step.count({things}) needs a count of 0 or more, inside `for batch in step`"
                )
        self._count = float(things)

    def record(self, **values: Any) -> None:
        """Adds values to `means`, `metrics.jsonl` and TensorBoard. A tensor counts as its mean.

        Inside the inner loop they are weighted as the batch is. After it they are kept as they are.
        """
        target = self._means if self._count is None else self._recorded
        if target is None or not RESERVED_NAMES.isdisjoint(values):
            with self._machinery.team.naming_mistakes():
                if target is None:
                    raise self._unfinished("step.record was called")
                taken = min(RESERVED_NAMES.intersection(values))
                raise UsageError(f"metrics.jsonl has a key {taken!r} already: record another name")
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                value = value.detach() if value.dim() == 0 else value.detach().cpu().double().mean()
            target[name] = float(value)

    def __iter__(self) -> Iterator[Any]:
        machinery = self._machinery
        team, parts = machinery.team, machinery.parts
        with team.naming_mistakes():
            if self._has_begun:
                raise UsageError(f"step {self.number} was iterated twice: once gives every batch")
            self._has_begun = True
            flags = self._prepare_gradients()
            gradients, buffers = machinery.gradients, Buffers(parts.modules)
            done: dict[int, tuple[Share, Changes]] = {}
            result = None
            while result is None:
                done = {replica: it for replica, it in done.items() if replica in team.replicas}
                gradients.hold(team.replicas, done)
                is_whole_step, started = not done, time.perf_counter_ns()
                for replica in team.replicas:
                    if replica not in done:
                        share = Share()
                        yield from self._batches_of(replica, share)
                        gradients.complete(replica, share.usage)
                        changes = buffers.take_changes()
                        share.changed_buffers = [*changes]
                        if replica == 0:
                            share.integer_buffers = buffers.integers(changes)
                        done[replica] = share, changes
                if is_whole_step:
                    team.member.record_work(time.perf_counter_ns() - started)
                local = [done[replica] for replica in team.replicas]
                result = team.attempt(partial(self._sum, local, flags, buffers))
            self._apply(result, buffers)

    def _prepare_gradients(self) -> int:
        """Returns a digest of what is trained, and in which mode."""
        machinery = self._machinery
        parameters = machinery.parts.parameters()
        flags = [parameter.requires_grad for parameter in parameters]
        trainable = [it for it, flag in zip(parameters, flags, strict=True) if flag]
        machinery.gradients.clear()
        if not machinery.gradients.is_for(trainable):
            machinery.gradients = Gradients(trainable)
            machinery.gradients.clear()
        return zlib.crc32(bytes(flags) + machinery.parts.modes())

    def _batches_of(self, replica: int, share: Share) -> Iterator[Any]:
        machinery = self._machinery
        batches = machinery.batches.of(self.number, replica, machinery.team.replicas)
        is_alone = len(machinery.team.replicas) == machinery.batches.accumulation == 1
        for key, samples, batch in batches:
            machinery.seeds.apply(Purpose.FORWARD, *key)
            self._count, self._recorded = samples, {}
            yield batch
            # A whole batch weighs exactly 1, which changes no bit of its gradient.
            weight, self._count = self._count / machinery.batch_size, None
            machinery.gradients.collect(replica, weight, share.usage, is_alone=is_alone)
            share.weight += weight
            if weight > 0:
                share.add_values({k: (it * weight, weight) for k, it in self._recorded.items()})

    def _sum(self, local: list[tuple[Share, Changes]], flags: int, buffers: Buffers) -> Result:
        machinery = self._machinery
        own = (flags, machinery.vote(self.number), [share for share, _ in local])
        everyone = machinery.team.gather(f"is in step {self.number}", own)
        whole = Share(integer_buffers=everyone[0][2][0].integer_buffers)
        changed: set[int] = set()
        for index, (their_flags, _, shares) in enumerate(everyone):
            if their_flags != everyone[0][0]:
                raise UsageError(
                    f"in step {self.number}, instance 0 and instance {index} differ in which "
                    "parameters require a gradient, or in which modules are in training mode"
                )
            for share in shares:
                whole.weight += share.weight
                whole.usage.add(share.usage)
                whole.add_values(share.values)
                changed.update(share.changed_buffers)
        whole.changed_buffers = sorted(changed)
        member = machinery.team.member
        machinery.gradients.average(member, whole.weight, machinery.team.total_replicas)
        sums = []
        if buffers.needs_sum(whole.changed_buffers):
            weighted = [(share.weight, changes) for share, changes in local]
            sums.append(buffers.sum(member, whole.changed_buffers, weighted))
        # Whoever passes this knows that every peer has the average. So none will ask for it after a
        # loss, and the script may change it in place.
        member.all_gather(b"")
        return Result((whole, _count_votes([ballot for _, ballot, _ in everyone])), sums)

    def _apply(self, result: Result, buffers: Buffers) -> None:
        machinery = self._machinery
        whole, self._ballot = result.value
        machinery.gradients.hand_out(whole.usage)
        if whole.changed_buffers and whole.weight > 0:
            total = result.tensors[0] if result.tensors else torch.empty(0, device="cpu")
            buffers.merge(whole.changed_buffers, total / whole.weight, whole.integer_buffers)
        self._means = {name: operator.truediv(*pair) for name, pair in whole.values.items()}
        self._learning_rate = machinery.parts.learning_rate()
        machinery.seeds.apply(Purpose.AFTER_STEP, self.number)

    def _unfinished(self, what: str) -> UsageError:
        if not self._has_begun:
            return UsageError(f"{what} before `for batch in step` had run in step {self.number}")
        return UsageError(
            f"{what} while the inner loop of step {self.number} was unfinished. The gradients are "
            "summed when `for batch in step` comes to its end: do not leave it early, and update "
            "the model after it"
        )


def _count_votes(ballots: list[Ballot]) -> Ballot:
    admits = [it.admits_in_generation for it in ballots if it.admits_in_generation is not None]
    return Ballot(
        is_checkpoint_due=all(ballot.is_checkpoint_due for ballot in ballots),
        signal=max(ballot.signal for ballot in ballots),
        admits_in_generation=admits[0] if admits else None,
    )
