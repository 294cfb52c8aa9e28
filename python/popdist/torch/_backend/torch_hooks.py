"""What the backend needs from the parts of PyTorch that expect a group written in C++."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from popdist.torch._backend.work import Work


def claim_the_cpu(group: dist.ProcessGroup) -> None:
    """PyTorch finds a group's devices by its C++ backends. This one refuses every call."""
    fake: Any = torch._C._distributed_c10d.FakeProcessGroup
    if hasattr(fake, "Options") and hasattr(options := fake.Options(), "error_on_collective"):
        options.error_on_collective = True
        stand_in = fake._create_internal(group.rank(), group.size(), options)
        group._register_backend(torch.device("cpu"), group.BackendType.CUSTOM, stand_in)
        group._set_default_backend(group.BackendType.CUSTOM)
        _serve_all_gather_into()


@functools.cache
def _serve_all_gather_into() -> torch.library.Library:
    """This is the one functional collective that goes past a Python group, to its backend."""
    ops = torch.ops._c10d_functional

    def gather_into(tensor: Tensor, size: int, group: Any, *, out: Tensor) -> Tensor:
        everyone = ops.wait_tensor(ops.all_gather_into_tensor(tensor, size, group))
        return out.copy_(everyone.view(out.shape))

    library = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
    library.impl("all_gather_into_tensor_out", gather_into, "CPU")  # type: ignore[no-untyped-call]
    return library


def profiled(name: str, inputs: list[Tensor], start: Callable[[], Work]) -> Work:
    """Has the profiler record a call, from now until it is over."""
    event = torch._C._autograd._record_function_with_args_enter(name, *inputs)
    is_over: Future[None] = Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut(event, is_over)

    def end(_: object = None) -> None:
        # An event that ends on another thread counts as asynchronous, and not as its caller's time.
        _closer(os.getpid()).submit(is_over.set_result, None).result()

    try:
        work = start()
    except BaseException:
        end()
        raise
    work.get_future().add_done_callback(end)
    return work


@functools.cache
def _closer(_process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1)
