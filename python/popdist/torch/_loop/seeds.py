"""Seeds the global generators, so that no draw depends on which instance makes it."""

import hashlib
import random
import struct
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch


class Purpose(IntEnum):
    LOADING = 0
    FORWARD = 1
    BEFORE_STEP = 2
    AFTER_STEP = 3
    EVALUATION = 4
    AFTER_EVALUATION = 5


@dataclass(frozen=True)
class Seeds:
    seed: int
    has_devices: bool

    def apply(self, purpose: Purpose, step: int, replica: int = 0, part: int = 0) -> None:
        key = struct.pack("<5Q", self.seed, purpose, step, replica, part)
        digest = hashlib.blake2b(key, digest_size=16).digest()
        for_torch, for_numpy, for_python = struct.unpack("<QII", digest)
        if self.has_devices:
            torch.manual_seed(for_torch)
        else:
            # Visiting every kind of device would take longer than a small model's step.
            torch.default_generator.manual_seed(for_torch)
        np.random.seed(for_numpy)
        random.seed(for_python)
