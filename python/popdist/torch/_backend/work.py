"""What a call returns: something to wait for, with a future."""

import threading
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from popdist._errors import Timeout
from popdist.torch._backend.untraced import untraced

_RESOLVED: Future[None] = Future()
_RESOLVED.set_result(None)
# Guards the making of a future against the end of its call.
_making_future = threading.Lock()


@untraced
class Work(dist.Work):
    """A call that is over. `tensors` are what its future resolves to."""

    error: BaseException | None = None

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def get_future(self) -> Future[Any]:
        return _RESOLVED.then(self._outcome)

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.error is None

    def exception(self) -> BaseException | None:
        return self.error

    def _outcome(self, _resolved: Future[None]) -> list[Tensor]:
        # Only an exception in a callback makes a future fail for C++ callers too.
        if self.error:
            raise self.error
        return self._tensors


@untraced
class Pending(Work):
    """A call that another thread may finish. Its future is done by the time that `wait` returns."""

    def __init__(self, tensors: list[Tensor], seconds: float) -> None:
        super().__init__(tensors)
        self._seconds = seconds
        # Held until the call is over. A lock is several times cheaper than an event.
        self._running = threading.Lock()
        self._running.acquire()
        self._finisher: int | None = None
        self._is_completed = False
        self._resolved: Future[None] = _RESOLVED
        self._future: Future[Any] | None = None

    def finish(self, error: BaseException | None = None) -> None:
        """Runs the future's callbacks, on this thread."""
        with _making_future:
            self.error, self._finisher = error, threading.get_ident()
        if self._resolved is not _RESOLVED:
            self._resolved.set_result(None)
        self._is_completed = True
        self._running.release()

    def wait(self, timeout: timedelta | None = None) -> bool:
        # One of the call's own callbacks may wait for it.
        if not self._is_completed and self._finisher != threading.get_ident():
            self._await(timeout.total_seconds() if timeout else None)
        if self.error:
            raise self.error
        return True

    def get_future(self) -> Future[Any]:
        with _making_future:
            if self._future is None:
                if self._finisher is None:
                    self._resolved = Future()
                self._future = self._resolved.then(self._outcome)
            return self._future

    def is_completed(self) -> bool:
        return self._is_completed

    def _await(self, seconds: float | None) -> None:
        seconds = self._seconds if seconds is None else seconds
        # Counting naps, and not the clock, keeps a job that was suspended from timing out.
        for _ in range(max(1, round(seconds))):
            if self._running.acquire(timeout=seconds / max(1, round(seconds))):
                self._running.release()
                return
        raise Timeout(f"the call has not finished, and its timeout of {seconds} s has passed")
