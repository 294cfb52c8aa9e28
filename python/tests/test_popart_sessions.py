"""Sessions, optimizers, grouped variables and options in `popart`."""

import dataclasses
import json
import sys
import threading

import numpy as np
import onnxruntime
import popart
import pytest
import torch
from popart import AnchorReturnType, CommGroup, CommGroupType, VariableRetrievalMode
from popart_support import options, random, run, session, weight
from support import ROOT, launcher
from support import run as run_job

WEIGHT = random(3, 2, seed=1)


def product(value=WEIGHT, settings=None, dtype="FLOAT"):
    """The tensors `x`, `w` and `y = x @ w`, and the sum of the squares of `y`."""
    builder = popart.Builder()
    builder.addInputTensor(dtype, [4, 3], "x")
    builder.addInitializedInputTensor(value, settings, "w")
    y = builder.aiOnnx.matmul(["x", "w"])
    builder.addOutputTensor(y)
    return builder, y, builder.aiOnnx.reducesumsquare([y], keepdims=0)


def test_anchors_have_the_leading_axes_that_their_types_give():
    (builder, y, _), x = product(), random(4, 3, 2, 4, 3)
    expected = x @ WEIGHT
    for kind, wanted in [
        (AnchorReturnType("ALL"), expected),
        (AnchorReturnType("EveryN", 2), expected[1::2]),
        (AnchorReturnType("Final"), expected[-1, -1]),
        (AnchorReturnType("Sum"), expected.sum((0, 1))),
    ]:
        scoring = session(builder, {y: kind}, batches=4, userOptions=options(2, 3))
        for given in [x, x.reshape(-1, 3), np.asfortranarray(x)]:
            np.testing.assert_allclose(
                run(scoring, {"x": given})[y], wanted, atol=1e-5, strict=True
            )


RATE = {"defaultLearningRate": (0.01, False), "defaultWeightDecay": (0.1, True)}
MOMENTUM = {**RATE, "defaultMomentum": (0.9, True)}
SEPARATE = {"accumulatorAndMomentum": popart.SGDAccumulatorAndMomentum.Separate}
OPTIMIZERS = [
    (popart.ConstSGD(0.01, 0.1, loss_scaling=8), torch.optim.SGD, {}),
    (popart.SGD(MOMENTUM), torch.optim.SGD, {"momentum": 0.9}),
    (
        popart.SGD({**MOMENTUM, "nesterov": (True, True)}, **SEPARATE),
        *(torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ),
    (
        popart.Adam({**RATE, "defaultBeta1": 0.8}),
        torch.optim.AdamW,
        {"betas": (0.8, 0.999), "eps": 1e-6},
    ),
    (
        popart.Adam(RATE, popart.AdamMode.AdaMax, popart.WeightDecayMode.L2Regularization),
        *(torch.optim.Adamax, {"eps": 1e-6}),
    ),
]


@pytest.mark.parametrize(("ours", "theirs", "arguments"), OPTIMIZERS)
def test_an_optimizer_matches_pytorch(ours, theirs, arguments):
    (builder, _, loss), x = product(), random(5, 2, 4, 3)
    training = session(builder, [], loss, ours, batches=5, userOptions=options(2))
    run(training, {"x": x})
    w = torch.tensor(WEIGHT, requires_grad=True)
    optimizer = theirs([w], lr=0.01, weight_decay=0.1, **arguments)
    for batch in torch.tensor(x):
        optimizer.zero_grad()
        (batch @ w).square().sum().backward()
        optimizer.step()
    np.testing.assert_allclose(weight(training, "w", WEIGHT), w.detach(), atol=1e-5)


def test_settings_can_be_specific_clipped_and_updated():
    (builder, _, loss), x = product(), random(4, 3)
    first = popart.SGD({}, [popart.ClipNormSettings.clipAllWeights(0.5)])
    first.insertSpecific("w", {"learningRate": (2.0, False)})
    training = session(builder, [], loss, first)
    run(training, {"x": x})
    gradient = 2 * x.T @ x @ WEIGHT
    expected = WEIGHT - 2 * 0.5 * gradient / np.linalg.norm(gradient)
    training.updateOptimizerFromHost(popart.ConstSGD(0.01))
    run(training, {"x": x})
    expected -= 0.01 * 2 * x.T @ x @ expected
    np.testing.assert_allclose(weight(training, "w", WEIGHT), expected, atol=1e-5)


def test_the_host_has_its_own_weights_and_saves_them(tmp_path):
    (builder, y, loss), x = product(), random(4, 3)
    training = session(builder, [y], loss)
    run(training, {"x": x})
    read = np.empty_like(WEIGHT)
    training.readWeights(popart.PyWeightsIO({"w": read}))
    assert np.array_equal(read, WEIGHT)
    training.modelToHost(tmp_path / "model.onnx")
    expected = x @ (WEIGHT - 0.1 * 2 * x.T @ x @ WEIGHT)
    [theirs] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x})
    np.testing.assert_allclose(theirs, expected, atol=1e-5)

    scoring = session(builder, [y])
    scoring.resetHostWeights(tmp_path / "model.onnx")
    scoring.weightsFromHost()
    np.testing.assert_allclose(run(scoring, {"x": x})[y], expected, atol=1e-5)
    scoring.writeWeights(popart.PyWeightsIO({"w": 2 * WEIGHT}))
    scoring.weightsFromHost()
    np.testing.assert_allclose(run(scoring, {"x": x})[y], 2 * x @ WEIGHT, atol=1e-5)


def test_a_file_from_pytorch_trains_as_in_pytorch(tmp_path):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(3, 3), torch.nn.LayerNorm(3), torch.nn.LayerNorm(3)]

    class Loss(torch.nn.Sequential):
        def forward(self, x):
            return (super().forward(x) - x).square().mean()

    module, x = Loss(*layers).eval(), torch.tensor(random(4, 3))
    names = {"input_names": ["x"], "output_names": ["loss"], "dynamic_shapes": [{0: "n"}]}
    torch.onnx.export(module, (x,), tmp_path / "model.onnx", **names)
    with pytest.raises(popart.popart_exception, match="inputShapeInfo"):
        session(tmp_path / "model.onnx", ["loss"])
    shapes = popart.InputShapeInfo()
    shapes.add("x", popart.TensorInfo("FLOAT", [4, 3]))
    training = session(str(tmp_path / "model.onnx"), [], "loss", inputShapeInfo=shapes)
    run(training, {"x": x.numpy()})
    module(x).backward()
    for name, it in module.named_parameters():
        expected = (it - 0.1 * it.grad).detach().numpy()
        np.testing.assert_allclose(weight(training, name, expected), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("group", "members"),
    [
        (CommGroup(CommGroupType.Consecutive, 2), [[0, 1], [2, 3]]),
        (CommGroup(CommGroupType.Orthogonal, 2), [[0, 2], [1, 3]]),
        (CommGroup(CommGroupType.Ungrouped, 0), [[0], [1], [2], [3]]),
    ],
)
def test_each_group_trains_its_own_copy(group, members):
    start, x = random(len(members), 3, 2), random(4, 4, 3, seed=1)
    builder, _, loss = product(
        start, popart.VariableSettings(group, VariableRetrievalMode.AllReplicas)
    )
    training = session(builder, ["w"], loss, userOptions=options(4))
    before = run(training, {"x": x})["w"]
    after = weight(training, "w", before)
    for w, replicas in zip(start, members, strict=True):
        rows = x[replicas].reshape(-1, 3)
        for replica in replicas:
            assert np.array_equal(before[replica], w)
            np.testing.assert_allclose(after[replica], w - 0.2 * rows.T @ rows @ w, atol=1e-5)


def test_stochastic_rounding_follows_the_seed_and_is_equal_on_all_replicas():
    updated = popart.reservedUpdatedVarPrefix() + "w"
    builder, _, loss = product(random(3, 64, dtype=np.float16), dtype="FLOAT16")
    results = []
    for seed in [1, 1, 2]:
        chosen = options(2, enableStochasticRounding=True)
        training = session(builder, [updated], loss, popart.ConstSGD(1e-4), userOptions=chosen)
        training.setRandomSeed(seed)
        first, second = run(training, {"x": random(2, 4, 3, dtype=np.float16)})[updated]
        assert np.array_equal(first, second)
        results.append(first.tobytes())
    assert results[0] == results[1] != results[2]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_array_that_is_filled_again_gives_its_new_values(dtype):
    builder = popart.Builder()
    x = builder.addInputTensor("INT32", [2], "x")
    doubled = builder.aiOnnx.add([x, x])
    scoring = session(builder, [doubled])
    values, anchors = np.zeros(2, dtype), scoring.initAnchorArrays()
    step_io = popart.PyStepIO({x: values}, anchors)
    for value in (1, 5):
        values[:] = value
        scoring.run(step_io)
        assert anchors[doubled].tolist() == [2 * value] * 2


def test_setting_the_seed_again_repeats_the_dropout_masks():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [100], "x")
    w = builder.addInitializedInputTensor(np.ones(100, np.float32))
    (kept,) = builder.aiOnnx.dropout([builder.aiOnnx.mul([x, w])], 1)
    training = session(builder, [kept], builder.aiGraphcore.l1loss([kept], 1))

    def two_masks():
        training.setRandomSeed(7)
        return [list(run(training, {x: random(100)})[kept] != 0) for _ in range(2)]

    first, second = two_masks()
    assert first != second
    assert two_masks() == [first, second]


def test_batch_norm_trains_its_statistics_only_with_more_than_one_output():
    x, ones = random(8, 3) + 2, np.ones(3, np.float32)
    for outputs, mean, y_mean in [(1, ones, (x.mean(0) - 1) + 1), (5, 0.9 + 0.1 * x.mean(0), ones)]:
        builder = popart.Builder()
        names = [builder.addInputTensor("FLOAT", [8, 3], "x")]
        names += [builder.addInitializedInputTensor(ones, it) for it in ["s", "b", "mean", "var"]]
        y, *_ = builder.aiOnnx.batchnormalization(names, outputs)
        training = session(builder, [y], builder.aiGraphcore.l1loss([y], 1))
        np.testing.assert_allclose(run(training, {"x": x})[y].mean(0), y_mean, atol=1e-4)
        np.testing.assert_allclose(weight(training, "mean", ones), mean, atol=1e-6)


def ipus_of_layers(mode, ipus, placements=(0, 0, 0, 0)):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT16", [1, 8])
    for ipu in placements:
        with builder.virtualGraph(ipu):
            x = builder.aiOnnx.matmul([x, builder.addInitializedInputTensor(np.eye(8, dtype="f2"))])
    scoring = session(builder, [x], ipus=ipus, userOptions=options(virtualGraphMode=mode))
    ir = json.loads(scoring._serializeIr(popart.IrSerializationFormat.JSON))
    return [op["attributes"]["__ipu_number"] for op in ir["maingraph"]]


def test_virtual_graphs_are_placed_by_hand_or_split_evenly():
    modes = popart.VirtualGraphMode
    assert ipus_of_layers(modes.Auto, 2) == [0, 0, 1, 1]
    assert ipus_of_layers(modes.Manual, 2, [0, 1, 1, 1]) == [0, 1, 1, 1]
    assert ipus_of_layers(modes.Off, 2, [0, 1, 1, 1]) == [0, 0, 0, 0]
    with pytest.raises(
        popart.popart_exception, match=r"^\[AutoVirtualGraph\] Couldn't find enough"
    ):
        ipus_of_layers(modes.Auto, 8)


def test_nothing_is_swallowed():
    builder, y, loss = product()
    for owner in [popart.SessionOptions(), popart.Patterns(), builder, session(builder)]:
        with pytest.raises(AttributeError):
            owner.enableReplicatedGraph = True
    scoring = session(builder, [y])
    for mistake, message in [
        (lambda: session(builder, userOptions=options(partialsTypeMatMuls="half")), "partials"),
        (
            lambda: session(builder, userOptions=popart.SessionOptions(accumulationFactor=2)),
            "False",
        ),
        (lambda: session(builder, [], y), "one float"),
        (lambda: session(builder, ["z"]), "`z`"),
        (lambda: popart.Adam({"defaultMomentum": (0.9, True)}), "defaultMomentum"),
        (lambda: popart.Patterns(["Inplace"]), "Inplace"),
        (lambda: run(scoring, {}), "missing"),
        (lambda: run(scoring, {"X": random(4, 3)}), "'X'"),
        (lambda: run(scoring, {"x": random(3, 4)}), r"shape \[4, 3\]"),
        (lambda: run(scoring, {"x": random(4, 3, dtype=float)}), "float32"),
        (lambda: scoring.run(popart.PyStepIO({}, {y: random(4)})), "initAnchorArrays"),
        (lambda: scoring.writeWeights(popart.PyWeightsIO({"w": WEIGHT.T})), r"\[3, 2\]"),
    ]:
        with pytest.raises(popart.popart_exception, match=message):
            mistake()


def test_the_manual_names_every_option_and_op():
    manual = (ROOT / "docs/popart.md").read_text()
    names = [field.name for field in dataclasses.fields(popart.SessionOptions)]
    for ops in [
        popart.Builder().aiOnnx,
        popart.Builder().aiOnnxOpset11,
        popart.Builder().aiGraphcore,
    ]:
        names += [name for name in dir(ops) if not name.startswith("_")]
    assert [name for name in names if f"`{name}" not in manual] == []


def test_other_threads_go_on_during_a_run():
    builder, y, _ = product()
    scoring, started, ran_meanwhile = session(builder, [y]), threading.Lock(), []
    io = popart.PyStepIO({"x": random(4, 3)}, scoring.initAnchorArrays())
    other = threading.Thread(target=lambda: ran_meanwhile.append(started.acquire()))
    interval = sys.getswitchinterval()
    # The interpreter now switches threads only where the GIL is given up.
    sys.setswitchinterval(1000)
    try:
        with started:
            other.start()
        for _ in range(1_000_000):
            scoring.run(io)
            if ran_meanwhile:
                break
        assert ran_meanwhile
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_the_example_has_one_hash_on_any_layout():
    script = [sys.executable, ROOT / "examples/popart_training.py", 300]
    outputs = [run_job(*launcher(instances, 4), *script) for instances in (1, 2, 3)]
    assert len({output.split("weights_sha256")[1].strip() for output in outputs}) == 1
    assert float(outputs[0].split("loss")[1].split()[0]) < np.log(10) / 2
