"""What the importer writes out in other ops: local functions, `If`, and ops of newer opsets. Also
the settings of ops that ONNX's node tests leave out. POPRUN_BINARY names the binary."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
import runner
import torch
from onnx import numpy_helper, parser
from test_architectures import poprun
from torch.nn import functional


def random(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def saved(folder: Path, text: str, opset: int = 18, **weights: Any) -> Path:
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(it, key) for key, it in weights.items())
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def assert_as_in_onnx_runtime(model: Path, inputs: dict[str, Any]) -> None:
    results = zip(
        runner.outputs(model, inputs), runner.reference_outputs(model, inputs), strict=True
    )
    for got, want in results:
        runner.assert_matches(got, want, share=1e-5)


# Both branches and both calls use the name `t`. Which branch runs depends on the batch size.
BRANCHING = """
main (float[N, 3] x) => (float[N, 3] y) {
    a = own.Layer <slope = 0.5> (x, w)
    size = Shape <end = 1> (a)
    two = Constant <value = int64[1] {2}> ()
    is_small = Less (size, two)
    y = If (is_small) <
        then_branch = small () => (float[N, 3] t) { t = Sin (a) },
        else_branch = large () => (float[N, 3] u) <float[3] b = {1, 2, 3}> {
            t = own.Layer (a, w)
            u = Add (t, b)
        }
    >
}
<domain: "own", opset_import: ["": 18, "own": 1]>
Layer <slope: float = 0.25> (x, w) => (y) {
    t = MatMul (x, w)
    y = own.Bend <alpha: float = @slope> (t)
}
<domain: "own", opset_import: ["": 18]>
Bend <alpha> (x) => (t) { t = LeakyRelu <alpha: float = @alpha> (x) }
"""


def test_functions_and_branches_run_train_and_are_saved(tmp_path: Path) -> None:
    model, x = saved(tmp_path, BRANCHING, w=random(3, 3)), random(4, 3)
    np.savez(tmp_path / "data.npz", x=x, y=random(4, 3) / 2)
    poprun(tmp_path, "train --model model.onnx --output run")
    trained = tmp_path / "run/model.onnx"
    onnx.checker.check_model(trained, full_check=True)
    for each in [model, trained]:
        for rows in [x[:1], x]:
            assert_as_in_onnx_runtime(each, {"x": rows})
    weights = {it.name: numpy_helper.to_array(it) for it in onnx.load(trained).graph.initializer}
    assert (weights["b"] != [1, 2, 3]).all() and (weights["w"] != random(3, 3)).all()


def test_a_fixed_batch_keeps_its_branch(tmp_path: Path) -> None:
    model, x = saved(tmp_path, BRANCHING.replace("N,", "1,"), w=random(3, 3)), random(4, 3)
    each = [runner.reference_outputs(model, {"x": row[None]})[0] for row in x]
    runner.assert_matches(runner.outputs(model, {"x": x})[0], np.concatenate(each))


REFUSED = {
    "not from the data": BRANCHING.replace("Shape <end = 1> (a)", "ArgMax (x)"),
    "nested more than": BRANCHING.replace("LeakyRelu", "own.Bend"),
    "not supported: Det": BRANCHING.replace("LeakyRelu", "Det"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal(message: str, tmp_path: Path) -> None:
    with pytest.raises(AssertionError, match=message):
        runner.outputs(saved(tmp_path, REFUSED[message], w=random(3, 3)), {"x": random(4, 3)})


def rotated(x: Any, cos: Any, sin: Any) -> Any:
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.complex(cos, sin)[:, None]
    return torch.view_as_real(pairs).flatten(-2)


# A node, the shapes of its inputs, and the same in PyTorch.
NEWER = {
    "GroupNormalization <num_groups = 2> (a, b, c)": (
        [(2, 4, 3), (4,), (4,)],
        lambda a, b, c: functional.group_norm(a, 2, b, c),
    ),
    "RMSNormalization <axis = 1> (a, b)": (
        [(2, 4, 3), (4, 3)],
        lambda a, b: functional.rms_norm(a, (4, 3), b, 1e-5),
    ),
    "RotaryEmbedding <interleaved = 1> (a, b, c)": ([(2, 2, 3, 4), (2, 3, 2), (2, 3, 2)], rotated),
}


@pytest.mark.parametrize("node", NEWER)
def test_gradients_of_newer_ops(node: str, tmp_path: Path) -> None:
    shapes, function = NEWER[node]
    values = {
        name: random(*shape) + at
        for at, (name, shape) in enumerate(zip("abc", shapes, strict=False))
    }
    model = saved(tmp_path, f"main () => (float y) {{ y = {node} }}", 23, **values)
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in values.items()}
    probe = random(*shapes[0])[::-1].copy()
    function(*tensors.values()).backward(torch.tensor(probe))
    gradients = runner.gradients(model, {}, probe)
    assert "a" in gradients
    for name, gradient in gradients.items():
        runner.assert_matches(gradient, np.asarray(tensors[name].grad))


def recurrent(gates: int) -> dict[str, Any]:
    weights = {
        "w": random(2, gates * 2, 3),
        "r": random(2, gates * 2, 2),
        "b": random(2, gates * 4),
    }
    return weights | {"lengths": np.array([4, 1, 3], np.int32), "h": random(2, 3, 2)}


BOTH_WAYS = 'direction = "bidirectional", hidden_size = 2'
ON_STEPS = "(x, w, r, b, lengths, h)"
# The opset, the input's shape and the weights of each node.
SETTINGS = {
    f"y, z = LSTM <{BOTH_WAYS}, clip = 0.7, input_forget = 1> {ON_STEPS}": (
        18,
        (4, 3, 3),
        recurrent(4),
    ),
    f"y, z = GRU <{BOTH_WAYS}, activation_alpha = [0.3, 0.1], activation_beta = [0.4],"
    f' activations = ["HardSigmoid", "Tanh", "Sigmoid", "LeakyRelu"]> {ON_STEPS}': (
        18,
        (4, 3, 3),
        recurrent(3),
    ),
    'y = Resize <mode = "linear"> (x, s) z = Resize (x, s)': (
        10,
        (1, 2, 4, 5),
        {"s": np.array([1, 1, 1.5, 2], "f")},
    ),
    "y = Resize (x, s) z = Neg (y)": (10, (1, 2, 7, 10), {"s": np.array([1, 1, 0.6, 0.7], "f")}),
    'y = ConvTranspose <auto_pad = "SAME_LOWER", strides = [2, 3], group = 2> (x, w)'
    " z = ConvTranspose <strides = [4, 1], pads = [1, 2, 0, 0]> (x, w)": (
        18,
        (2, 32, 3, 4),
        {"w": random(32, 20, 3, 4)},
    ),
}


@pytest.mark.parametrize("nodes", SETTINGS, ids=lambda nodes: nodes.split("= ")[1].split()[0])
def test_rarer_settings(nodes: str, tmp_path: Path) -> None:
    opset, shape, weights = SETTINGS[nodes]
    text = f"main (float{list(shape)} x) => (float[] y, float[] z) {{ {nodes} }}"
    assert_as_in_onnx_runtime(saved(tmp_path, text, opset, **weights), {"x": random(*shape)})
