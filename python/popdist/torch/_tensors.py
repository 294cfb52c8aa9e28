"""Blocking collectives on tensors. Each works in place where the tensor's memory allows."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from popdist._arrays import REDUCIBLE
from popdist._core import Communicator
from popdist._errors import UsageError

OPS = {"SUM": "sum", "AVG": "mean", "PRODUCT": "product", "MIN": "min", "MAX": "max"}
BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
WIDENED = (torch.bool, torch.int8, torch.int16)


def buffer(tensor: Tensor) -> tuple[int, int, str]:
    """Describes the memory of `tensor` to the native module.

    `tensor` must come from `readable` or `writable`, and the caller must keep it alive.
    """
    return tensor.data_ptr(), tensor.nbytes, str(tensor.dtype).removeprefix("torch.")


def readable(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu or tensor.layout != torch.strided:
        raise TypeError(f"expected a dense CPU tensor, not {tensor.layout} on {tensor.device}")
    return tensor.resolve_conj().resolve_neg().contiguous()


@contextmanager
def writable(tensor: Tensor) -> Iterator[Tensor]:
    dense = readable(tensor)
    yield dense
    if dense is not tensor:
        tensor.copy_(dense)


def all_reduce(communicator: Communicator, tensor: Tensor, op: str) -> None:
    if tensor.is_sparse and op == "SUM":
        _sum_sparse(communicator, tensor)
    elif op in BITWISE:
        everyone = tensor.new_empty((communicator.size, *tensor.shape))
        all_gather_single(communicator, everyone, tensor)
        tensor.copy_(functools.reduce(BITWISE[op], everyone))
    elif tensor.dtype in WIDENED:
        wide = tensor.int()
        all_reduce(communicator, wide, op)
        tensor.copy_(wide)
    else:
        with writable(tensor) as dense:
            communicator.all_reduce(*_reduction(dense, op))


def reduce(communicator: Communicator, tensor: Tensor, op: str, root: int) -> None:
    all_reduce(communicator, tensor if communicator.index == root else tensor.clone(), op)


def reduce_scatter(
    communicator: Communicator, output: Tensor, blocks: Sequence[Tensor], op: str
) -> None:
    lengths = [block.numel() for block in blocks]
    _expect_one_each(communicator, blocks)
    joined = _joined(blocks)
    if len(set(lengths)) == 1 and op in OPS and joined.dtype not in WIDENED:
        communicator.reduce_scatter(*_reduction(joined, op))
    else:
        all_reduce(communicator, joined, op)
    _fill(output, joined.split_with_sizes(lengths)[communicator.index])


def broadcast(communicator: Communicator, tensor: Tensor, root: int) -> None:
    with writable(tensor) as dense:
        communicator.broadcast(buffer(dense), root)


def all_gather_single(communicator: Communicator, output: Tensor, tensor: Tensor) -> None:
    _expect_type(output, tensor)
    source = readable(tensor)
    with writable(output) as dense:
        communicator.all_gather(buffer(source), buffer(dense))


def all_gather(communicator: Communicator, outputs: Sequence[Tensor], tensor: Tensor) -> None:
    _expect_one_each(communicator, outputs)
    if all(output.numel() == tensor.numel() for output in outputs):
        everyone = tensor.new_empty((communicator.size, tensor.numel()))
        all_gather_single(communicator, everyone, tensor)
        parts = list(everyone)
    else:
        parts = _all_gather_uneven(communicator, tensor)
    for output, part in zip(outputs, parts, strict=True):
        _fill(output, part)


def gather(
    communicator: Communicator, outputs: Sequence[Tensor], tensor: Tensor, root: int
) -> None:
    source = readable(tensor)
    everyone = source.new_empty((len(outputs), source.numel()))
    communicator.gather(buffer(source), buffer(everyone), root)
    for output, part in zip(outputs, everyone, strict=True):
        _fill(output, part)


def scatter(
    communicator: Communicator, output: Tensor, blocks: Sequence[Tensor], root: int
) -> None:
    source = _joined(blocks) if blocks else output.new_empty(0)
    _expect_type(output, source)
    with writable(output) as dense:
        communicator.scatter(buffer(source), buffer(dense), root)


def all_to_all_single(communicator: Communicator, output: Tensor, tensor: Tensor) -> None:
    _expect_type(output, tensor)
    source = readable(tensor)
    with writable(output) as dense:
        communicator.all_to_all(buffer(source), buffer(dense))


def all_to_all(
    communicator: Communicator, outputs: Sequence[Tensor], blocks: Sequence[Tensor]
) -> None:
    """Blocks may differ in length, and travel padded to the longest."""
    _expect_one_each(communicator, outputs)
    _expect_one_each(communicator, blocks)
    own = torch.tensor([block.numel() for block in blocks])
    lengths = own.new_empty((len(own), len(own)))
    all_gather_single(communicator, lengths, own)
    padded = blocks[0].new_zeros((len(blocks), int(lengths.max())))
    for row, block in zip(padded, blocks, strict=True):
        _fill(row[: block.numel()], block)
    received = torch.empty_like(padded)
    all_to_all_single(communicator, received, padded)
    for output, row, length in zip(outputs, received, lengths[:, communicator.index], strict=True):
        _fill(output, row[:length])


def from_bytes(data: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)


def _all_gather_uneven(communicator: Communicator, tensor: Tensor) -> list[Tensor]:
    source = readable(tensor)
    parts = communicator.all_gather_uneven(buffer(source))
    return [from_bytes(part, tensor.dtype) for part in parts]


def _sum_sparse(communicator: Communicator, tensor: Tensor) -> None:
    own = tensor.coalesce()
    indices = _all_gather_uneven(communicator, own.indices().T)
    values = _all_gather_uneven(communicator, own.values())
    total = torch.sparse_coo_tensor(
        torch.cat(indices).view(-1, own.sparse_dim()).T,
        torch.cat(values).view(-1, *own.values().shape[1:]),
        own.shape,
        check_invariants=True,
    )
    tensor.copy_(total.coalesce())


def _reduction(dense: Tensor, op: str) -> tuple[tuple[int, int, str], str]:
    memory = buffer(dense)
    if memory[2] not in REDUCIBLE or op not in OPS:
        raise TypeError(f"the popdist backend cannot reduce {dense.dtype} with {op}")
    return memory, OPS[op]


def _joined(blocks: Sequence[Tensor]) -> Tensor:
    return torch.cat([readable(block).view(-1) for block in blocks])


def _fill(output: Tensor, values: Tensor) -> None:
    _expect_type(output, values)
    if output.numel() != values.numel():
        raise UsageError(f"{values.numel()} elements arrived for a tensor of {output.numel()}")
    output.copy_(values.reshape(output.shape))


def _expect_type(output: Tensor, source: Tensor) -> None:
    if output.dtype != source.dtype:
        raise TypeError(f"the output is {output.dtype}, but the input is {source.dtype}")


def _expect_one_each(communicator: Communicator, tensors: Sequence[Tensor]) -> None:
    if len(tensors) != communicator.size:
        raise UsageError(f"expected {communicator.size} tensors, one per rank, not {len(tensors)}")
