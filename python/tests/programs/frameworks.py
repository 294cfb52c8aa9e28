"""Trains one model with Trainer, Accelerate and Lightning, by the lines of docs/pytorch.md.

Its arguments are the backend and a folder. Rank 0 prints the weights that each gives, as JSON.
"""

import json
import sys

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

BACKEND, FOLDER = sys.argv[1:]
torch.manual_seed(0)
DATA = [{"x": row, "labels": row.sum(0, keepdim=True)} for row in torch.randn(32, 3)]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.line = nn.Linear(3, 1)

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.line(x), labels)}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def with_lightning(model):
    strategy = DDPStrategy(process_group_backend=BACKEND)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, **options
    )
    trainer.fit(model, DataLoader(DATA, 4))


def with_accelerate(model):
    accelerator = Accelerator(cpu=True)
    parts = model, model.configure_optimizers(), DataLoader(DATA, 4)
    wrapped, optimizer, batches = accelerator.prepare(*parts)
    for batch in batches:
        optimizer.zero_grad()
        accelerator.backward(wrapped(**batch)["loss"])
        optimizer.step()


def with_trainer(model):
    options = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "learning_rate": 0.05}
    Trainer(model, TrainingArguments(FOLDER, **options), train_dataset=DATA).train()


weights = {}
dist.init_process_group(BACKEND)
for train in with_lightning, with_accelerate, with_trainer:
    train(model := Model())
    assert dist.get_backend() == BACKEND
    everyone = [None, None]
    dist.all_gather_object(everyone, model.line.weight.tolist())
    assert everyone[0] == everyone[1] != Model().line.weight.tolist()
    weights[train.__name__] = everyone[0]
if dist.get_rank() == 0:
    print(json.dumps({"group": type(dist.group.WORLD).__module__, "weights": weights}))
