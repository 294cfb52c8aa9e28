"""Runs calls in the order in which they were made, which must be the same on every rank.

Whoever holds the *turn* runs the next call and then its callbacks. That is the worker's own thread,
or a thread that would otherwise only wait, which saves waking another.
"""

import atexit
import functools
import queue
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from popdist.torch._backend.untraced import untraced
from popdist.torch._backend.work import Pending, Work

Action = Callable[[], object]

# A callback that has held the turn this long may be waiting for a later call, in a way that we
# cannot see.
CALLBACK_PATIENCE_SECONDS = 2.0
# A process that ends with calls pending waits this long for its peers to make them too.
EXIT_SECONDS = 5.0

_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


@untraced
class Queued(Pending):
    def __init__(self, tensors: list[Tensor], worker: "Worker", action: Action) -> None:
        # The call has a timeout of its own, and so have those ahead of it.
        super().__init__(tensors, worker.seconds * (len(worker.queue) + 2))
        self.action: Action | None = action
        self.follower_of: Queued | None = None
        """If set, the calls of its callbacks come right after that call, and not after all."""
        self._worker = worker

    def get_future(self) -> Future[Any]:
        # A DDP hook's callbacks race with the backward pass, which goes on making calls.
        if self.action and torch._C._current_graph_task_id() >= 0:
            self.follower_of = self._worker.latest
        return super().get_future()

    def _await(self, seconds: float | None) -> None:
        # A call that has begun cannot be left, so a wait with a limit takes up none.
        if seconds is None or self._worker.is_in_callback():
            self._worker.help_with(self)
        super()._await(seconds)


class Worker:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.queue: deque[Queued] = deque()
        self.latest: Queued | None = None
        self._turn = threading.RLock()
        self._finishing: tuple[int, Queued] | None = None
        """The thread that runs callbacks now, and whose they are."""
        self._is_in_call = False
        self._alarms: queue.SimpleQueue[bool] | None = None

    def run(self, action: Action, tensors: list[Tensor], *, is_async: bool) -> Work:
        if self._finishing and self.is_in_callback():
            self._run_through(self._finishing[1].follower_of or self.latest)
            return self._run_now(action, tensors)
        turn = self._turn
        if not is_async and turn.acquire(blocking=False):
            try:
                if not self.queue:
                    return self._run_now(action, tensors)
            finally:
                turn.release()
        work = self.latest = Queued(tensors, self, action)
        self.queue.append(work)
        (self._alarms or self._start()).put(True)
        return work

    def is_in_callback(self) -> bool:
        finishing = self._finishing
        return finishing is not None and finishing[0] == threading.get_ident()

    def help_with(self, work: Queued) -> None:
        turn = self._turn
        if turn.acquire(blocking=False):
            try:
                self._run_through(work)
            finally:
                turn.release()

    def drain(self, seconds: float | None = None) -> None:
        """Waits for every call so far. Their errors stay with them."""
        if (latest := self.latest) and not self.is_in_callback():
            with suppress(Exception):
                latest.wait(None if seconds is None else timedelta(seconds=seconds))

    def _run_now(self, action: Action, tensors: list[Tensor]) -> Work:
        self._is_in_call = True
        try:
            # This mode, unlike no_grad, may also write to tensors that were made in it.
            with torch._C._InferenceMode(True):
                action()
        finally:
            self._is_in_call = False
        return Work(tensors)

    def _run_through(self, last: Queued | None) -> None:
        turn = self._turn
        while last and last.action and self.queue and turn is self._turn:
            self._run_next()

    def _run_next(self) -> None:
        work, error = self.queue.popleft(), None
        action, work.action = work.action, None
        try:
            self._run_now(action or int, [])
        except BaseException as caught:
            error = caught
        outer, self._finishing = self._finishing, (threading.get_ident(), work)
        work.finish(error)
        work.follower_of = None
        if self.is_in_callback():
            self._finishing = outer
        if self.latest is work:
            self.latest = None
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise error

    def _start(self) -> "queue.SimpleQueue[bool]":
        alarms = self._alarms = queue.SimpleQueue()
        weakref.finalize(self, alarms.put, False).atexit = False
        _workers.add(self)
        _keep_watch()
        # A daemon, so that a call whose peers never come cannot keep a failed process alive.
        threading.Thread(target=_serve, args=[weakref.ref(self), alarms], daemon=True).start()
        return alarms

    def _serve_queue(self) -> None:
        with (turn := self._turn):
            while self.queue and turn is self._turn:
                self._run_next()

    def _relieve(self) -> None:
        """Leaves the turn to a callback that is stuck, and goes on with a new one."""
        self._finishing, self._turn = None, threading.RLock()
        if self._alarms:
            self._alarms.put(False)
        self._start().put(True)


def _serve(worker: "weakref.ref[Worker]", alarms: "queue.SimpleQueue[bool]") -> None:
    while alarms.get() and (alive := worker()):
        if alive.queue:
            alive._serve_queue()
        del alive


@functools.cache
def _keep_watch() -> None:
    def watch() -> None:
        seen: list[object] = []
        while True:
            time.sleep(CALLBACK_PATIENCE_SECONDS)
            stuck = [it for it in [*_workers] if it.queue and it._finishing and not it._is_in_call]
            for worker in stuck:
                if any(worker._finishing is it for it in seen):
                    worker._relieve()
            seen = [worker._finishing for worker in stuck]
            del stuck

    threading.Thread(target=watch, daemon=True).start()
    atexit.register(_drain_all)


def _drain_all() -> None:
    if not hasattr(sys, "last_value"):
        for worker in [*_workers]:
            worker.drain(EXIT_SECONDS)
