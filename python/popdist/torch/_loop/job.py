"""The public face of a loop that heals."""

import itertools
import operator
import os
import sys
import time
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from popdist import _core
from popdist._errors import ConfigError, UsageError
from popdist.torch._loop.batches import Batches, Collate, Source, length_of
from popdist.torch._loop.evaluation import Evaluation, Scoring
from popdist.torch._loop.keeper import Keeper, Plan, share_first_state
from popdist.torch._loop.loop import Loop
from popdist.torch._loop.parts import Parts, Stateful
from popdist.torch._loop.seeds import Seeds
from popdist.torch._loop.step import Ballot, Machinery
from popdist.torch._loop.team import Team

# A newcomer runs the script from its top, and must not enter the wrong one of its loops.
_loop_numbers = itertools.count(1)


class Job:
    """Trains `model` on all replicas, with the same bits on any layout and after any loss.

    `others` are saved with it: optimizers, schedulers, and anything else that has `state_dict` and
    `load_state_dict`. `output` is the run folder, which is resumed if it holds this run.
    `checkpoint_every` counts steps, and by default checkpoints take 1% of the time.
    """

    def __init__(
        self,
        model: nn.Module,
        *others: Stateful,
        output: str | os.PathLike[str] | None = None,
        seed: int = 0,
        checkpoint_every: int | None = None,
    ) -> None:
        self._team = Team()
        with self._team.naming_mistakes():
            self._parts = Parts(model, others)
            # The script may change its working folder while the run goes on.
            self._output = None if output is None else os.path.abspath(output)
            self._seed = _count("seed", seed, least=0)
            self._checkpoint_every = _optional_count("checkpoint_every", checkpoint_every)
            self._threads = _threads()
        torch.set_num_threads(self._threads)
        self._collate: Collate = default_collate
        self._loop: Loop | None = None

    @property
    def state(self) -> dict[Any, Any]:
        """The script's own values, which are kept like the rest. Set them alike on every instance.

        When the loop begins, those of a resumed run or of the job's peers replace them.
        """
        return self._parts.values

    @property
    def is_leader(self) -> bool:
        """True on one live instance. What only the leader does may be lost if it dies."""
        return self._team.member.index == 0 and not self.is_newcomer

    @property
    def is_newcomer(self) -> bool:
        """Whether this process has come to a job under way, and has yet to enter the loop."""
        return self._team.member.is_newcomer

    def steps(
        self,
        dataset: Any,
        batch_size: int,
        epochs: int = 1,
        max_steps: int | None = None,
        accumulation: int = 1,
        shuffle: bool = True,
        drop_remainder: bool = False,
        num_workers: int = 0,
        collate_fn: Collate | None = None,
    ) -> Loop:
        """The steps that remain of the run. `batch_size` is for each replica and micro-batch.

        A `break` on every instance ends the run. After SIGTERM, SIGINT or SIGHUP the loop saves its
        step and raises `SystemExit`.
        """
        team, parts = self._team, self._parts
        with team.naming_mistakes():
            if self._loop is not None:
                raise UsageError("job.steps is called once: give it `epochs`, or make another Job")
            team.follow_world()
            parts.survey()
            samples, epochs = length_of(dataset), _count("epochs", epochs)
            batch_size = _count("batch_size", batch_size)
            accumulation = _count("accumulation", accumulation)
            max_steps = _optional_count("max_steps", max_steps, least=0)
            workers = _count("num_workers", num_workers, least=0)
            shuffle, drop_remainder = bool(shuffle), bool(drop_remainder)
            replicas = team.total_replicas
            order = _core.TrainingOrder(
                samples, self._seed, batch_size, replicas, drop_remainder, accumulation, shuffle
            )
            last_step = min(epochs * order.steps_per_epoch, 2**63)
            last_step = last_step if max_steps is None else min(last_step, max_steps)
            settings = {
                "data": f"{samples} samples",
                "seed": self._seed,
                "batch size": batch_size,
                "accumulation": accumulation,
                "shuffle": shuffle,
                "drop_remainder": drop_remainder,
            }
            adjustable = {
                "epoch count": epochs,
                "step limit": max_steps,
                "PyTorch version": torch.__version__,
                "CPU capability": torch.backends.cpu.get_cpu_capability(),
            }
            number = next(_loop_numbers)
            plan = Plan(
                model=type(parts.model).__name__,
                output=self._output,
                identity=ascii((number, sys.argv)),
                checkpoint_every=self._checkpoint_every,
                settings=parts.settings() | {name: str(it) for name, it in settings.items()},
                adjustable_settings={name: str(it) for name, it in adjustable.items()},
                epochs=-(-last_step // order.steps_per_epoch),
                last_step=last_step,
            )
        keeper = Keeper(team, parts, plan, self._threads)

        def vote(step: int) -> Ballot:
            generation = team.member.generation if team.member.has_newcomer else None
            return Ballot(*keeper.run.ballot(step), generation)

        self._collate = collate_fn or default_collate
        source = Source(dataset, self._collate, Seeds(self._seed, has_devices=False))
        batches = Batches(source, order, accumulation, last_step, workers)
        machinery = Machinery(team, parts, self._seeds(), batches, batch_size, vote)
        self._loop = Loop(machinery, keeper, last_step, {"loop of the script": f"number {number}"})
        return self._loop

    def evaluate(
        self,
        dataset: Any,
        function: Scoring,
        batch_size: int = 32,
        *,
        collate_fn: Collate | None = None,
    ) -> dict[str, float]:
        """The exact mean of each value that `function` gives, which is one for each sample.

        Every instance calls this. It runs in eval mode and without gradients. `collate_fn` defaults
        to that of `steps`.
        """
        team, loop, started = self._team, self._loop, time.perf_counter()
        with team.naming_mistakes():
            if self.is_newcomer:
                raise UsageError(
                    "this process has come to a running job, and has no weights to evaluate until "
                    "it enters the loop: before that, evaluate only `if not job.is_newcomer`"
                )
            batch_size = _count("batch_size", batch_size)
            team.follow_world()
            if loop is None or not loop.has_begun:
                share_first_state(team, self._parts, self._threads)
            collate = collate_fn or self._collate
            evaluation = Evaluation(
                team, self._parts, self._seeds(), dataset, function, batch_size, collate
            )
            scores = evaluation.means(0 if loop is None else loop.step_for_evaluation())
        if loop is not None:
            loop.add_scores(scores, time.perf_counter() - started)
        return scores

    def _seeds(self) -> Seeds:
        return Seeds(self._seed, has_devices=not all(it.is_cpu for it in self._parts.parameters()))


def _count(name: str, value: Any, least: int = 1) -> int:
    is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_whole or not least <= operator.index(value) < 2**64:
        raise UsageError(f"{name} is {value!r}: give a whole number of at least {least}")
    return operator.index(value)


def _optional_count(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else _count(name, value, least)


def _threads() -> int:
    """PyTorch's bits depend on the count, so one that follows from the layout is not taken."""
    text = "" if os.environ.get("POPRUN_THREADS_AUTO") else os.environ.get("POPRUN_THREADS", "")
    if text and not (text.isdecimal() and int(text) > 0):
        raise ConfigError(f"POPRUN_THREADS is {text!r}: give a whole number of at least 1")
    return int(text or 1)
