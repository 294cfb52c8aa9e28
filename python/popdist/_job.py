"""This process's membership of its job."""

import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from popdist import _core
from popdist._errors import UsageError

P = ParamSpec("P")
R = TypeVar("R")

_joining = threading.Lock()
_world: _core.Communicator | None = None
_told_replica_count: int | None = None
# Inside execute_on_instances: the chosen instances, and their communicator.
_confinement: ContextVar[tuple[list[int], _core.Communicator] | None] = ContextVar(
    "confinement", default=None
)


def world(connect: Callable[[], _core.Communicator] = _core.Communicator) -> _core.Communicator:
    """All instances. The first use joins the job."""
    global _world
    if _world is None:
        with _joining:
            _world = _world or connect()
    return _world


def move_to(generation: _core.Communicator) -> None:
    """Makes the script's own calls follow a job whose instances have changed."""
    global _world
    _world = generation


def current() -> _core.Communicator:
    """The instances that a collective involves here."""
    confinement = _confinement.get()
    return confinement[1] if confinement else world()


def position_of(instance: int) -> int:
    """Where `instance` stands in `current()`."""
    confinement = _confinement.get()
    members = confinement[0] if confinement else range(world().size)
    if instance not in members:
        raise UsageError(f"instance {instance} is not among the instances {members}")
    return members.index(instance)


def topology() -> _core.Topology:
    return _world.topology if _world else _core.Topology()


def replica_layout() -> _core.Topology:
    """The topology, for a script that asks about replicas. A later `Job` may change their count."""
    global _told_replica_count
    layout = topology()
    _told_replica_count = layout.num_total_replicas
    return layout


def take_told_replica_count() -> int | None:
    global _told_replica_count
    told, _told_replica_count = _told_replica_count, None
    return told


def init() -> None:
    """Joins the job, and returns once all instances have. A second call does nothing."""
    world()


def isBackendInitialized() -> bool:
    """Whether this instance has joined the job."""
    return _world is not None


def finalizeBackend() -> None:
    """Leaves the job, which otherwise happens at exit."""
    global _world
    _world = None


def execute_on_instances(
    instances: Iterable[int], function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
) -> R | None:
    """Calls `function` only on `instances`, and confines the collectives inside it to them.

    The other instances get None at once.
    """
    chosen, layout = sorted(set(instances)), topology()
    if not all(0 <= instance < layout.num_instances for instance in chosen):
        raise UsageError(f"{chosen} are not all instances of a job of {layout.num_instances}")
    # Joining needs every instance, so it cannot be left to a collective inside `function`.
    everyone = world()
    if layout.instance_index not in chosen:
        return None
    token = _confinement.set((chosen, everyone.subgroup(chosen)))
    try:
        return function(*args, **kwargs)
    finally:
        _confinement.reset(token)
