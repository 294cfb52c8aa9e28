"""The builder's ops: values and gradients against PyTorch, and its bytes in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import popart
import pytest
import torch
import torchvision
from popart import ReductionType
from popart_support import GRADIENT, random, run, session
from torch.nn import functional

IMAGES, ROWS, CHANNELS = random(2, 4, 6, 6), random(5, 3), random(4, seed=1)
LABELS = np.array([2, 0, 1, 1, 2], np.int32)
TARGETS = torch.from_numpy(LABELS).long()
BOXES = np.array([[0.5, 1, 4, 5], [2, 0, 3, 9]], np.float32)
BOX_IMAGES = np.array([1, 0], np.int32)


def nll(builder, x, labels, **arguments):
    return builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([x]), labels], **arguments)


# The opset, the inputs, the op, and the same in PyTorch.
CASES = {
    "conv": (
        *(10, [IMAGES, random(6, 2, 3, 3)]),
        lambda b, *args: b.aiOnnx.conv(args, group=2, pads=[1, 1, 1, 1], strides=[2, 1]),
        lambda x, w: functional.conv2d(x, w, groups=2, padding=1, stride=(2, 1)),
    ),
    "gemm": (
        *(7, [ROWS, random(4, 3), CHANNELS]),
        lambda b, *args: b.aiOnnx.gemm(args, 2, 0.5, transB=1),
        lambda a, b, c: 2 * a @ b.T + c / 2,
    ),
    "maxpool of opset 7": (
        *(7, [IMAGES]),
        lambda b, x: b.aiOnnx.maxpool([x], [2, 2], strides=[2, 2]),
        lambda x: functional.max_pool2d(x, 2),
    ),
    "maxpool": (
        *(10, [IMAGES]),
        lambda b, x: b.aiOnnx.maxpool([x], 1, [3, 3], ceil_mode=1, strides=[2, 2])[0],
        lambda x: functional.max_pool2d(x, 3, 2, ceil_mode=True),
    ),
    "softmax over all later axes": (
        *(10, [IMAGES]),
        lambda b, x: b.aiOnnx.softmax([x]),
        lambda x: x.flatten(1).softmax(1).view_as(x),
    ),
    "slice of opset 9": (
        *(9, [ROWS]),
        lambda b, x: b.aiOnnx.slice([x], ends=[4], starts=[1], axes=[0]),
        lambda x: x[1:4],
    ),
    "reduction over no axis": (
        *(10, [ROWS]),
        lambda b, x: b.aiOnnx.reducesumsquare([x], axes=[]),
        lambda x: x * x,
    ),
    "powers of zero": (
        *(10, [np.array([0, 0, 0, 2], np.float32), np.array([0, 1, 2, 0], np.float32)]),
        lambda b, *args: b.aiOnnx.pow(args),
        torch.pow,
    ),
    "clip": (10, [ROWS], lambda b, x: b.aiOnnx.clip([x], 0.5, 0), lambda x: x.clamp(0, 0.5)),
    "cumsum": (
        *(11, [ROWS]),
        lambda b, x: b.aiOnnx.cumsum([x, b.aiOnnx.constant(np.int32(1))]),
        lambda x: x.cumsum(1),
    ),
    "reducel1": (
        *(10, [ROWS]),
        lambda b, x: b.aiOnnx.reducel1([x], [0], 0),
        lambda x: x.abs().sum(0),
    ),
    "batch norm of inputs": (
        *(10, [IMAGES, CHANNELS, -CHANNELS, CHANNELS / 2, CHANNELS**2]),
        lambda b, *args: b.aiOnnx.batchnormalization(args, 1)[0],
        lambda x, *rest: (
            (x - rest[2].view(-1, 1, 1)) * (rest[0] / (rest[3] + 1e-5).sqrt()).view(-1, 1, 1)
            + rest[1].view(-1, 1, 1)
        ),
    ),
    "roialign": (
        *(10, [IMAGES]),
        lambda b, x: b.aiOnnx.roialign(
            [x, *map(b.aiOnnx.constant, [BOXES, BOX_IMAGES])], "avg", 2, 3, 2, 0.75
        ),
        lambda x: torchvision.ops.roi_align(
            x, torch.tensor(np.c_[BOX_IMAGES, BOXES]).float(), (2, 3), 0.75, 2
        ),
    ),
    "l1loss": (
        10,
        [ROWS],
        lambda b, x: b.aiGraphcore.l1loss([x], 0.1),
        lambda x: x.abs().mean() / 10,
    ),
    "nllloss": (10, [ROWS, LABELS], nll, lambda x, _: functional.cross_entropy(x, TARGETS)),
    "nllloss of a class far below the others": (
        *(10, [ROWS * 30, LABELS], nll),
        lambda x, _: functional.cross_entropy(x, TARGETS),
    ),
    "nllloss that ignores": (
        *(11, [ROWS, LABELS]),
        lambda *arguments: nll(*arguments, ignoreIndex=1),
        lambda x, _: functional.cross_entropy(x, TARGETS, ignore_index=1),
    ),
    "nllloss of probabilities": (
        *(9, [ROWS**2, LABELS]),
        lambda b, *args: b.aiGraphcore.nllloss(args, ReductionType.NoReduction),
        lambda x, _: functional.nll_loss(x.log(), TARGETS, reduction="none"),
    ),
    "gelu": (
        *(7, [ROWS]),
        lambda b, x: b.aiGraphcore.gelu([x]),
        lambda x: functional.gelu(x, approximate="tanh"),
    ),
    "geluerf": (10, [ROWS], lambda b, x: b.aiGraphcore.geluerf([x]), functional.gelu),
    "swish": (10, [ROWS], lambda b, x: b.aiGraphcore.swish([x]), functional.silu),
    "scaledadd": (
        *(10, [ROWS, ROWS**2]),
        lambda b, *args: b.aiGraphcore.scaledadd(args, 2, -3),
        lambda a, b: 2 * a - 3 * b,
    ),
    "groupnormalization": (
        *(10, [IMAGES, CHANNELS, -CHANNELS]),
        lambda b, *args: b.aiGraphcore.groupnormalization(args, 2)[0],
        lambda x, *affine: functional.group_norm(x, 2, *affine),
    ),
    "reverse": (10, [ROWS], lambda b, x: b.aiGraphcore.reverse([x], [1]), lambda x: x.flip(1)),
    "subsample": (10, [ROWS], lambda b, x: b.aiGraphcore.subsample([x], [2, 1]), lambda x: x[::2]),
}


@pytest.mark.parametrize("case", CASES)
def test_an_op_matches_pytorch_and_runs_in_onnx_runtime(case):
    opset, arrays, build, reference = CASES[case]
    tensors = [torch.tensor(it, requires_grad=it.dtype.kind == "f") for it in arrays]
    expected = reference(*tensors)
    probe = random(*expected.shape, seed=2)
    (expected * torch.tensor(probe)).sum().backward()

    builder = popart.Builder(opsets={"ai.onnx": opset, "ai.graphcore": 1})
    inputs = {builder.addInputTensor(popart.TensorInfo(it)): it for it in arrays}
    output = build(builder, *inputs)
    builder.addOutputTensor(output)
    assert builder.getTensorShape(output) == list(expected.shape)
    weighted = builder.aiOnnx.mul([output, builder.aiOnnx.constant(probe)])
    loss = builder.aiGraphcore.identityloss([weighted], ReductionType.Sum)
    wanted = {output: expected.detach()} | {
        GRADIENT + name: it.grad
        for name, it in zip(inputs, tensors, strict=True)
        if it.requires_grad
    }
    for name, value in run(session(builder, wanted.keys(), loss), inputs).items():
        np.testing.assert_allclose(value, wanted[name], rtol=1e-4, atol=1e-5, err_msg=name)

    model = builder.getModelProto()
    onnx.checker.check_model(model, full_check=True)
    [theirs] = onnxruntime.InferenceSession(model).run(None, inputs)
    np.testing.assert_allclose(theirs, wanted[output], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_that_is_no_class_fails_the_run(label):
    builder = popart.Builder()
    x, labels = builder.addInputTensor("FLOAT", [2, 3]), builder.addInputTensor("INT32", [2])
    scoring = session(builder, [nll(builder, x, labels)])
    with pytest.raises(popart.popart_exception, match="classes"):
        run(scoring, {x: ROWS[:2], labels: np.array([label, 0], np.int32)})


def test_a_builder_keeps_to_one_opset_and_to_known_names():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2], "x")
    with builder.nameScope("block"):
        y = builder.aiOnnxOpset11.relu([x], "act")
    assert (x, y) == ("x", "block/act:0")
    assert onnx.load_from_string(builder.getModelProto()).opset_import[0].version == 11
    with pytest.raises(RuntimeError, match="opset 11"):
        builder.aiOnnxOpset10.relu([x])
    with pytest.raises(AttributeError):
        builder.aiOnnx.lstm([x])
    with pytest.raises(TypeError):
        builder.aiOnnx.relu([x], alpha=1)
    with pytest.raises(popart.popart_exception, match="no tensor 'z'"):
        builder.aiOnnx.relu(["z"])
