"""`Job`, a training loop that heals in place, and the `torch.distributed` backend "popdist".

Importing this registers the backend, which is for CPU tensors.
"""

import torch.distributed as dist

from popdist.torch._group import create_group
from popdist.torch._loop.job import Job
from popdist.torch._loop.step import Step
from popdist.torch._samplers import EvaluationSampler, TrainingSampler

__all__ = ["EvaluationSampler", "Job", "Step", "TrainingSampler"]

dist.Backend.register_backend("popdist", create_group, extended_api=True, devices=["cpu"])
