"""`Job`, a training loop that heals in place, and the `torch.distributed` backend "popdist".

PyTorch finds the backend by itself. Importing this registers it too, where that is turned off.
"""

import _popdist_torch

from popdist.torch._loop.job import Job
from popdist.torch._loop.step import Step
from popdist.torch._samplers import EvaluationSampler, TrainingSampler

__all__ = ["EvaluationSampler", "Job", "Step", "TrainingSampler"]

_popdist_torch.register()
