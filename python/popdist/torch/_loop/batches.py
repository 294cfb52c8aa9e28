"""Loads each micro-batch under a seed of its own, here or in workers, for replicas that move."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from popdist import _core
from popdist._errors import UsageError
from popdist.torch._loop.seeds import Purpose, Seeds

Collate = Callable[[list[Any]], Any]
STOPPING_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


def length_of(dataset: Any) -> int:
    if isinstance(dataset, DataLoader):
        raise UsageError("Job makes the batches itself: give it the data set, not a DataLoader")
    can_index = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    try:
        length = len(dataset) if can_index else None
    except (TypeError, NotImplementedError):
        length = None
    if length is None:
        raise UsageError(
            f"the data set, a {type(dataset).__name__}, has no length or cannot be indexed. Any "
            "instance must be able to load any sample: give it __len__ and __getitem__"
        )
    return length


def load(dataset: Any, samples: Sequence[int], collate: Collate) -> Any:
    if several := getattr(dataset, "__getitems__", None):
        return collate(several(samples))
    return collate([dataset[sample] for sample in samples])


class Key(NamedTuple):
    """Batches are needed in this order."""

    step: int
    replica: int
    micro_batch: int


@dataclass
class Source(Dataset[Any]):
    dataset: Any
    collate: Collate
    seeds: Seeds

    def __getitem__(self, request: tuple[Key, list[int]]) -> Any:
        key, samples = request
        self.seeds.apply(Purpose.LOADING, *key)
        return load(self.dataset, samples, self.collate)


class Batches:
    def __init__(
        self,
        source: Source,
        order: _core.TrainingOrder,
        accumulation: int,
        last_step: int,
        workers: int,
    ) -> None:
        self._source, self.order, self.accumulation = source, order, accumulation
        self._last_step, self._workers = last_step, workers
        self._replicas = range(0)
        self._requested: deque[Key] = deque()
        self._loaded: Iterator[Any] | None = None

    def of(self, step: int, replica: int, replicas: range) -> Iterator[tuple[Key, int, Any]]:
        """The micro-batches of one of this instance's `replicas`, each with its sample count."""
        self._replicas = replicas
        for key, samples in self._requests_of(step, replica):
            yield key, len(samples), self._take(key, samples)

    def close(self) -> None:
        self._loaded = None

    def _requests_of(self, step: int, replica: int) -> Iterator[tuple[Key, list[int]]]:
        for micro_batch in range(self.accumulation):
            if samples := self.order.batch(step - 1, replica, micro_batch):
                yield Key(step, replica, micro_batch), samples

    def _take(self, key: Key, samples: list[int]) -> Any:
        if self._workers:
            if self._loaded is None:
                self._loaded = self._start_workers(key)
            # After a move, the workers may have loaded batches that are now another's.
            while self._requested and self._requested[0] <= key:
                loaded, batch = self._requested.popleft(), next(self._loaded)
                if loaded == key:
                    return batch
        with one_thread():
            return self._source[key, samples]

    def _start_workers(self, first: Key) -> Iterator[Any]:
        loader = DataLoader(
            self._source,
            batch_size=None,
            sampler=self._upcoming(first.step, first.replica),
            num_workers=self._workers,
            collate_fn=_as_it_is,
            worker_init_fn=_leave_signals_to_the_loop,
            generator=torch.Generator(),
        )
        return iter(loader)

    def _upcoming(self, step: int, replica: int) -> Iterator[tuple[Key, list[int]]]:
        while step <= self._last_step:
            replica = max(replica, self._replicas.start)
            if replica not in self._replicas:
                step, replica = step + 1, 0
                continue
            for request in self._requests_of(step, replica):
                self._requested.append(request[0])
                yield request
            replica += 1


@contextmanager
def one_thread() -> Iterator[None]:
    """A worker has one thread, and the bits of a batch must not depend on who loads it."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _as_it_is(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_loop(_worker: int) -> None:
    """Schedulers signal every process, and a dead worker would keep the step from being saved."""
    loop = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING_SIGNALS)

    def obey_only_the_loop() -> None:
        while signal.sigwaitinfo(STOPPING_SIGNALS).si_pid != loop:
            pass
        os._exit(0)

    threading.Thread(target=obey_only_the_loop, daemon=True).start()
