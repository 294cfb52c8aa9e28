"""Makes the backend "popdist" known to PyTorch, which calls `register` as it is imported.

Every `import torch` pays for this, so `popdist` itself is imported only when a group is made.
"""

import functools
import os
import sys
from datetime import timedelta
from typing import Any

NAME = "popdist"


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=["cpu"])
    _extend_monitored_barrier(dist)
    _extend_group_maker(dist.distributed_c10d)


def _create_group(options: Any, _backend_options: object) -> Any:
    from popdist.torch._backend.joining import create_group

    return create_group(options)


def _extend_monitored_barrier(dist: Any) -> None:
    """PyTorch refuses the call unless the backend's name is Gloo's."""
    for_gloo = dist.monitored_barrier

    @functools.wraps(for_gloo)
    def monitored_barrier(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> Any:
        if dist.get_rank(group) < 0 or dist.get_backend(group) not in (NAME, f"cpu:{NAME}"):
            return for_gloo(group, timeout, wait_all_ranks)
        limit = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        return (group or dist.group.WORLD).monitored_barrier(limit, wait_all_ranks)

    dist.monitored_barrier = dist.distributed_c10d.monitored_barrier = monitored_barrier


def _extend_group_maker(c10d: Any) -> None:
    """Every group is made by this one function, which a later PyTorch may not have."""
    make = getattr(c10d, "_new_process_group_helper", None)
    if make is None:
        return

    @functools.wraps(make)
    def make_group(
        size: int, rank: int, ranks: list[int], backend: str, *more: Any, **named: Any
    ) -> Any:
        by_device = c10d.BackendConfig(backend).get_device_backend_map()
        names = {*by_device.values()}
        if NAME in names and len(names) > 1:
            # PyTorch would drop the other backends without a word.
            raise ValueError(
                f"the backend {NAME} cannot share a group with another, as in {backend!r}: make a "
                f"group of its own with new_group(backend={NAME!r})"
            )
        if "gloo" not in names or os.environ.get("POPDIST_REPLACE_GLOO", "0") in ("", "0"):
            return make(size, rank, ranks, backend, *more, **named)
        say = _say_once if (c10d.get_rank() if ranks else rank) == 0 else str
        if len(names) > 1:
            say(f"the group {str(backend)!r} keeps Gloo, since it has another backend too")
            return make(size, rank, ranks, backend, *more, **named)
        group, store = make(size, rank, ranks, NAME, *more, **named)
        if store is not None:
            say(f'the backend "{NAME}" stands in for "gloo" (--replace-gloo)')
            # The script may go on to ask which backend it has.
            c10d._world.pg_map[group] = (backend, store)
            group.asked_as("gloo")
        return group, store

    c10d._new_process_group_helper = make_group


@functools.cache
def _say_once(text: str) -> None:
    print(f"popdist: {text}", file=sys.stderr)
