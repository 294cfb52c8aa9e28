"""Fine-tunes timm's pretrained ResNet-18 on a folder of Fashion-MNIST images, with one command.

Usage: "$(benches/setup.sh)/env/bin/python" benches/fine_tune.py FOLDER
It needs `pip install timm`, which downloads the model. It fails unless the accuracy passes 85%.
"""

import json
import subprocess
import sys
from pathlib import Path

import timm
import torch
from harness import FASHION_MNIST, binary
from peers.torch_ddp import load_split
from PIL import Image

CLASSES = [
    "top",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
]
SIZE = 64
JOB = (
    f"--num-instances 2 train --json --model resnet18.onnx --data images --resize {SIZE}"
    " --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
    " --epochs 2 --learning-rate 0.002 --warmup-steps 10 --schedule cosine --output run --overwrite"
)


def write_images(folder: Path, prefix: str, count: int) -> None:
    images, labels = load_split(FASHION_MNIST, prefix)
    for index in range(count):
        path = folder / CLASSES[labels[index]] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((images[index, 0] * 255).round().byte().numpy()).save(path)


def export_model(path: Path) -> None:
    """Keeps batch norm apart from the convolutions, so that it trains as batch norm."""
    torch.onnx.export(
        timm.create_model("resnet18.a1_in1k", pretrained=True).eval(),
        (torch.zeros(2, 3, SIZE, SIZE),),
        path,
        input_names=["image"],
        dynamic_axes={"image": {0: "batch"}},
        do_constant_folding=False,
        dynamo=False,
    )


def main() -> None:
    folder = Path(sys.argv[1])
    if not (folder / "resnet18.onnx").exists():
        write_images(folder / "images/train", "train", 6000)
        write_images(folder / "images/test", "t10k", 2000)
        export_model(folder / "resnet18.onnx")
    print("poprun-rs", JOB, flush=True)
    line = subprocess.check_output([binary(), *JOB.split()], cwd=folder, text=True)
    print(line, end="")
    sys.exit(json.loads(line)["accuracy"] <= 0.85)


if __name__ == "__main__":
    main()
