"""torchvision baseline for the RoIAlign of runtime.rs, on the same data. Prints one JSON line."""

import json
import statistics
import time

import numpy as np
import torch
from torchvision.ops import roi_align

BOXES = 512


def scattered(*shape: int) -> torch.Tensor:
    mixed = np.arange(1, int(np.prod(shape)) + 1, dtype=np.uint32) * np.uint32(0x9E3779B1)
    values = ((mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B) >> 8) / (1 << 24)
    return torch.tensor(values, dtype=torch.float32).reshape(shape)


def main() -> None:
    torch.set_num_threads(1)
    images = scattered(2, 256, 50, 50).requires_grad_()
    corners = scattered(BOXES, 4) * 25 + torch.tensor([0, 0, 25, 25])
    boxes = torch.cat([(torch.arange(BOXES) % 2)[:, None], corners], 1)
    seconds, total = [], 0.0
    for _ in range(8):
        images.grad = None
        start = time.perf_counter()
        loss = roi_align(images, boxes, 7, 1.0, 2, aligned=True).sum()
        loss.backward()
        seconds.append(time.perf_counter() - start)
        total = loss.item()
    print(json.dumps({"seconds": statistics.median(seconds[1:]), "sum": total}))


if __name__ == "__main__":
    main()
