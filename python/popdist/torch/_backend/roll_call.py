"""`monitored_barrier`: rank 0 hears from every rank within a time, or names those that are missing.

The errors begin as Gloo's do, since scripts and log filters look for those words.
"""

import time
from datetime import timedelta

import torch

from popdist._errors import Error, Timeout
from popdist.torch._backend.messages import Mailroom, Receive

# A zero would mean no limit.
SHORTEST_WAIT = timedelta(milliseconds=1)


def answer(mailroom: Mailroom, rank: int, tag: int) -> None:
    absent = torch.zeros(1, dtype=torch.int64, device="cpu")
    try:
        mailroom.send(absent[:0], 0, tag).wait()
        mailroom.receive(absent, 0, tag).wait()
        if absent:
            raise Timeout(f"rank {int(absent)} did not come in time")
    except Error as error:
        raise Error(
            f"Rank {rank} successfully reached monitoredBarrier, but received errors while waiting "
            f"for send/recv from rank 0: {error}"
        ) from error


def call(mailroom: Mailroom, size: int, tag: int, limit: timedelta, names_all: bool) -> None:
    milliseconds = limit // timedelta(milliseconds=1)
    if milliseconds <= 0 and size > 1:
        raise Timeout("Rank 0 timed out in monitoredBarrier at once: give it a timeout above 0")
    deadline = time.monotonic() + limit.total_seconds()

    def has_come(request: Receive) -> bool:
        try:
            return request.wait(max(timedelta(seconds=deadline - time.monotonic()), SHORTEST_WAIT))
        except Error:
            mailroom.cancel(request)
            return False

    nothing = torch.empty(0, device="cpu")
    requests = {rank: mailroom.receive(nothing, rank, tag) for rank in range(1, size)}
    absent = [rank for rank, request in requests.items() if not has_come(request)]
    verdict = torch.tensor(absent[:1] or [0], device="cpu")
    for work in [mailroom.send(verdict, rank, tag) for rank in requests if rank not in absent]:
        work.wait()
    if absent:
        named = ", ".join(map(str, absent if names_all else absent[:1]))
        raise Timeout(
            f"Rank{'s' * names_all} {named} failed to pass monitoredBarrier in {milliseconds} ms"
        )
