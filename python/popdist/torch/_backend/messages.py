"""Tagged messages between ranks, over popdist's one ordered stream from each rank to each other.

Each message follows an envelope with its tag and length. One that nobody has asked for yet is
kept, so that receives can come in any order of tags.
"""

import os
import threading
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from popdist._core import Communicator
from popdist._errors import JobFailed, UsageError
from popdist.torch._backend.work import Pending, Work
from popdist.torch._backend.worker import Worker
from popdist.torch._tensors import buffer, dense, write_back


class Receive(Pending):
    """`source` is None while any rank may be it."""

    def __init__(self, tensor: Tensor, source: int | None, tag: int, seconds: float) -> None:
        super().__init__([tensor], seconds)
        self.tensor, self.source, self.tag = tensor, source, tag
        self.is_awaited = False

    def takes(self, peer: int, tag: int) -> bool:
        return self.source in (peer, None) and self.tag == tag

    def _source_rank(self) -> int:
        return -1 if self.source is None else self.source

    source_rank = _source_rank

    def _await(self, seconds: float | None) -> None:
        self.is_awaited = seconds is None
        if seconds is None and self.source is None:
            # The coordinator times only a wait for one rank.
            seconds = min(self._seconds, float(os.environ.get("POPDIST_COLLECTIVE_TIMEOUT") or 600))
        super()._await(seconds)


class _Letter(NamedTuple):
    peer: int
    tag: int
    payload: Tensor


class Mailroom:
    """The messages of one group. Each peer has a thread for each direction, once that is used."""

    def __init__(self, communicator: Communicator, seconds: float) -> None:
        self._communicator, self.seconds = communicator, seconds
        self._senders: dict[int, Worker] = defaultdict(partial(Worker, seconds))
        self._readers: dict[int, Worker] = defaultdict(partial(Worker, seconds))
        self._lock = threading.Lock()
        self._requests: list[Receive] = []
        self._early: list[_Letter] = []
        self._listening: set[int] = set()
        self._gone: set[int] = set()

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        self._check(peer)
        values = dense(tensor)

        def transmit() -> None:
            envelope = torch.tensor([tag, values.nbytes], device="cpu")
            self._communicator.send(buffer(envelope), peer)
            self._communicator.send(_as_bytes(values, values.nbytes), peer)

        with self._lock:
            return self._senders[peer].run(transmit, [tensor], is_async=True)

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Receive:
        me, size = self._communicator.index, self._communicator.size
        peers = {*range(size)} - {me} if source is None else {self._check(source)}
        request = Receive(tensor, source, tag, self.seconds)
        with self._lock:
            matches = (at for at, it in enumerate(self._early) if request.takes(it.peer, it.tag))
            if (place := next(matches, None)) is None:
                self._requests.append(request)
                for peer in peers - self._listening:
                    self._listening.add(peer)
                    self._readers[peer].run(partial(self._listen, peer), [], is_async=True)
                return request
            letter = self._early.pop(place)
        _deliver(letter, request)
        return request

    def cancel(self, request: Receive) -> None:
        with self._lock:
            self._requests = [it for it in self._requests if it is not request]

    def close(self) -> None:
        """Finishes the sends, and gives up the receives that no message has come for."""
        for sender in [*self._senders.values()]:
            sender.drain()
        with self._lock:
            requests, self._requests = self._requests, []
        for request in requests:
            request.finish(UsageError("the group was destroyed before this message came"))

    def _check(self, peer: int) -> int:
        me, size = self._communicator.index, self._communicator.size
        if peer == me or not 0 <= peer < size:
            raise UsageError(f"rank {me} of {size} cannot exchange messages with rank {peer}")
        return peer

    def _listen(self, peer: int) -> None:
        try:
            while requests := self._requests_for(peer):
                named = [it for it in requests if it.source == peer]
                # A receive that only stands posted has no timeout, and its peer may even leave.
                has_come = any(it.is_awaited for it in named) or self._communicator.probe(peer)
                if has_come or (has_come is False and named):
                    self._read(peer)
                elif has_come is False:
                    self._note_departure(peer)
                    return
        except Exception as error:
            self._fail(peer, error)

    def _requests_for(self, peer: int) -> list[Receive]:
        with self._lock:
            requests = [it for it in self._requests if it.source in (peer, None)]
            if not requests:
                self._listening.discard(peer)
            return requests

    def _note_departure(self, peer: int) -> None:
        with self._lock:
            self._gone.add(peer)
            is_needed = any(it.source == peer for it in self._requests)
            if not is_needed and len(self._gone) < self._communicator.size - 1:
                self._listening.discard(peer)
                return
        raise JobFailed(f"rank {peer} has gone, and no message can come any more", peer)

    def _fail(self, peer: int, error: Exception) -> None:
        with self._lock:
            self._listening.discard(peer)
            failed = [it for it in self._requests if it.source in (peer, None)]
            self._requests = [it for it in self._requests if it.source not in (peer, None)]
        for request in failed:
            request.finish(error)

    def _take_request(self, peer: int, tag: int) -> Receive | None:
        matches = (at for at, it in enumerate(self._requests) if it.takes(peer, tag))
        return None if (place := next(matches, None)) is None else self._requests.pop(place)

    def _read(self, peer: int) -> None:
        envelope = torch.empty(2, dtype=torch.int64, device="cpu")
        self._communicator.receive(buffer(envelope), peer)
        tag, length = envelope.tolist()
        with self._lock:
            request = self._take_request(peer, tag)
        try:
            if request and length <= request.tensor.nbytes:
                values = dense(request.tensor)
                self._communicator.receive(_as_bytes(values, length), peer)
                write_back(request.tensor, values)
                request.source = peer
                return request.finish()
            payload = torch.empty(length, dtype=torch.uint8, device="cpu")
            self._communicator.receive(buffer(payload), peer)
        except Exception as error:
            if request:
                request.finish(error)
            raise
        with self._lock:
            if not (request := request or self._take_request(peer, tag)):
                return self._early.append(_Letter(peer, tag, payload))
        _deliver(_Letter(peer, tag, payload), request)


def _deliver(letter: _Letter, request: Receive) -> None:
    """As on Gloo, a message may be shorter than the tensor that takes it."""
    request.source, length, room = letter.peer, letter.payload.nbytes, request.tensor.nbytes
    try:
        if length > room:
            raise UsageError(f"rank {letter.peer} sent {length} bytes for a tensor of {room}")
        with torch.inference_mode():
            values = dense(request.tensor)
            # A contiguous tensor of one element or none may have any stride, which `view` refuses.
            values.as_strided((values.numel(),), (1,)).view(torch.uint8)[:length] = letter.payload
            write_back(request.tensor, values)
    except Exception as error:
        request.finish(error)
    else:
        request.finish()


def _as_bytes(values: Tensor, length: int) -> tuple[int, int, str]:
    return values.data_ptr(), length, "uint8"
