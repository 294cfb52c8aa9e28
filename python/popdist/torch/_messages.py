"""Tagged messages between two ranks, over popdist's one ordered stream each way.

Each message follows an envelope with its tag and length. One that nobody has asked for yet is
kept, so that receives can come in any order of tags.
"""

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from popdist._core import Communicator
from popdist._errors import UsageError
from popdist.torch._tensors import buffer, readable, writable
from popdist.torch._work import Work, Worker


class _Request(NamedTuple):
    tag: int
    tensor: Tensor
    work: Work


class Mailbox:
    """The traffic with one peer."""

    def __init__(self, communicator: Communicator, peer: int) -> None:
        self._communicator = communicator
        self._peer = peer
        self._sender = Worker()
        self._receiver = Worker()
        self._lock = threading.Lock()
        self._requests: list[_Request] = []
        self._early: list[tuple[int, Tensor]] = []

    def send(self, tensor: Tensor, tag: int) -> Work:
        def transmit() -> None:
            payload = _as_bytes(readable(tensor))
            for part in torch.tensor([tag, payload.numel()]), payload:
                self._communicator.send(buffer(part), self._peer)

        return self._sender.run(transmit, [tensor], is_async=True)

    def receive(self, tensor: Tensor, tag: int) -> Work:
        work = Work([tensor])
        with self._lock:
            self._requests.append(_Request(tag, tensor, work))
        self._receiver.post(self._serve)
        return work

    def _serve(self) -> None:
        try:
            with torch.inference_mode():
                while self._requests:
                    if not self._deliver_one():
                        self._early.append(self._read())
        except Exception as error:
            with self._lock:
                failed, self._requests = self._requests, []
            for request in failed:
                request.work.finish(error)

    def _read(self) -> tuple[int, Tensor]:
        envelope = torch.empty(2, dtype=torch.int64)
        self._communicator.receive(buffer(envelope), self._peer)
        tag, length = envelope.tolist()
        payload = torch.empty(length, dtype=torch.uint8)
        self._communicator.receive(buffer(payload), self._peer)
        return tag, payload

    def _deliver_one(self) -> bool:
        # Other threads only append requests, so the places found here stay right.
        for place, request in enumerate(self._requests):
            for index, (tag, payload) in enumerate(self._early):
                if tag == request.tag:
                    del self._early[index]
                    self._unpack(payload, request.tensor)
                    self._requests.pop(place).work.finish()
                    return True
        return False

    def _unpack(self, payload: Tensor, tensor: Tensor) -> None:
        if payload.nbytes != tensor.nbytes:
            raise UsageError(
                f"rank {self._peer} sent {payload.nbytes} bytes for a tensor of {tensor.nbytes}"
            )
        with writable(tensor) as dense:
            _as_bytes(dense).copy_(payload)


def _as_bytes(dense: Tensor) -> Tensor:
    # A contiguous tensor of one element or none may have any stride, which `view` refuses.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
