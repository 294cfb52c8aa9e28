"""Blocking collectives on tensors. Each works in place where the tensor's memory allows."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from popdist._arrays import REDUCIBLE
from popdist._core import Communicator
from popdist._errors import UsageError
from popdist.torch._tensors import buffer, dense, write_back

OPS = {"SUM": "sum", "AVG": "mean", "PRODUCT": "product", "MIN": "min", "MAX": "max"}
BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
WIDENED = (torch.bool, torch.int8, torch.int16)
# From this size on, a block is worth a call of its own, which saves copying it.
LARGE_BYTES = 32 << 10
# What must not be reduced in place is copied in pieces of this size, which stay in the cache.
PIECE_BYTES = 512 << 10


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
        values = dense(tensor)
        communicator.all_reduce(*_reduction(values, op))
        write_back(tensor, values)


def reduce(communicator: Communicator, tensor: Tensor, op: str, root: int) -> None:
    if tensor.is_sparse or tensor.nbytes <= PIECE_BYTES:
        all_reduce(communicator, tensor if communicator.index == root else tensor.clone(), op)
        return
    values = dense(tensor)
    pieces = torch.split(values.view(-1), PIECE_BYTES // values.element_size())
    spare = torch.empty_like(pieces[0])
    for piece in pieces:
        own = piece if communicator.index == root else spare[: len(piece)].copy_(piece)
        all_reduce(communicator, own, op)
    if communicator.index == root:
        write_back(tensor, values)


def reduce_scatter(
    communicator: Communicator, output: Tensor, blocks: Sequence[Tensor], op: str
) -> None:
    _expect_one_each(communicator, blocks)
    _expect_alike(output, blocks[communicator.index])
    rows = [dense(block).view(-1) for block in blocks]
    lengths = [len(row) for row in rows]
    if len(set(lengths)) > 1 or op not in OPS or output.dtype in WIDENED:
        joined = torch.cat(rows)
        all_reduce(communicator, joined, op)
        _fill(output, joined.split_with_sizes(lengths)[communicator.index])
        return
    values = dense(output)
    step = max(1, PIECE_BYTES // values.element_size() // len(rows))
    for start in range(0, max(1, lengths[0]), step):
        joined = torch.stack(rows if lengths[0] <= step else [it[start:][:step] for it in rows])
        communicator.reduce_scatter(*_reduction(joined, op))
        values.view(-1)[start : start + step] = joined[communicator.index]
    write_back(output, values)


def reduce_scatter_single(
    communicator: Communicator, output: Tensor, tensor: Tensor, op: str
) -> None:
    if tensor.numel() != communicator.size * output.numel():
        raise UsageError(
            f"the input has {tensor.numel()} elements, and not the output's {output.numel()} for "
            f"each of {communicator.size} ranks"
        )
    blocks = dense(tensor).view(communicator.size, output.numel())
    reduce_scatter(communicator, output, blocks.unbind(), op)


def broadcast(communicator: Communicator, tensor: Tensor, root: int) -> None:
    values = dense(tensor)
    communicator.broadcast(buffer(values), root)
    if communicator.index != root:
        write_back(tensor, values)


def all_gather_single(communicator: Communicator, output: Tensor, tensor: Tensor) -> None:
    _expect_type(output, tensor)
    source, values = dense(tensor), dense(output)
    communicator.all_gather(buffer(source), buffer(values))
    write_back(output, values)


def all_gather(communicator: Communicator, outputs: Sequence[Tensor], tensor: Tensor) -> None:
    _expect_one_each(communicator, outputs)
    _expect_alike(outputs[communicator.index], tensor)
    if tensor.nbytes >= LARGE_BYTES or any(it.numel() != tensor.numel() for it in outputs):
        _fill(outputs[communicator.index], tensor)
        for root, output in enumerate(outputs):
            broadcast(communicator, output, root)
        return
    everyone = tensor.new_empty((communicator.size, tensor.numel()))
    all_gather_single(communicator, everyone, tensor)
    for output, part in zip(outputs, everyone.unbind(), strict=True):
        _fill(output, part)


def gather(
    communicator: Communicator, outputs: Sequence[Tensor], tensor: Tensor, root: int
) -> None:
    if communicator.index != root:
        _send(communicator, tensor, root)
        return
    _expect_one_each(communicator, outputs)
    _fill(outputs[root], tensor)
    for peer, output in enumerate(outputs):
        if peer != root:
            _receive(communicator, output, peer)


def scatter(
    communicator: Communicator, output: Tensor, blocks: Sequence[Tensor], root: int
) -> None:
    if communicator.index != root:
        _receive(communicator, output, root)
        return
    _expect_one_each(communicator, blocks)
    for peer, block in enumerate(blocks):
        if peer != root:
            _send(communicator, block, peer)
    _fill(output, blocks[root])


def all_to_all_single(
    communicator: Communicator,
    output: Tensor,
    tensor: Tensor,
    output_rows: list[int] | None,
    input_rows: list[int] | None,
) -> None:
    """A rank with equal blocks may have peers whose blocks differ, so all go pair by pair."""
    _expect_type(output, tensor)

    def split(whole: Tensor, rows: list[int] | None) -> Sequence[Tensor]:
        if not rows and len(whole) % communicator.size:
            raise UsageError(f"{len(whole)} rows do not divide among {communicator.size} ranks")
        return whole.split_with_sizes(rows or [len(whole) // communicator.size] * communicator.size)

    values = dense(output)
    all_to_all(communicator, split(values, output_rows), split(dense(tensor), input_rows))
    write_back(output, values)


def all_to_all(
    communicator: Communicator, outputs: Sequence[Tensor], blocks: Sequence[Tensor]
) -> None:
    """Blocks may differ in length. All ranks take the pairs in one order, so none can jam."""
    _expect_one_each(communicator, outputs)
    _expect_one_each(communicator, blocks)
    written = {it.untyped_storage().data_ptr() for it in outputs}
    blocks = [it.clone() if it.untyped_storage().data_ptr() in written else it for it in blocks]
    for peer, (output, block) in enumerate(zip(outputs, blocks, strict=True)):
        if peer == communicator.index:
            _fill(output, block)
        elif peer < communicator.index:
            _receive(communicator, output, peer)
            _send(communicator, block, peer)
        else:
            _send(communicator, block, peer)
            _receive(communicator, output, peer)


def _send(communicator: Communicator, tensor: Tensor, peer: int) -> None:
    values = dense(tensor)
    communicator.send(buffer(values), peer)


def _receive(communicator: Communicator, tensor: Tensor, peer: int) -> None:
    values = dense(tensor)
    communicator.receive(buffer(values), peer)
    write_back(tensor, values)


def _all_gather_uneven(communicator: Communicator, tensor: Tensor) -> Tensor:
    """The elements of all ranks, one after another."""
    source = dense(tensor)
    joined = bytearray().join(communicator.all_gather_uneven(buffer(source)))
    return torch.frombuffer(joined, dtype=tensor.dtype) if joined else tensor.new_empty(0)


def _sum_sparse(communicator: Communicator, tensor: Tensor) -> None:
    own = tensor.coalesce()
    indices = _all_gather_uneven(communicator, own.indices().T).view(-1, own.sparse_dim())
    values = _all_gather_uneven(communicator, own.values())
    rows = values.view(len(indices), *own.values().shape[1:])
    total = torch.sparse_coo_tensor(indices.T, rows, own.shape, check_invariants=True)
    tensor.copy_(total.coalesce())


def _reduction(values: Tensor, op: str) -> tuple[tuple[int, int, str], str]:
    is_by_parts = values.is_complex() and op in ("SUM", "AVG")
    memory = buffer(torch.view_as_real(values) if is_by_parts else values)
    if memory[2] not in REDUCIBLE or op not in OPS:
        raise TypeError(f"the popdist backend cannot reduce {values.dtype} with {op}")
    return memory, OPS[op]


def _fill(output: Tensor, values: Tensor) -> None:
    _expect_alike(output, values)
    output.copy_(values if values.shape == output.shape else values.reshape(output.shape))


def _expect_alike(output: Tensor, source: Tensor) -> None:
    _expect_type(output, source)
    if output.numel() != source.numel():
        raise UsageError(f"{source.numel()} elements do not fit a tensor of {output.numel()}")


def _expect_type(output: Tensor, source: Tensor) -> None:
    if output.dtype != source.dtype:
        raise TypeError(f"the output is {output.dtype}, but the input is {source.dtype}")


def _expect_one_each(communicator: Communicator, tensors: Sequence[Tensor]) -> None:
    if len(tensors) != communicator.size:
        raise UsageError(f"expected {communicator.size} tensors, one per rank, not {len(tensors)}")
