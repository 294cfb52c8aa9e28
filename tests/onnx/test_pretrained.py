"""A pretrained ResNet-18 is fine-tuned as the README says, with no option for the optimizer.
POPRUN_BINARY names the binary. The data is Debian's dataset-fashion-mnist."""

import gzip
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

pytestmark = pytest.mark.filterwarnings("ignore")

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
# The four that look most alike.
CLASSES = {0: "top", 2: "pullover", 4: "coat", 6: "shirt"}
EXPORTS = {
    "default": {},
    "with batch norm": {
        "dynamo": False,
        "training": torch.onnx.TrainingMode.TRAINING,
        "do_constant_folding": False,
    },
}


def read_idx(name, header_bytes):
    return np.frombuffer(gzip.decompress((FASHION_MNIST / name).read_bytes())[header_bytes:], "u1")


def write_photos(folder, prefix):
    images = read_idx(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    labels = read_idx(f"{prefix}-labels-idx1-ubyte.gz", 8)
    for label, name in CLASSES.items():
        (folder / name).mkdir(parents=True)
        for index in np.flatnonzero(labels == label)[:50]:
            Image.fromarray(images[index]).convert("RGB").save(folder / name / f"{index}.jpg")


@pytest.mark.parametrize("export", EXPORTS)
def test_resnet18_learns_with_the_defaults(export, tmp_path):
    write_photos(tmp_path / "photos/train", "train")
    write_photos(tmp_path / "photos/test", "t10k")
    module = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    example = (torch.zeros(2, 3, 64, 64),)
    torch.onnx.export(module, example, tmp_path / "resnet18.onnx", **EXPORTS[export])
    line = (
        "--num-instances 2 train --model resnet18.onnx --data photos --resize 64 --epochs 4 "
        "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 --json"
    )
    result = subprocess.check_output([os.environ["POPRUN_BINARY"], *line.split()], cwd=tmp_path)
    assert json.loads(result)["accuracy"] >= 0.6
