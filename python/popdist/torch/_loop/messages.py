"""What instances tell each other beside tensors. Reading a message runs no code from it."""

import io
import pickle
from typing import Any, TypeVar

Record = TypeVar("Record", bound=type)
_RECORDS: dict[str, type] = {}


def record(kind: Record) -> Record:
    """Lets a class of plain values be part of a message."""
    _RECORDS[kind.__name__] = kind
    return kind


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if name not in _RECORDS:
            raise pickle.UnpicklingError(f"a peer sent a {module}.{name}, which no message holds")
        return _RECORDS[name]


def encode(message: object) -> bytes:
    return pickle.dumps(message)


def decode(data: bytes) -> Any:
    return _Reader(io.BytesIO(data)).load()
