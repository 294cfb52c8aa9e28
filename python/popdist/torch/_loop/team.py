"""Numbers the job's operations, so that one which a loss interrupts is finished exactly once.

Instances differ by at most one operation, since each needs all of them. So every instance keeps
the result of its last, for a peer that missed it.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from popdist import _core, _job
from popdist._errors import Error, JobFailed, Regrouping, UsageError
from popdist.torch._loop.messages import decode, encode
from popdist.torch._loop.trees import TYPE_NAMES, TYPES
from popdist.torch._tensors import buffer


@dataclass
class Result:
    value: Any = None
    tensors: Sequence[Tensor] = field(default_factory=list)


class Keeper(Protocol):
    """Whoever has the state that a newcomer needs."""

    def hand_over(self, source: int, newcomers: list[int]) -> None:
        """Runs on every member when a generation begins, and may be interrupted."""


class Team:
    def __init__(self) -> None:
        self._take_place(_core.Member(_job.world()).prepare_to_heal())
        told = _job.take_told_replica_count()
        if told not in (None, self.total_replicas) and self.member.index == 0:
            print(
                f"warning: the script was told of {told} replica(s) before it made its Job, and "
                f"the Job has {self.total_replicas}, the most that --nnodes allows. Ask after "
                "Job(...), or give --num-replicas",
                file=sys.stderr,
            )
        self.finished: int | None = None if self.member.is_newcomer else 0
        self.keeper: Keeper | None = None
        self._last = Result()

    def follow_world(self) -> None:
        """An earlier loop of this script may have left the job in a later generation."""
        self._take_place(_core.Member(_job.world()))

    def attempt(self, operation: Callable[[], Result]) -> Result | None:
        """None means that no instance finished it, and that replicas may have moved."""
        before = self.finished or 0
        try:
            self._last, self.finished = operation(), before + 1
        except Regrouping:
            self.regroup()
        return self._last if self.finished != before else None

    def perform(self, operation: Callable[[], Result]) -> Result:
        while (result := self.attempt(operation)) is None:
            pass
        return result

    def gather(self, doing: str, value: object) -> list[Any]:
        """Every instance's `value`. `doing` finishes the sentence "instance 2 …"."""
        everyone = [*map(decode, self.member.all_gather(encode((doing, value))))]
        first = everyone[0][0]
        for index, (other, _) in enumerate(everyone):
            if other != first:
                raise UsageError(
                    f"instance 0 {first}, but instance {index} {other}. Every instance must take "
                    "the same steps, evaluate at the same ones, and leave the loop at the same one"
                )
        return [value for _, value in everyone]

    def regroup(self, *, admits: bool = False) -> None:
        while True:
            if admits and self.finished is not None:
                self._take_place(self.member.admit(self.finished))
            else:
                self._take_place(self.member.rejoin(self.finished))
            admits = False
            try:
                source, behind, newcomers = self.member.handover()
                if (result := self.send(source, behind, lambda: self._last)) is not None:
                    self._last, self.finished = result, (self.finished or 0) + 1
                if self.keeper:
                    self.keeper.hand_over(source, newcomers)
                return
            except Regrouping:
                continue

    def send(self, source: int, receivers: list[int], make: Callable[[], Result]) -> Result | None:
        """Returns the source's result on the `receivers`. Its tensors must be dense."""
        members = [source, *receivers]
        if not receivers or self.member.index not in members:
            return None
        group = self.member.subgroup(members)
        if group.index == 0:
            own = make()
            kinds = [([*it.shape], TYPE_NAMES[it.dtype]) for it in own.tensors]
            group.all_gather(encode((own.value, kinds)))
            for tensor in own.tensors:
                group.broadcast(buffer(tensor))
            return None
        value, kinds = decode(group.all_gather(b"")[0])
        tensors = [torch.empty(shape, dtype=TYPES[dtype], device="cpu") for shape, dtype in kinds]
        for tensor in tensors:
            group.broadcast(buffer(tensor))
        return Result(value, tensors)

    @contextmanager
    def naming_mistakes(self) -> Iterator[None]:
        """Ends the job for an error that a restart would only repeat, so that nobody waits."""
        try:
            yield
        except JobFailed:
            raise
        except Error as error:
            if _core.has_scheduler() and not self.member.is_newcomer:
                self.member.report_bad_input(str(error))
            raise

    def _take_place(self, member: _core.Member) -> None:
        self.member = member
        _job.move_to(member.world())
        layout = _job.topology()
        self.total_replicas = layout.num_total_replicas
        first = layout.replica_index_offset
        self.replicas = range(first, first + layout.num_local_replicas)
