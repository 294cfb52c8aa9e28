"""The pretrained networks that inference.py times, as ONNX files with their inputs."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "poprun-rs"
Inputs = dict[str, NDArray[Any]]
Loader = Callable[[int], tuple[Path, Inputs]]


def from_timm(name: str, batch: int) -> tuple[Path, Inputs]:
    path = CACHE / f"{name}.onnx"
    if not path.exists():
        import timm
        import torch

        model = timm.create_model(name, pretrained=True).eval()
        example, axes = (torch.zeros(2, 3, 224, 224),), [{0: torch.export.Dim.DYNAMIC}]
        program = torch.onnx.export(
            model, example, input_names=["x"], dynamic_shapes=axes, verbose=False
        )
        assert program is not None
        CACHE.mkdir(parents=True, exist_ok=True)
        program.save(path)
    return path, {"x": np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)}


def minilm(batch: int) -> tuple[Path, Inputs]:
    tokens = np.random.default_rng(0).integers(1000, 30000, (batch, 128))
    masks = {"attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return Path(path), {"input_ids": tokens, **masks}


MODELS: dict[str, Loader] = {
    "ResNet-18": functools.partial(from_timm, "resnet18.a1_in1k"),
    "ResNet-50": functools.partial(from_timm, "resnet50.a1_in1k"),
    "MobileNetV2": functools.partial(from_timm, "mobilenetv2_100.ra_in1k"),
    "MobileNetV3": functools.partial(from_timm, "mobilenetv3_large_100.ra_in1k"),
    "EfficientNet-B0": functools.partial(from_timm, "efficientnet_b0.ra_in1k"),
    "ViT-tiny": functools.partial(from_timm, "vit_tiny_patch16_224.augreg_in21k_ft_in1k"),
    "MiniLM": minilm,
}
