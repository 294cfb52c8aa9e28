"""An image classifier with augmentation, dropout and batch norm, in a loop that heals.

Every layout of the 4 replicas ends with the same weights, whichever instances you kill:

poprun-rs --num-instances 2 --num-replicas 4 --max-restarts 9 python job_images.py --output run

The data is Debian's dataset-fashion-mnist.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import popdist.torch
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.transforms import v2


class Pictures(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, folder: Path, split: str, *augmentations: nn.Module) -> None:
        self.images = read(folder / f"{split}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
        self.labels = read(folder / f"{split}-labels-idx1-ubyte.gz", 8).long()
        self.transform = v2.Compose([*augmentations, v2.ToDtype(torch.float32, scale=True)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.transform(self.images[index]), self.labels[index]


def read(path: Path, header: int) -> Tensor:
    return torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header))


def training_set(folder: Path) -> Pictures:
    return Pictures(folder, "train", v2.RandomCrop(28, padding=2), v2.RandomHorizontalFlip())


def classifier() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    head = nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * 7 * 7, 10)
    return nn.Sequential(block(1, 16), block(16, 32), *head)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--max-steps", type=int)
    parser.add_argument("--output")
    options = parser.parse_args()
    train, test = training_set(options.data), Pictures(options.data, "t10k")

    torch.manual_seed(0)
    model = classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.998)

    job = popdist.torch.Job(model, optimizer, scheduler, output=options.output)
    for step in job.steps(train, 32, options.epochs, options.max_steps, num_workers=1):
        for images, labels in step:
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            step.record(loss=loss)
        optimizer.step()
        scheduler.step()
        if step.ends_epoch:
            scores = job.evaluate(test, lambda it: {"accuracy": model(it[0]).argmax(1) == it[1]})
            if job.is_leader:
                print(f"epoch {step.epoch}: accuracy {scores['accuracy']:.4f}")


if __name__ == "__main__":
    main()
