"""What `train` makes of each kind of model: the same weights on any layout, and a model.onnx
that gives our predictions in ONNX Runtime. POPRUN_BINARY names the binary."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import runner
import torch
from safetensors.numpy import load_file
from test_models import export, small_bert
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")

KERAS = Path(__file__).parents[2] / "worker/tests/keras/fixtures"
# The last batch is short: one replica gets part of a batch, and another none.
SAMPLES, CLASSES = 41, 3


def images(*shape):
    return {"x": np.random.default_rng(0).random((SAMPLES, *shape), np.float32)}


def normalised(folder):
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3), nn.Flatten()]
    module = nn.Sequential(*layers, nn.Linear(144, 7), nn.Softmax(1))
    options = {"training": torch.onnx.TrainingMode.PRESERVE, "do_constant_folding": False}
    path = export(module, {"x": torch.zeros(2, 3, 8, 8)}, folder, dynamo=False, **options)
    return path, images(3, 8, 8)


def encoder(folder):
    tokens = torch.randint(50, (SAMPLES, 6))
    masks = {"attention_mask": torch.ones_like(tokens), "token_type_ids": tokens % 2}
    inputs = {"input_ids": tokens, **masks}
    path = export(small_bert().eval(), inputs, folder, dynamo=False)
    return path, {name: value.numpy() for name, value in inputs.items()}


MODELS = {
    "mlp": lambda _: ("mlp", images(1, 8, 8)),
    "cnn": lambda _: ("cnn", images(1, 8, 8)),
    "keras": lambda _: (KERAS / "classifier_input_3.keras", images(8, 8, 3)),
    "batch norm and dropout": normalised,
    "bert": encoder,
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_run_is_the_same_on_any_layout_and_in_onnx_runtime(kind, tmp_path):
    def poprun(line):
        command = [os.environ["POPRUN_BINARY"], *line.split(), "--data", "data.npz", "--json"]
        return json.loads(subprocess.check_output(command, cwd=tmp_path).splitlines()[-1])

    torch.manual_seed(0)
    model, inputs = MODELS[kind](tmp_path)
    np.savez(tmp_path / "data.npz", y=np.arange(SAMPLES) % CLASSES, **inputs)
    train = f"--num-replicas 4 train --model {model} --batch-size 4 --epochs 2"
    whole = poprun(f"--num-instances 1 --threads 2 {train} --output run")
    spread = poprun(f"--num-instances 3 {train}")
    assert whole["weights_sha256"] == spread["weights_sha256"]
    means = [
        it for name, it in load_file(tmp_path / "run/model.safetensors").items() if "mean" in name
    ]
    assert [it.any() for it in means] == [True] * (kind == "batch norm and dropout")

    exported = tmp_path / "run/model.onnx"
    onnx.checker.check_model(exported, full_check=True)
    poprun("--num-instances 2 predict --model run --output ours.npy")
    names = [it.name for it in onnx.load(exported).graph.input]
    (theirs,) = runner.reference_outputs(exported, dict(zip(names, inputs.values(), strict=True)))
    assert theirs.shape == (SAMPLES, CLASSES)
    runner.assert_matches(np.load(tmp_path / "ours.npy"), theirs)
