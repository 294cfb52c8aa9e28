"""Collectives on numpy arrays. They release the GIL, and Ctrl-C ends a wait.

Elements are paired in C order, whatever an array's strides. Roots and peers are instance indices.
"""

import pickle
from typing import Literal, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from popdist._arrays import Array, buffer, readable, reducible, writable
from popdist._errors import UsageError
from popdist._job import current, position_of

Op: TypeAlias = Literal["sum", "mean", "product", "min", "max"]
A = TypeVar("A", bound=Array)
T = TypeVar("T")


def barrier() -> None:
    """Returns once every instance has called it."""
    current().barrier()


def all_reduce(array: A, op: Op = "sum") -> A:
    """Replaces `array` with the reduction over all instances, and returns it."""
    with writable(array) as dense:
        current().all_reduce(reducible(dense), op)
    return array


def all_reduce_replicas(rows: ArrayLike, op: Op = "sum") -> Array:
    """Takes one row per local replica, and returns the reduction over all replicas as one row.

    The result has the same bits on any layout. `rows` is not changed.
    """
    communicator = current()
    dense = _blocks(rows, communicator.topology.num_local_replicas, "local replica").copy()
    communicator.all_reduce_replicas(reducible(dense), op)
    return dense[0, ...] if len(dense) == 1 else dense[0, ...].copy()


def reduce_scatter(blocks: ArrayLike, op: Op = "sum") -> Array:
    """Takes one block per instance, and returns the reduction of this instance's block."""
    communicator = current()
    dense = _blocks(blocks, communicator.size, "instance").copy()
    communicator.reduce_scatter(reducible(dense), op)
    return dense[communicator.index, ...].copy()


def broadcast(array: A, root: int = 0) -> A:
    """Overwrites `array` with the root's, and returns it. The root's may be read-only."""
    communicator, root = current(), position_of(root)
    if communicator.index == root and isinstance(array, np.ndarray):
        dense = readable(array)
        communicator.broadcast(buffer(dense), root)
    else:
        with writable(array) as dense:
            communicator.broadcast(buffer(dense), root)
    return array


def all_gather(array: ArrayLike) -> Array:
    """Returns all instances' arrays, stacked along a new first axis."""
    communicator, dense = current(), readable(array)
    stacked = np.empty((communicator.size, *dense.shape), dense.dtype)
    communicator.all_gather(buffer(dense), buffer(stacked))
    return stacked


def gather(array: ArrayLike, root: int = 0) -> Array | None:
    """Like `all_gather` on the root. The others get None."""
    communicator, dense, root = current(), readable(array), position_of(root)
    is_root = communicator.index == root
    stacked = np.empty((communicator.size * is_root, *dense.shape), dense.dtype)
    communicator.gather(buffer(dense), buffer(stacked), root)
    return stacked if is_root else None


def scatter(array: A, blocks: ArrayLike | None = None, root: int = 0) -> A:
    """Overwrites `array` with this instance's one of the root's `blocks`, and returns it."""
    communicator, root = current(), position_of(root)
    with writable(array) as dense:
        source = np.empty(0, dense.dtype)
        if communicator.index == root:
            source = _blocks([] if blocks is None else blocks, communicator.size, "instance")
        if source.dtype != dense.dtype:
            raise TypeError(f"cannot scatter blocks of {source.dtype} into {dense.dtype}")
        communicator.scatter(buffer(source), buffer(dense), root)
    return array


def all_to_all(blocks: ArrayLike) -> Array:
    """Sends block i to instance i, and returns the blocks received, by sender."""
    communicator = current()
    dense = _blocks(blocks, communicator.size, "instance")
    received = np.empty_like(dense)
    communicator.all_to_all(buffer(dense), buffer(received))
    return received


def send(array: ArrayLike, to: int) -> None:
    """Sends `array` to one instance. A large one waits for the receiver."""
    dense = readable(array)
    current().send(buffer(dense), position_of(to))


def receive(array: A, source: int) -> A:
    """Overwrites `array` with the next one that `source` sends, and returns it."""
    with writable(array) as dense:
        current().receive(buffer(dense), position_of(source))
    return array


def all_gather_object(value: T) -> list[T]:
    """Returns every instance's `value`, pickled on the way. Arrays may differ in shape here."""
    pickled = np.frombuffer(pickle.dumps(value), np.uint8)
    return [pickle.loads(each) for each in current().all_gather_uneven(buffer(pickled))]


def broadcast_object(value: T | None, root: int = 0) -> T:
    """Returns the root's `value`, pickled on the way."""
    is_root = current().index == position_of(root)
    return cast(T, all_gather_object(value if is_root else None)[position_of(root)])


def _blocks(values: ArrayLike, count: int, owner: str) -> Array:
    dense = readable(values)
    if dense.shape[:1] != (count,):
        raise UsageError(
            f"the first axis must be {count} long, one per {owner}, but the shape is {dense.shape}"
        )
    return dense
