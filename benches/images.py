"""Fine-tunes ResNet-18 from JPEG files with augmentation, and from arrays that need no work.

"$(benches/setup.sh)/env/bin/python" benches/images.py [photos] [threads] [small] [shrunk]
It fails if files keep under 90% of the arrays' speed, unless they are shrunk far down.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np
import timm
import torch
from PIL import Image

ROUNDS, CLASSES = 5, 4
NORMALIZE = ["--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225"]
missed: list[str] = []


def picture(random: np.random.Generator, width: int, height: int) -> Image.Image:
    """Detail at every scale, so that a file is about as large as a photograph's."""
    pixels = np.full((height, width, 3), 128.0)
    for grain, contrast in [(64, 50), (16, 25), (4, 14), (1, 7)]:
        noise = random.normal(128, contrast, (height // grain + 1, width // grain + 1, 3))
        layer = Image.fromarray(noise.clip(0, 255).astype(np.uint8)).resize((width, height))
        pixels += np.asarray(layer) - 128.0
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_data(folder: Path, count: int, stored: tuple[int, int], side: int) -> None:
    random = np.random.default_rng(0)
    pictures = [picture(random, *stored) for _ in range(32)]
    arrays = []
    for index in range(count):
        path = folder / f"files/{index % CLASSES}/{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        pictures[index % len(pictures)].save(path, quality=90)
        arrays.append(np.asarray(Image.open(path).resize((side, side))).transpose(2, 0, 1))
    np.savez(folder / "arrays.npz", x=np.array(arrays), y=np.arange(count) % CLASSES)


def compare(title: str, launch: str, stored: tuple[int, int], side: int, count: int) -> float:
    """Prints the speeds over `count` images, and gives the median ratio of a round's two runs."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data(folder, count, stored, side)
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
        example = (torch.zeros(2, 3, side, side),)
        axes = {"x": {0: "batch"}}
        file = folder / "model.onnx"
        torch.onnx.export(model, example, file, input_names=["x"], dynamic_axes=axes, dynamo=False)
        job = [str(harness.binary()), *launch.split(), "train", "--json", "--model", str(file)]
        job += ["--epochs", "1", "--batch-size", "16", *NORMALIZE, "--data"]
        files = [f"{folder}/files", "--resize", str(side * 8 // 7), "--crop", str(side)]

        def speed(*data: str) -> float:
            return float(harness.result([*job, *data])["samples_per_second"])

        contenders = {
            "arrays": lambda: speed(f"{folder}/arrays.npz"),
            "files": lambda: speed(*files, "--augment", "flip,crop"),
        }
        runs = harness.take_turns(contenders, ROUNDS)
        kilobytes = (folder / "files/0/0.jpg").stat().st_size / 1000
    ratios = [files / arrays for arrays, files in zip(*runs.values(), strict=True)]
    speeds = [f"{statistics.median(values):.1f}" for values in runs.values()]
    kept = f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%})"
    row = [title, f"{stored[0]}×{stored[1]}, {kilobytes:.0f} kB", f"{side}×{side}", *speeds, kept]
    harness.print_table(["layout", "files", "model", "arrays/s", "files/s", "kept"], [row])
    return float(statistics.median(ratios))


def hold(title: str, launch: str, stored: tuple[int, int], side: int, count: int) -> None:
    if compare(title, launch, stored, side, count) < 0.9:
        missed.append(f"{title} at {side}×{side}")


def shrunk() -> None:
    """Decoding takes a large part of the time here, and no core is free to hide it."""
    compare("2 instances", "--num-instances 2", (500, 375), 64, 640)


if __name__ == "__main__":
    harness.chosen_parts(
        {
            "photos": lambda: hold("2 instances", "--num-instances 2", (500, 375), 224, 128),
            "threads": lambda: hold("1 instance, 2 threads", "--threads 2", (500, 375), 224, 128),
            "small": lambda: hold("2 instances", "--num-instances 2", (96, 72), 64, 640),
            "shrunk": shrunk,
        }
    )
    sys.exit(f"missed: {'; '.join(missed)}" if missed else 0)
