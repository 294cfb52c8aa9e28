"""Whole models: outputs against ONNX Runtime, and gradients against PyTorch."""

import copy

import numpy as np
import onnx
import pytest
import runner
import timm
import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from torch import nn

# PyTorch calls its first exporter deprecated, but many files in use came from it.
pytestmark = pytest.mark.filterwarnings("ignore")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def export(module, inputs, folder, *, symbolic=True, **options):
    path = folder / "model.onnx"
    if symbolic and options["dynamo"]:
        # With a fixed length, the exporter would cut the table of positions down to it.
        axes = [0, 1] if "input_ids" in inputs else [0]
        options["dynamic_shapes"] = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)] * len(inputs)
    elif symbolic:
        options["dynamic_axes"] = {name: {0: "batch"} for name in inputs}
    torch.onnx.export(module, tuple(inputs.values()), path, input_names=list(inputs), **options)
    return path


def arrays(inputs):
    return {name: value.numpy() for name, value in inputs.items()}


def check_outputs(path, inputs):
    want = runner.reference_outputs(path, arrays(inputs))
    for got, expected in zip(runner.outputs(path, arrays(inputs)), want, strict=True):
        runner.assert_matches(got, expected)


def check_gradients(path, module, inputs, share=1e-3):
    """Exporters rename and transpose weights, so each is found by its values."""
    exact = copy.deepcopy(module).double()
    output = exact(*(it.double() if it.is_floating_point() else it for it in inputs.values()))
    probe = torch.randn(output.shape)
    (output * probe).sum().backward()
    ours = runner.gradients(path, arrays(inputs), probe.numpy())
    stored = {it.name: numpy_helper.to_array(it) for it in onnx.load(path).graph.initializer}
    trained = [it for it in exact.parameters() if it.grad is not None]
    # A gradient that is zero in theory, such as a key bias's, is rounding noise in practice.
    noise = 1e-6 * max(float(it.grad.abs().max()) for it in trained)
    for parameter in trained:
        value, want = parameter.detach().float().numpy(), parameter.grad.numpy()
        forms = [(value, want), (value.T, want.T)]
        [(got, want), *_] = [
            (ours[name].ravel(), gradient.ravel())
            for form, gradient in forms
            for name in ours
            if name in stored and stored[name].size == form.size
            if np.array_equal(stored[name].ravel(), form.ravel())
        ]
        assert np.abs(got - want).max() <= share * np.abs(want).max() + noise


def randomized(module):
    """Fresh norms and biases are all ones or zeros, which hides mistakes and makes them equal."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.min() == parameter.max():
                parameter += 0.1 * torch.randn_like(parameter)
    return module.eval()


def calibrated(module, images):
    """Gives the batch norms real statistics, without which a deep network's output fades."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        module.train()(images)
    return module.eval()


class Encoder(nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, input_ids, attention_mask, token_type_ids):
        given = {"attention_mask": attention_mask, "token_type_ids": token_type_ids}
        return self.bert(input_ids, **given).last_hidden_state


def sentences(count, length, vocabulary):
    lengths = torch.tensor([length - 3 * row for row in range(count)])
    return {
        "input_ids": torch.randint(2, vocabulary, (count, length)),
        "attention_mask": (torch.arange(length) < lengths[:, None]).long(),
        "token_type_ids": torch.randint(2, (count, length)),
    }


@pytest.fixture(scope="module")
def resnet18():
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


@pytest.mark.parametrize("dynamo", [True, False])
def test_resnet18_outputs(resnet18, dynamo, tmp_path):
    path = export(resnet18, {"x": torch.randn(2, 3, 224, 224)}, tmp_path, dynamo=dynamo)
    check_outputs(path, {"x": torch.randn(3, 3, 224, 224)})


def test_resnet18_gradients(resnet18, tmp_path):
    # Exported for training, it keeps its batch norms.
    inputs, module = {"x": torch.randn(4, 3, 64, 64)}, copy.deepcopy(resnet18).train()
    training = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    check_gradients(export(module, inputs, tmp_path, dynamo=False, **training), module, inputs)


def test_minilm(tmp_path):
    path = tmp_path / "model.onnx"
    path.symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    bert = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    inputs = sentences(3, 21, bert.config.vocab_size)
    check_outputs(path, inputs)
    check_gradients(path, Encoder(bert).eval(), inputs)


def small_vit():
    sizes = {"num_layers": 2, "num_heads": 2, "hidden_dim": 16, "mlp_dim": 24, "num_classes": 5}
    return randomized(torchvision.models.VisionTransformer(32, 8, **sizes))


def small_bert():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    return randomized(Encoder(transformers.BertModel(config, add_pooling_layer=False)))


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 14), (False, 17), (True, 18), (True, 23)])
@pytest.mark.parametrize("name", ["vit", "bert"])
def test_transformers(name, dynamo, opset, tmp_path):
    if name == "vit":
        module, inputs = small_vit(), {"x": torch.randn(3, 3, 32, 32)}
    else:
        module, inputs = small_bert(), sentences(3, 11, 50)
    path = export(module, inputs, tmp_path, dynamo=dynamo, opset_version=opset)
    check_outputs(path, inputs)
    check_gradients(path, module, inputs)


@pytest.mark.parametrize("opset", range(9, 21))
def test_each_old_opset(opset, tmp_path):
    module = nn.Sequential(
        nn.ConstantPad2d((1, 0, 2, 1), 0.5),
        nn.Conv2d(3, 6, 3, groups=3),
        nn.ReLU6(),
        nn.AvgPool2d(3, 2, 1),
        nn.Softmax(1),
        nn.Flatten(),
        nn.LayerNorm(120),
        nn.Linear(120, 8),
        nn.GELU(),
        nn.GLU(),
        nn.LogSoftmax(1),
    )
    module, inputs = randomized(module), {"x": 4 * torch.randn(2, 3, 8, 8)}
    path = export(module, inputs, tmp_path, dynamo=False, opset_version=opset)
    check_outputs(path, inputs)
    check_gradients(path, module, inputs)


CLASSIFIERS = {
    "convnext_tiny": {},
    "densenet121": {},
    "efficientnet_b0": {},
    "googlenet": {"aux_logits": False, "init_weights": False},
    "mobilenet_v2": {"width_mult": 0.25},
    "mobilenet_v3_small": {},
    "regnet_y_400mf": {},
    "shufflenet_v2_x0_5": {},
    "squeezenet1_1": {},
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_torchvision_at_another_batch_size(name, tmp_path):
    module = torchvision.models.get_model(name, num_classes=10, **CLASSIFIERS[name])
    images = torch.randn(6, 3, 64, 64)
    module = calibrated(randomized(module), images)
    path = export(module, {"x": images[:1]}, tmp_path, symbolic=False, dynamo=False)
    [got] = runner.outputs(path, {"x": images[:3].numpy()})
    runner.assert_matches(got, module(images[:3]).detach().numpy())


@pytest.mark.parametrize("name", ["vit", "resnet18"])
def test_exported_graphs_pass_the_checker(name, resnet18, tmp_path):
    module = small_vit() if name == "vit" else resnet18
    inputs = {"x": torch.randn(2, 3, 32, 32)}
    exported = runner.export(export(module, inputs, tmp_path, dynamo=False), arrays(inputs))
    onnx.checker.check_model(exported, full_check=True)
    images = torch.randn(2 if name == "vit" else 5, 3, 32, 32)
    [got] = runner.reference_outputs(exported, {"x": images.numpy()})
    runner.assert_matches(got, module(images).detach().numpy())
