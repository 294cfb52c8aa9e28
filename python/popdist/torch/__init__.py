"""Importing this registers the `torch.distributed` backend "popdist", for CPU tensors."""

import torch.distributed as dist

from popdist.torch._group import create_group
from popdist.torch._samplers import EvaluationSampler, TrainingSampler

__all__ = ["EvaluationSampler", "TrainingSampler"]

dist.Backend.register_backend("popdist", create_group, extended_api=True, devices=["cpu"])
