"""Work objects, and the threads that run asynchronous calls in order."""

import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from popdist._errors import Timeout

Action = Callable[[], object]

_DONE = threading.Event()
_DONE.set()
_RESOLVED: Future[None] = Future()
_RESOLVED.set_result(None)


class Work(dist.Work):
    """One call. `tensors` are what its future resolves to."""

    def __init__(self, tensors: list[Tensor], *, is_pending: bool = True) -> None:
        super().__init__()
        self._tensors = tensors
        self._error: BaseException | None = None
        # Making these takes longer than a small blocking call does.
        self._done = threading.Event() if is_pending else _DONE
        self._resolved: Future[None] = Future() if is_pending else _RESOLVED

    def finish(self, error: BaseException | None = None) -> None:
        self._error = error
        self._done.set()
        self._resolved.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._done.wait(timeout.total_seconds() if timeout else None):
            raise Timeout(f"the call has not finished after {timeout}")
        if self._error:
            raise self._error
        return True

    def get_future(self) -> Future[Any]:
        # Only an exception in a callback makes a future fail for C++ callers too.
        return self._resolved.then(lambda _: self.result())

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def is_completed(self) -> bool:
        return self._done.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error


class Worker:
    """Runs actions in order, on a thread that is started on demand."""

    def __init__(self) -> None:
        self._actions: queue.SimpleQueue[Action | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._latest: Work | None = None
        self._lock = threading.Lock()

    def run(self, action: Action, tensors: list[Tensor], *, is_async: bool) -> Work:
        """A blocking call with nothing ahead of it stays on this thread, where it is quickest."""
        if not is_async and (self._latest is None or self._latest.is_completed()):
            self._latest = None
            _without_autograd(action)
            return Work(tensors, is_pending=False)
        work = Work(tensors)

        def perform() -> None:
            try:
                _without_autograd(action)
            except Exception as error:
                work.finish(error)
            else:
                work.finish()

        self._latest = work
        self.post(perform)
        return work

    def post(self, action: Action) -> None:
        with self._lock:
            # A daemon, so that a call whose peers never come cannot keep a failed process alive.
            if self._thread is None:
                self._thread = threading.Thread(target=_serve, args=[self._actions], daemon=True)
                self._thread.start()
            self._actions.put(action)

    def __del__(self) -> None:
        self._actions.put(None)


def _serve(actions: "queue.SimpleQueue[Action | None]") -> None:
    while action := actions.get():
        action()
        del action


def _without_autograd(action: Action) -> None:
    # This mode, unlike no_grad, may also write to tensors that were made in it.
    with torch.inference_mode():
        action()
