"""Common architectures, exported for a batch of another size by both of PyTorch's exporters,
predict as ONNX Runtime does and train as PyTorch does. POPRUN_BINARY names the binary.

POPRUN_SWEEP=1 adds exports of one sample, of a symbolic batch size, unoptimised, and at
opset 23."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
import runner
import torch
from architectures import ARCHITECTURES, SAMPLES
from test_beside_pytorch import MOMENTUM, RATE, STEPS, assert_losses_agree

pytestmark = pytest.mark.filterwarnings("ignore")

# The rows that are exported, and the exporter's options.
EXPORTS: dict[str, tuple[int, dict[str, Any]]] = {
    "default": (2, {"dynamo": True}),
    "traced": (2, {"dynamo": False}),
}
if os.environ.get("POPRUN_SWEEP"):
    EXPORTS |= {
        "one row": (1, {"dynamo": True}),
        "one row, traced": (1, {"dynamo": False}),
        "symbolic": (2, {"dynamo": True, "dynamic_shapes": ({0: "batch"},)}),
        "symbolic, traced": (2, {"dynamo": False, "dynamic_axes": {"x": {0: "batch"}}}),
        "not optimised": (2, {"dynamo": True, "optimize": False}),
        "opset 23": (2, {"dynamo": True, "opset_version": 23}),
    }


def poprun(folder: Path, line: str) -> Any:
    command = [os.environ["POPRUN_BINARY"], *line.split(), "--data", "data.npz", "--json"]
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    assert "warning" not in finished.stderr, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


def in_onnx_runtime(model: Path, x: torch.Tensor, rows: int) -> Any:
    batches = [{"x": batch.numpy()} for batch in x.split(rows)]
    return np.concatenate([runner.reference_outputs(model, batch)[0] for batch in batches])


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture(name: str, export: str, tmp_path: Path) -> None:
    if (name, export) == ("gpt-2", "not optimised"):
        pytest.skip("it splits into a sequence of tensors, which is refused")
    architecture, (rows, options) = ARCHITECTURES[name], EXPORTS[export]
    torch.manual_seed(0)
    module, x = architecture.make().eval(), architecture.inputs()
    # The default exporter drops a bias of zeros, which no trained model has.
    for parameter in module.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    y, model = architecture.labels(x), tmp_path / "model.onnx"
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    torch.onnx.export(module, (x[:rows],), model, input_names=["x"], verbose=False, **options)

    poprun(tmp_path, "predict --model model.onnx --batch-size 5 --output ours.npy")
    runner.assert_matches(np.load(tmp_path / "ours.npy"), in_onnx_runtime(model, x, rows))

    optimizer = torch.optim.SGD(module.train().parameters(), lr=RATE, momentum=MOMENTUM)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = architecture.loss(module(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 1e-3
    sgd = f"--optimizer sgd --learning-rate {RATE} --momentum {MOMENTUM}"
    train = f"train --model model.onnx {sgd} --batch-size"
    poprun(tmp_path, f"{train} {SAMPLES} --epochs {STEPS} --output run")
    assert_losses_agree(tmp_path / "run", losses)

    trained, expected = tmp_path / "run/model.onnx", module.eval()(x).detach()
    onnx.checker.check_model(trained)
    runner.assert_matches(in_onnx_runtime(trained, x, rows), expected.numpy(), share=1e-3)
    scored = poprun(tmp_path, "evaluate --model run --batch-size 4")
    assert scored["loss"] == pytest.approx(architecture.loss(expected, y).item(), abs=1e-4)

    layouts = ["--num-instances 1 --threads 2", "--num-instances 2"]
    runs = [poprun(tmp_path, f"{it} --num-replicas 2 {train} 5 --epochs 2") for it in layouts]
    assert runs[0]["weights_sha256"] == runs[1]["weights_sha256"]
