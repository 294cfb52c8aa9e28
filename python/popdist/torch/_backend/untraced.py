"""Keeps `torch.compile` out of the backend."""

from typing import Any, TypeVar

import torch

T = TypeVar("T", bound=type)


def untraced(kind: T) -> T:
    """For a class whose methods may be called within a compiled function, by C++ too.

    `torch.compiler.disable` would do, but it takes seconds to import and slows each call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    for name, method in [*vars(kind).items()]:
        if not hasattr(method, "__code__"):
            continue
        if hasattr(frames, "_FrameExecStrategy"):
            skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
            frames.set_code_exec_strategy(method.__code__, skip)
            method._torchdynamo_disable = True
        else:
            setattr(kind, name, torch.compiler.disable(method))  # type: ignore[no-untyped-call]
    return kind
