"""The outer loop: takes the steps, and acts on their votes between them."""

import atexit
import json
import math
import os
import sys
import time
import traceback
from collections.abc import Iterator, Mapping

import torch

from popdist._errors import UsageError
from popdist.torch._loop import leaving
from popdist.torch._loop.gradients import Gradients
from popdist.torch._loop.keeper import Keeper
from popdist.torch._loop.seeds import Purpose
from popdist.torch._loop.step import Machinery, Step


class Loop:
    """What `Job.steps` returns. Its length is the run's last step.

    Only the `for` statement holds its iterator, so that a `break` closes that at once.
    """

    def __init__(
        self, machinery: Machinery, keeper: Keeper, last_step: int, traits: Mapping[str, str]
    ) -> None:
        self._machinery, self._keeper, self._team = machinery, keeper, machinery.team
        self._last_step, self._traits = last_step, traits
        self._has_begun = False
        self._step: Step | None = None
        self._scores: dict[str, float] = {}
        self._started = 0.0
        self._logged_generation: int | None = None

    def __len__(self) -> int:
        return self._last_step

    def __iter__(self) -> Iterator[Step]:
        with self._team.naming_mistakes():
            if self._has_begun:
                raise UsageError("the steps were iterated twice: give `epochs` to job.steps")
            self._has_begun = True
            hooks = [
                optimizer.register_step_pre_hook(self._refuse_early_update)
                for optimizer in self._machinery.parts.optimizers
            ]
            try:
                self._begin()
                while self._keeper.steps < self._last_step and not self._keeper.has_ended:
                    step, position = self._next_step(), leaving.position_of_caller()
                    try:
                        yield step
                    except GeneratorExit:
                        if leaving.was_left_on_purpose(position):
                            self._end_early(step)
                        raise
                    self._conclude(step)
                    self._act_on_votes(step)
                self._end(is_left=self._keeper.has_ended)
            finally:
                self._step = None
                for hook in hooks:
                    hook.remove()
                self._machinery.batches.close()
                self._machinery.gradients = Gradients([])
                self._keeper.close()

    def _begin(self) -> None:
        self._keeper.begin(self._traits)
        torch.set_num_threads(self._keeper.threads)
        atexit.register(self._warn_if_unsaved)

    def _next_step(self) -> Step:
        self._step = Step(self._keeper.steps + 1, self._machinery)
        self._team.member.begin_step(self._step.number)
        self._machinery.seeds.apply(Purpose.BEFORE_STEP, self._step.number)
        self._scores, self._started = {}, time.perf_counter()
        return self._step

    def _conclude(self, step: Step) -> None:
        if step._means is None:
            raise step._unfinished("the loop went on")
        member = self._team.member
        line: dict[str, object] = {"step": step.number, "epoch": step.epoch}
        rate = {} if step._learning_rate is None else {"learning_rate": step._learning_rate}
        for name, value in (rate | step._means | self._scores).items():
            line[name] = value if math.isfinite(value) else None
        line["samples"] = self._machinery.batches.order.samples_in_step(step.number - 1)
        line["seconds"], line["time"] = time.perf_counter() - self._started, time.time()
        if self._logged_generation != member.generation:
            self._logged_generation = member.generation
            line["start"] = {"restarts": member.restarts, "instances": member.size}
        self._keeper.run.log(json.dumps(line, separators=(",", ":")))
        self._keeper.steps = step.number

    def _act_on_votes(self, step: Step) -> None:
        ballot = step._ballot
        if ballot is None or step.number == self._last_step:
            return
        if ballot.signal:
            self._end(signal=ballot.signal)
            raise SystemExit(128 + ballot.signal)
        if ballot.is_checkpoint_due:
            self._keeper.save(f"saves step {step.number}")
        # Those that finished this step first may have acted on the vote already.
        if ballot.admits_in_generation == self._team.member.generation:
            self._team.regroup(admits=True)

    def _end(self, *, is_left: bool = False, signal: int = 0) -> None:
        self._keeper.end(is_left=is_left, signal=signal)
        atexit.unregister(self._warn_if_unsaved)
        self._machinery.seeds.apply(Purpose.BEFORE_STEP, self._keeper.steps + 1)

    def _end_early(self, step: Step) -> None:
        """Python ignores what a closing generator raises, so an error here ends the process."""
        try:
            with self._team.naming_mistakes():
                if step._has_begun:
                    self._conclude(step)
                self._end(is_left=True)
        except BaseException:
            traceback.print_exc(chain=False)
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)

    def _refuse_early_update(self, *_arguments: object) -> None:
        if self._step is not None and self._step._means is None:
            with self._team.naming_mistakes():
                raise self._step._unfinished("optimizer.step() was called")

    def _warn_if_unsaved(self) -> None:
        # An exception that nobody caught has been printed, and says more.
        if not hasattr(sys, "last_value") and self._team.member.index == 0:
            print(
                f"warning: the loop was left after step {self._keeper.steps} by an exception or an "
                "exit, so its end was not saved: leave it with `break`",
                file=sys.stderr,
            )

    def step_for_evaluation(self) -> int:
        if self._step is not None and self._step._has_begun and self._step._means is None:
            raise self._step._unfinished("job.evaluate was called")
        return self._keeper.steps if self._step is None else self._step.number

    def add_scores(self, scores: Mapping[str, float], seconds: float) -> None:
        """They go into the current step's line, and their time does not."""
        self._scores.update((f"test_{name}", value) for name, value in scores.items())
        self._started += seconds

    @property
    def has_begun(self) -> bool:
        return self._has_begun
