"""Turns a state dict into JSON and named tensors, and back. Reading it runs no code from it.

Numbers, text, lists and None stand for themselves. Anything else is an object with one key, which
names its kind.
"""

import inspect
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from popdist._errors import UsageError

# What safetensors calls each type.
TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


def on_host(tensor: Tensor, path: str) -> Tensor:
    """`tensor` as plain memory of this process, which is copied only if it must be."""
    if tensor.dtype not in TYPE_NAMES or tensor.layout != torch.strided or tensor.is_meta:
        raise cannot_save(path, f"a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}")
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def cannot_save(path: str, what: str) -> UsageError:
    return UsageError(
        f"{path} cannot be saved: it is {what}. A checkpoint holds tensors, arrays, numbers, text, "
        "bytes and None, in dicts, lists, tuples and sets"
    )


class Encoder:
    """Adds each tensor that it meets to `tensors`, under its path."""

    def __init__(self, tensors: dict[str, Tensor], *, has_ties: bool, has_code: bool) -> None:
        self._tensors = tensors
        self._has_ties = has_ties
        self._has_code = has_code
        self._seen: dict[object, Any] = {}

    def encode(self, value: object, path: str) -> Any:
        match value:
            case np.ndarray() | np.generic() if value.dtype.kind in "biufc":
                kind = "array" if isinstance(value, np.ndarray) else "scalar"
                return {kind: self._tensor(torch.from_numpy(np.array(value)), path)}
            case None | bool() | int() | float() | str():
                return value
            case Tensor():
                return self._tensor(value, path)
            case bytes():
                return {"bytes": value.hex()}
            case PurePath():
                return {"path": str(value)}
            case Mapping():
                pairs = [
                    [self.encode(key, f"{path}/key {at}"), self.encode(item, f"{path}/{key}")]
                    for at, (key, item) in enumerate(value.items())
                ]
                return {"counter" if isinstance(value, Counter) else "dict": pairs}
            case list() | tuple():
                items = [self.encode(item, f"{path}/{at}") for at, item in enumerate(value)]
                return items if isinstance(value, list) else {"tuple": items}
            case set() | frozenset():
                # Their order differs from one process to the next.
                return {"set": self.encode(sorted(value, key=repr), path)}
            case _ if self._has_code and inspect.isroutine(value):
                return {"function": None}
        raise cannot_save(path, f"a {type(value).__qualname__}")

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.is_sparse:
            parts = [tensor._indices(), tensor._values(), [*tensor.shape], tensor.is_coalesced()]
            return {"sparse": self.encode(parts, path)}
        if tensor.layout != torch.strided:
            raise cannot_save(path, f"a {tensor.layout} tensor")
        place = (tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride())
        if self._has_ties and place in self._seen:
            return self._seen[place]
        # Kernels round by the order in memory, so a channels-last tensor must come back as one.
        axes = [*range(tensor.dim())]
        axes.sort(key=lambda axis: -tensor.stride()[axis])
        while path in self._tensors:
            path += "'"
        self._tensors[path] = on_host(tensor.detach().permute(axes), path)
        self._seen[place] = {"tensor": [path, axes, tensor.device.type]}
        return self._seen[place]


def dumps(tree: object) -> str:
    return json.dumps(tree, separators=(",", ":"))


def decode(tree: Any, tensors: Mapping[str, Tensor], current: Any = None) -> Any:
    """`current` is the value that is being replaced, from which any function is kept."""

    def inner(child: Any, key: Any = None) -> Any:
        return decode(child, tensors, _child(current, key))

    if isinstance(tree, list):
        return [inner(item, at) for at, item in enumerate(tree)]
    if not isinstance(tree, dict):
        return tree
    match next(iter(tree.items())):
        case "tensor", [path, axes, device]:
            tensor = tensors[path].permute([axes.index(axis) for axis in range(len(axes))])
            return tensor.to(device)
        case "sparse", parts:
            indices, values, shape, is_coalesced = inner(parts)
            return torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=is_coalesced, check_invariants=True
            )
        case "array", tensor:
            return inner(tensor).numpy()
        case "scalar", tensor:
            return inner(tensor).numpy()[()]
        case "bytes", digits:
            return bytes.fromhex(digits)
        case "path", text:
            return Path(text)
        case (("dict" | "counter") as kind, pairs):
            items = {inner(key): inner(item, inner(key)) for key, item in pairs}
            return items if kind == "dict" else Counter(items)
        case "tuple", items:
            return tuple(decode(items, tensors, current))
        case "set", items:
            return set(inner(items))
        case "function", None:
            return current
        case kind, _:
            raise UsageError(
                f"the checkpoint holds a {kind!r}, which is unknown: upgrade poprun-rs"
            )


def _child(parent: Any, key: Any) -> Any:
    if isinstance(parent, Mapping):
        return parent.get(key)
    is_there = isinstance(parent, list | tuple) and isinstance(key, int) and key < len(parent)
    return parent[key] if is_there else None
