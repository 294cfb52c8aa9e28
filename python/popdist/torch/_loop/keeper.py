"""Keeps the job's state alike and safe: at the start, in checkpoints, and for newcomers."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from popdist import _core
from popdist._errors import Regrouping, UsageError
from popdist.torch._loop.parts import Parts, State
from popdist.torch._loop.team import Result, Team
from popdist.torch._loop.trees import TYPE_NAMES, TYPES
from popdist.torch._tensors import buffer

# Notes that a checkpoint has beside those of the parts.
THREADS = "the thread count"
LEFT_BY = "the job that left the loop"


@dataclass
class Plan:
    """What makes a run this one, and where it goes. The native module reads these names."""

    model: str
    output: str | None
    identity: str
    checkpoint_every: int | None
    settings: dict[str, str]
    adjustable_settings: dict[str, str]
    epochs: int
    last_step: int


def share_first_state(team: Team, parts: Parts, threads: int) -> int:
    """Gives every instance the state of instance 0, and returns its thread count."""
    own = parts.capture(parts.modes())
    sent = Result((own.notes, [*own.tensors], threads), [*own.tensors.values()])
    if (received := team.send(0, [*range(1, team.member.size)], lambda: sent)) is None:
        return threads
    notes, names, threads = received.value
    parts.load(State(notes, dict(zip(names, received.tensors, strict=True))))
    return int(threads)


class Keeper:
    def __init__(self, team: Team, parts: Parts, plan: Plan, threads: int) -> None:
        self._team, self._parts, self._plan = team, parts, plan
        self.threads = threads
        self.steps = 0
        """The steps that are over."""
        self.has_ended = False
        """Whether this job had left the loop before it restarted."""
        self._run: _core.Run | None = None

    @property
    def run(self) -> _core.Run:
        assert self._run is not None, "the loop has begun"
        return self._run

    def begin(self, traits: Mapping[str, str]) -> None:
        team, plan = self._team, self._plan
        team.keeper = self
        traits = {**plan.settings, **plan.adjustable_settings, **traits}
        if team.member.is_newcomer:
            team.member.start_healing(traits)
            team.regroup()
            return
        # State that cannot be saved should stop the run before it has made a folder.
        self._parts.capture(b"")
        self._run, checkpoint = _core.Run.open(team.member, plan)
        if checkpoint is None:
            self.threads = share_first_state(team, self._parts, self.threads)
        else:
            self._resume(checkpoint)
        team.member.start_healing(traits)

    def save(self, doing: str, *, writes: bool = True, is_left: bool = False) -> State:
        """Checks that the instances agree, and starts to write. The result is what they have."""
        team = self._team
        modes = team.perform(lambda: Result(team.gather(doing, self._parts.modes()))).value[0]
        state = self._describe(modes, is_left)
        team.perform(self._compare)
        if writes:
            self.run.write(_described(state.tensors))
        return state

    def end(self, *, is_left: bool = False, signal: int = 0) -> None:
        """Returns once every folder has the last step, whoever is lost meanwhile."""
        writes = is_left or signal != 0 or self._plan.output is not None
        doing = f"leaves the loop after step {self.steps}"
        state = self.save(doing, writes=False, is_left=is_left)
        while True:
            if writes:
                self.run.write(_described(state.tensors))
            self.run.await_write()
            if signal:
                self.run.announce_stop(signal, self.steps)
            else:
                weights = self._parts.weights()
                self.run.publish(self.steps, _described(weights))
            try:
                return self._team.member.finish_healing()
            except Regrouping:
                self._team.regroup()

    def close(self) -> None:
        self._team.keeper = None
        if self._run is not None:
            self._run.close()

    def hand_over(self, source: int, newcomers: list[int]) -> None:
        team = self._team
        if newcomers:
            modes = team.gather("admits a newcomer", self._parts.modes())[source]
            self._pass_on_state(source, newcomers, modes)
        self._run = self._run or _core.Run.join(team.member, self._plan)
        self.run.regroup(team.member, self.steps)
        if newcomers:
            self._describe(modes, is_left=False)
            self.run.compare()

    def _pass_on_state(self, source: int, newcomers: list[int], modes: bytes) -> None:
        team = self._team

        def own() -> Result:
            state = self._parts.capture(modes)
            counts = (team.finished, self.steps, self.threads)
            return Result((state.notes, [*state.tensors], counts), [*state.tensors.values()])

        if (received := team.send(source, newcomers, own)) is not None:
            notes, names, counts = received.value
            self._parts.load(State(notes, dict(zip(names, received.tensors, strict=True))))
            team.finished, self.steps, self.threads = counts

    def _describe(self, modes: bytes, is_left: bool) -> State:
        state = self._parts.capture(modes)
        state.notes[THREADS] = str(self.threads)
        if is_left and (job := _restartable_job()):
            state.notes[LEFT_BY] = job
        self.run.describe(self.steps, state.notes, _described(state.tensors))
        return state

    def _compare(self) -> Result:
        self.run.compare()
        return Result()

    def _resume(self, checkpoint: _core.Checkpoint) -> None:
        notes, last_step = checkpoint.notes, self._plan.last_step
        if checkpoint.step > last_step:
            raise UsageError(
                f"the run is already at step {checkpoint.step}, and this loop ends at step "
                f"{last_step}: raise epochs or max_steps, or choose another output folder"
            )
        tensors = {
            name: torch.empty(shape, dtype=TYPES[dtype], device="cpu")
            for name, dtype, shape in checkpoint.headings()
        }
        checkpoint.read([buffer(tensor) for tensor in tensors.values()])
        self._parts.load(State(notes, tensors))
        self.steps, asked, self.threads = checkpoint.step, self.threads, int(notes[THREADS])
        if asked != self.threads:
            self.run.note(
                f"warning: the run keeps the {self.threads} thread(s) with which it began, and not "
                f"{asked}, since PyTorch's bits depend on their number"
            )
        self.has_ended = notes.get(LEFT_BY, "") == _restartable_job()


def _restartable_job() -> str | None:
    """Our launcher's name for this job, if it may restart it."""
    return os.environ.get("POPRUN_JOB_ID") if "POPRUN_SCRATCH" in os.environ else None


def _described(
    tensors: Mapping[str, Tensor],
) -> list[tuple[tuple[str, str, list[int]], tuple[int, int, str]]]:
    return [((name, TYPE_NAMES[it.dtype], [*it.shape]), buffer(it)) for name, it in tensors.items()]
