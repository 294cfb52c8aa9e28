"""Lends the memory of tensors to the native module."""

import functools

import torch
from torch import Tensor


def buffer(tensor: Tensor) -> tuple[int, int, str]:
    """Describes the memory of `tensor`, which must be `dense` and which the caller keeps alive."""
    return tensor.data_ptr(), tensor.nbytes, _name_of(tensor.dtype)


def dense(tensor: Tensor) -> Tensor:
    """`tensor` itself if its memory holds its values in order, and otherwise a copy."""
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        # The result of a functional collective has no memory of its own.
        tensor = tensor.trigger_wait()
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        raise TypeError(
            f"the popdist backend takes dense CPU tensors, not {tensor.layout} on {tensor.device}"
        )
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor.contiguous()


def write_back(tensor: Tensor, values: Tensor) -> None:
    """Call this after writing to `values = dense(tensor)`."""
    if values is not tensor:
        tensor.copy_(values)


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
