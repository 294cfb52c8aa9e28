"""Trains many kinds of model, each in a `Job` of its own, and prints what came of each.

With a folder as its argument, every run stops half way, and new objects resume it.
"""

import hashlib
import json
import random
import sys
from pathlib import Path

import numpy as np
import popdist.shard
import popdist.torch
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim import lr_scheduler as schedules
from torch.utils.data import TensorDataset

STEPS = 6
torch.manual_seed(0)
# The third step of an epoch has 5 samples, so some replicas have none.
INPUTS, LABELS, TOKENS = torch.randn(37, 8), torch.randint(3, (37,)), torch.randint(20, (37, 5))


class Case:
    data = TensorDataset(INPUTS, LABELS)
    options = {}
    # Nothing is drawn and no layer depends on the batch, so one plain process is its reference.
    is_plain = True

    def __init__(self):
        self.model = self.build()
        self.optimizer = self.optimize()
        self.others = []

    def build(self):
        return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))

    def optimize(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)

    def loss(self, batch):
        return cross_entropy(self.model(batch[0]), batch[1])

    def count(self, batch):
        return None

    def update(self, number, loss):
        self.optimizer.step()


class Noisy(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + torch.randn(8) * np.random.rand() + random.random(), label


class DropoutAndBatchNorm(Case):
    data, is_plain = Noisy(INPUTS, LABELS), False
    options = {"accumulation": 2, "drop_remainder": True}

    def build(self):
        return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 3))

    def update(self, number, loss):
        self.model[0].weight.grad += torch.randn(16, 8) * random.random() * np.random.rand()
        self.optimizer.step()


class Workers(DropoutAndBatchNorm):
    options = DropoutAndBatchNorm.options | {"num_workers": 2}


class Accumulation(Case):
    options = {"accumulation": 2, "shuffle": False}


class TiedAndUnused(Case):
    data = TensorDataset(TOKENS)

    def build(self):
        layers = {"embed": nn.Embedding(20, 8), "head": nn.Linear(8, 20), "rare": nn.Linear(8, 8)}
        layers["head"].weight = layers["embed"].weight
        layers["head"].bias.requires_grad_(False)
        return nn.ModuleDict(layers | {"never": nn.Linear(2, 2)})

    def optimize(self):
        return torch.optim.AdamW(self.model.parameters(), weight_decay=0.5)

    def loss(self, batch):
        tokens = batch[0]
        hidden = self.model.embed(tokens[:, :-1]).mean(1)
        if (is_rare := tokens[:, :1] == 3).any():
            hidden = torch.where(is_rare, self.model.rare(hidden), hidden)
        return cross_entropy(self.model.head(hidden), tokens[:, -1])


class Sparse(Case):
    data = TensorDataset(TOKENS, LABELS)

    def build(self):
        return nn.EmbeddingBag(200, 3, sparse=True)

    def optimize(self):
        return torch.optim.SparseAdam(self.model.parameters(), lr=0.1)


class Doubles(Case):
    data = TensorDataset(INPUTS.double(), LABELS)

    def build(self):
        return super().build().double()


class Bf16Weights(Case):
    data, is_plain = TensorDataset(INPUTS.bfloat16(), LABELS), False

    def build(self):
        return super().build().bfloat16()

    def optimize(self):
        return torch.optim.NAdam(self.model.parameters(), lr=0.1)


class Autocast(Case):
    is_plain = False

    def loss(self, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return super().loss(batch)


class Compiled(Case):
    def build(self):
        return torch.compile(super().build(), backend="aot_eager")


class ChannelsLast(Case):
    data = TensorDataset(INPUTS.view(-1, 2, 2, 2), LABELS)

    def build(self):
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten())
        return model.to(memory_format=torch.channels_last)

    def optimize(self):
        return torch.optim.AdamW(self.model.parameters(), fused=True)


def pad(rows):
    labels = nn.utils.rnn.pad_sequence([it["tokens"] for it in rows], True, padding_value=-100)
    return {"tokens": labels.clamp(min=0), "labels": labels}


class CountedTokens(Case):
    data = [{"tokens": row[: 1 + at % 5]} for at, row in enumerate(TOKENS)]
    options = {"collate_fn": pad}

    def build(self):
        return nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))

    def loss(self, batch):
        return cross_entropy(self.model(batch["tokens"]).transpose(1, 2), batch["labels"])

    def count(self, batch):
        return (batch["labels"] >= 0).sum()


class UnfrozenAndAveraged(Case):
    def __init__(self):
        super().__init__()
        self.model[0].requires_grad_(False)
        self.others = [torch.optim.swa_utils.AveragedModel(self.model)]

    def update(self, number, loss):
        self.optimizer.step()
        self.others[0].update_parameters(self.model)
        if number == 2:
            self.model[0].requires_grad_(True)


def with_optimizer(kind):
    class Optimized(Case):
        def build(self):
            return nn.Linear(8, 8, bias=False)

        def optimize(self):
            return kind(self.model.parameters())

        def loss(self, batch):
            return mse_loss(self.model(batch[0]), batch[0].flip(1))

        # It orthogonalizes in bf16, which magnifies the order of summation.
        is_plain = kind.__name__ != "Muon"

    return Optimized


def with_schedule(make):
    class Scheduled(Case):
        def __init__(self):
            super().__init__()
            self.others = [make(self.optimizer)]

        def update(self, number, loss):
            self.optimizer.step()
            watches_loss = isinstance(self.others[0], schedules.ReduceLROnPlateau)
            self.others[0].step(*[loss] * watches_loss)

    return Scheduled


def two_schedules(optimizer):
    return [schedules.LinearLR(optimizer), schedules.ExponentialLR(optimizer, 0.5)]


SCHEDULES = {
    "lambda": lambda it: schedules.LambdaLR(it, lambda step: 1 / (1 + step)),
    "multiplicative": lambda it: schedules.MultiplicativeLR(it, lambda step: 0.5),
    "multi-step": lambda it: schedules.MultiStepLR(it, [2, 4]),
    "cosine": lambda it: schedules.CosineAnnealingWarmRestarts(it, 4),
    "cyclic": lambda it: schedules.CyclicLR(it, 0.01, 0.2, 2),
    "one cycle": lambda it: schedules.OneCycleLR(it, 0.3, total_steps=10),
    "plateau": lambda it: schedules.ReduceLROnPlateau(it, patience=0, factor=0.5),
    "sequential": lambda it: schedules.SequentialLR(it, two_schedules(it), [4]),
    "chained": lambda it: schedules.ChainedScheduler(two_schedules(it)),
    "averaging": lambda it: torch.optim.swa_utils.SWALR(it, 0.01, 5),
}
OPTIMIZERS = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
}
CASES = {it.__name__: it for it in [Case, *Case.__subclasses__(), Workers]}
CASES |= {name: with_optimizer(kind) for name, kind in OPTIMIZERS.items()}
CASES |= {name: with_schedule(make) for name, make in SCHEDULES.items()}


def fresh(kind, seed=0):
    torch.manual_seed(seed)
    return kind()


def train(case, steps, output=None):
    job = popdist.torch.Job(case.model, case.optimizer, *case.others, output=output, seed=5)
    for step in job.steps(case.data, 4, epochs=9, max_steps=steps, **case.options):
        for batch in step:
            loss = case.loss(batch)
            loss.backward()
            step.record(loss=loss)
            if (count := case.count(batch)) is not None:
                step.count(count)
        case.update(step.number, step.means["loss"])


def train_plainly(case, steps):
    """One backward pass for each step's samples, with nothing of the job but their order."""
    collate = case.options.get("collate_fn", torch.utils.data.default_collate)
    size = 4 * case.options.get("accumulation", 1)
    order = popdist.shard.TrainingOrder(len(case.data), size, seed=5)
    for step in range(steps):
        samples = [int(it) for batch in order.batches(step) for it in batch]
        if not case.options.get("shuffle", True):
            first = step % order.steps_per_epoch * size * 4
            samples = range(first, first + len(samples))
        case.optimizer.zero_grad()
        loss = case.loss(collate([case.data[it] for it in samples]))
        loss.backward()
        case.update(step + 1, loss.item())


def tensors(case):
    modules = [it for it in [case.model, *case.others] if isinstance(it, nn.Module)]
    return [it for module in modules for it in module.state_dict().values()]


def main():
    results = {}
    for name, kind in CASES.items():
        # Only the first weights of instance 0 count.
        case = fresh(kind, popdist.getInstanceIndex())
        if sys.argv[1:]:
            train(case, STEPS // 2, Path(sys.argv[1], name))
            train(case := fresh(kind, 99), STEPS, Path(sys.argv[1], name))
        else:
            train(case, STEPS)
        data = b"".join(it.reshape(-1).view(torch.uint8).numpy().tobytes() for it in tensors(case))
        results[name] = {"hash": hashlib.sha256(data).hexdigest()}
        if case.is_plain and popdist.getNumInstances() == 1:
            train_plainly(plain := fresh(kind), STEPS)
            for key, other in [("error", plain), ("movement", fresh(kind))]:
                pairs = zip(tensors(case), tensors(other), strict=True)
                results[name][key] = max(float((a - b).abs().max()) for a, b in pairs)
    if popdist.getInstanceIndex() == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
