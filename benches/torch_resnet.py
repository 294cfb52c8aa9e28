"""PyTorch baseline: ResNet-18 on random 64×64 images, global batch 64, on two cores.

Under torchrun it prints one JSON line. With --export it writes the model and the data instead.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torchvision.models import resnet18

GLOBAL_BATCH, CORES, CLASSES = 64, 2, 10


def export(
    model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor, folder: Path
) -> None:
    # Without folding, batch norm stays in the graph and is trained on both sides.
    torch.onnx.export(
        model.eval(),
        (images[:2],),
        folder / "resnet18.onnx",
        input_names=["x"],
        dynamic_axes={"x": {0: "batch"}},
        do_constant_folding=False,
        training=torch.onnx.TrainingMode.PRESERVE,
        dynamo=False,
    )
    np.savez(folder / "images.npz", x=images.numpy(), y=labels.numpy())


def train(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor, steps: int) -> None:
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.set_num_threads(CORES // world)
    model = model.to(memory_format=torch.channels_last)
    images = images.contiguous(memory_format=torch.channels_last)
    if world > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    start = 0.0
    # Two steps warm up: the first picks oneDNN's kernels, the second rebuilds DDP's buckets.
    for step in range(-2, steps):
        if step == 0:
            start = time.perf_counter()
        mine = torch.randperm(len(labels))[: GLOBAL_BATCH // world]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[mine]), labels[mine]).backward()
        optimizer.step()
    speed = steps * GLOBAL_BATCH / (time.perf_counter() - start)
    if rank == 0:
        print(json.dumps({"samples_per_second": speed}))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--export", type=Path)
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = resnet18(num_classes=CLASSES)
    # Fresh batch norms are all alike, and the exporter would merge their tensors.
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor += torch.rand_like(tensor) * 1e-3
    images, labels = torch.rand(512, 3, 64, 64), torch.arange(512) % CLASSES
    if args.export:
        export(model, images, labels, args.export)
    else:
        train(model, images, labels, args.steps)


if __name__ == "__main__":
    main()
