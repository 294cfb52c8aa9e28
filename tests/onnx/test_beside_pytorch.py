"""Fresh models train for 15 steps beside PyTorch, from both of its exporters. The same values move,
and the losses agree. POPRUN_BINARY names the binary.

Each step takes all the samples, so their order does not matter."""

import copy
import json
import os
import subprocess

import numpy as np
import pytest
import torch
import torchvision
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

pytestmark = pytest.mark.filterwarnings("ignore")
torch.set_num_threads(1)

STEPS, SAMPLES, CLASSES, RATE, MOMENTUM = 15, 12, 3, 0.05, 0.9


class Tabular(nn.Module):
    """Buffers, equal parameters, and a tie."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("std", torch.linspace(0.5, 2, 8))
        self.first, self.second, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, CLASSES)
        self.second.weight = self.first.weight
        self.batch_norms = nn.ModuleList(nn.BatchNorm1d(8) for _ in range(2))
        self.layer_norms = nn.ModuleList(nn.LayerNorm(8) for _ in range(2))
        self.gains = nn.ParameterList(torch.full((8,), 0.5) for _ in range(2))

    def forward(self, x):
        x = (x - self.mean) / self.std
        for at, linear in enumerate([self.first, self.second]):
            x = self.batch_norms[at](linear(x).tanh())
            x = self.layer_norms[at](x) * self.gains[at]
        return self.last(x)


class Unusual(nn.Module):
    """Layers that the default exporter takes apart, and constants that equal their parameters."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, CLASSES)
        self.layers = nn.Sequential(
            *(nn.GroupNorm(2, 8), nn.PReLU(), nn.GroupNorm(2, 8), nn.PReLU()),
            *(nn.RMSNorm(8), nn.Tanh(), nn.RMSNorm(8), nn.LayerNorm(8, elementwise_affine=False)),
            nn.BatchNorm1d(8, affine=False),
        )
        self.temperature = nn.Parameter(torch.tensor(2.0))
        self.offsets = torch.linspace(0, 1, 8)

    def forward(self, x):
        x = self.first(x + self.offsets + torch.arange(8) / 8)
        return self.last(self.layers(x)) / self.temperature


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.BertConfig(
            **{"vocab_size": 50, "max_position_embeddings": 6, "num_labels": CLASSES},
            **{"hidden_size": 16, "intermediate_size": 24, "initializer_range": 0.2},
            **{"num_hidden_layers": 2, "num_attention_heads": 2},
            **{"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
        )
        self.model = transformers.BertForSequenceClassification(config)

    def forward(self, x):
        return self.model(x).logits


class TiedTokens(nn.Module):
    """Scores the first tokens of its vocabulary with the table that embeds them."""

    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(50, 8), nn.Linear(8, 50, bias=False)
        self.out.weight = self.table.weight

    def forward(self, x):
        return self.out(self.table(x).tanh() / 4).mean(1)[:, :CLASSES]


def resnet():
    blocks = [torchvision.models.resnet.BasicBlock(4, 4) for _ in range(2)]
    stem = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, CLASSES)]
    return nn.Sequential(*stem, *blocks, *head)


def vit():
    return torchvision.models.VisionTransformer(8, 4, 2, 2, 16, 24, num_classes=CLASSES)


def rows():
    return torch.randn(SAMPLES, 8)


def images():
    return torch.randn(SAMPLES, 3, 8, 8)


def tokens():
    # Token 0 pads. PyTorch does not train its row, and no exporter keeps that.
    return torch.randint(1, 50, (SAMPLES, 6))


def fold_batch_norms(module, keeps_bias):
    for parent in list(module.modules()):
        children = list(parent.named_children())
        for (name, conv), (norm_name, norm) in zip(children, children[1:], strict=False):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                folded = fuse_conv_bn_eval(conv, norm).requires_grad_()
                folded.bias = folded.bias if keeps_bias else None
                setattr(parent, name, folded)
                setattr(parent, norm_name, nn.Identity())


def freeze(module, *endings):
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and not name.endswith(endings))


def untie_output(module):
    module.out.weight = nn.Parameter(module.table.weight.detach().clone())


DEFAULT, TRACED = {"dynamo": True}, {"dynamo": False}
UNFOLDED = {**TRACED, "training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
# A model, its inputs, the exporter's options, and how to take from PyTorch what the exporter took.
CASES = {
    "tabular": (Tabular, rows, DEFAULT, None),
    "tabular, traced": (Tabular, rows, TRACED, None),
    "unusual": (Unusual, rows, DEFAULT, None),
    "resnet": (resnet, images, DEFAULT, lambda it: fold_batch_norms(it, keeps_bias=False)),
    "resnet, not optimised": (resnet, images, {**DEFAULT, "optimize": False}, None),
    "resnet, traced": (resnet, images, TRACED, lambda it: fold_batch_norms(it, keeps_bias=True)),
    "resnet, traced for training": (resnet, images, UNFOLDED, None),
    "vit": (
        *(vit, images, DEFAULT),
        lambda it: freeze(it, "conv_proj.bias", "out_proj.bias", "head.bias"),
    ),
    "vit, not optimised": (vit, images, {**DEFAULT, "optimize": False}, None),
    "vit, traced": (vit, images, TRACED, None),
    "bert": (Bert, tokens, DEFAULT, lambda it: freeze(it, "pooler.dense.bias", "classifier.bias")),
    "bert, traced": (Bert, tokens, TRACED, None),
    "tied": (TiedTokens, tokens, DEFAULT, None),
    "tied, traced": (TiedTokens, tokens, TRACED, untie_output),
}


def train_here(folder, options):
    line = (
        f"train --model model.onnx --data data.npz --batch-size {SAMPLES} --epochs {STEPS} "
        f"--optimizer sgd --learning-rate {RATE} --momentum {MOMENTUM} {options}"
    )
    command = [os.environ["POPRUN_BINARY"], *line.split()]
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    return finished.stderr


def train_in_pytorch(module, x, y):
    optimizer = torch.optim.SGD(module.train().parameters(), lr=RATE, momentum=MOMENTUM)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(module(x), y)
        loss.backward()
        optimizer.step()
        yield loss.item()


def prepare(case, folder, export_rows=SAMPLES):
    make, make_inputs, options, take_away = CASES[case]
    torch.manual_seed(0)
    module, x, y = make().eval(), make_inputs(), torch.arange(SAMPLES) % CLASSES
    np.savez(folder / "data.npz", x=x.numpy(), y=y.numpy())
    torch.onnx.export(module, (x[:export_rows],), folder / "model.onnx", **options)
    if take_away:
        take_away(module)
    return module, x, y


def assert_losses_agree(run, expected):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    np.testing.assert_allclose([json.loads(line)["loss"] for line in lines], expected, atol=5e-5)


@pytest.mark.parametrize("case", CASES)
def test_the_same_values_move_and_the_losses_agree(case, tmp_path):
    module, x, y = prepare(case, tmp_path)
    train_here(tmp_path, "--max-steps 0 --output before")
    train_here(tmp_path, "--output after")
    before, after = (load_file(tmp_path / run / "model.safetensors") for run in ["before", "after"])
    start = copy.deepcopy(module.state_dict())
    losses = list(train_in_pytorch(module, x, y))
    assert losses[-1] < losses[0] - 0.01
    assert_losses_agree(tmp_path / "after", losses)

    compared = set()
    tensors = {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers()),
    }
    for name, theirs in tensors.items():
        # The exporter may have turned a table or a class token into the rows that the model uses.
        folded = [it for it in after if it.startswith(f"{name}.")]
        if name in after and name.endswith("running_var"):
            # PyTorch's running variance is the unbiased one, and ONNX's the biased.
            assert not after[name].equal(before[name])
        elif name in after:
            torch.testing.assert_close(after[name], theirs.detach(), rtol=0, atol=1e-4)
        elif folded:
            moved, expected = after[folded[0]] - before[folded[0]], theirs.detach() - start[name]
            assert moved.norm().item() == pytest.approx(expected.norm().item(), rel=0.01), name
        elif name in start and theirs.is_floating_point() and not theirs.equal(start[name]):
            assert any(it is theirs and other in after for other, it in tensors.items()), name
        compared |= {name, *folded}
    assert all(after[name].equal(before[name]) for name in after.keys() - compared)


@pytest.mark.parametrize("case", ["bert", "tabular"])
def test_an_export_of_two_rows_trains_on_more(case, tmp_path):
    module, x, y = prepare(case, tmp_path, export_rows=2)
    train_here(tmp_path, "--output run")
    assert_losses_agree(tmp_path / "run", list(train_in_pytorch(module, x, y)))


@pytest.mark.parametrize(
    ("case", "layer"),
    [
        ("bert", "model.bert.encoder"),
        ("bert, traced", "model.bert.encoder"),
        ("resnet, traced", "3"),
    ],
)
def test_a_layer_is_frozen_by_its_name_in_pytorch(case, layer, tmp_path):
    module, x, y = prepare(case, tmp_path)
    module.get_submodule(layer).requires_grad_(False)
    train_here(tmp_path, f"--freeze {layer} --output run")
    assert_losses_agree(tmp_path / "run", list(train_in_pytorch(module, x, y)))


def test_a_frozen_batch_norm_is_in_eval_mode(tmp_path):
    module, x, y = prepare("resnet, not optimised", tmp_path)
    frozen = module.get_submodule("3").requires_grad_(False)
    frozen.train = lambda _: frozen
    train_here(tmp_path, "--freeze 3 --output run")
    assert_losses_agree(tmp_path / "run", list(train_in_pytorch(module, x, y)))


def test_what_is_counted_assumed_and_lost_is_said(tmp_path):
    module, _, _ = prepare("tabular", tmp_path)
    trained = sum(it.numel() for it in module.parameters())
    said = train_here(tmp_path, "--max-steps 0")
    assert f"values {trained} trained, 16 fixed, 32 running statistics" in said
    assert "note:" not in said
    prepare("tabular, traced", tmp_path)
    said = train_here(tmp_path, "--max-steps 0")
    assert "for weights: gains.0, gains.1." in said and "for constants: mean, std." in said
    prepare("vit", tmp_path)
    said = train_here(tmp_path, "--max-steps 0")
    assert "for weights: encoder.pos_embedding" in said and "themselves: conv_proj.bias" in said
