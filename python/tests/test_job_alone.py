"""A `Job` with no launcher: its run folder, its evaluation, and the mistakes of one process."""

import itertools
import json
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from popdist.torch import Job
from popdist.torch._loop import messages
from safetensors.torch import load_file
from support import SCRIPTS, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import popdist

DATA = torch.arange(60.0).view(20, 3).sin()


def parts(rate=0.1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model, torch.optim.Adam(model.parameters(), lr=rate)


def take(step, model, optimizer):
    for batch in step:
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        step.record(loss=loss, size=len(batch))
    optimizer.step()


def train(output, epochs=1, rate=0.1, batch_size=8, **options):
    model, optimizer = parts(rate)
    job = Job(model, optimizer, output=output, **options)
    for step in job.steps(DATA, batch_size, epochs):
        take(step, model, optimizer)
        if step.ends_epoch:
            job.evaluate(DATA, lambda batch: {"first": batch[:, 0]})
    return model


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_the_folder_serves_pytorch_tensorboard_and_report(tmp_path):
    model = train(tmp_path, epochs=2)
    loaded, _ = parts()
    loaded.load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    lines = metrics(tmp_path)
    assert [(it["epoch"], it["size"], "test_first" in it) for it in lines] == [
        (epoch, size, size == 4) for epoch in (1, 2) for size in (8, 8, 4)
    ]
    events = EventAccumulator(str(tmp_path)).Reload()
    (tag,) = (it for it in events.Tags()["scalars"] if it.endswith("loss"))
    assert [it.value for it in events.Scalars(tag)] == pytest.approx([it["loss"] for it in lines])
    run(SCRIPTS / "poprun-rs", "report", tmp_path)
    assert "first" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("change", "difference"),
    [({"seed": 1}, "seed"), ({"rate": 0.2}, "optimizer's lr"), ({"batch_size": 5}, "batch size")],
)
def test_another_runs_folder_is_refused_and_kept(change, difference, tmp_path):
    train(tmp_path)
    before = metrics(tmp_path)
    with pytest.raises(popdist.Error, match=difference):
        train(tmp_path, epochs=2, **change)
    assert metrics(tmp_path) == before


def test_a_break_saves_the_step_and_the_scripts_own_values(tmp_path):
    own = {"best": math.inf, 3: (np.float32(2), {"a", "b"}), "seen": [torch.ones(2), b"\0", None]}
    model, optimizer = parts()
    job = Job(model, optimizer, output=tmp_path)
    for step in job.steps(DATA, 8, epochs=9):
        take(step, model, optimizer)
        if step.number == 2:
            job.state.update(own)
            break
    assert json.loads((tmp_path / "result.json").read_text())["steps"] == 2

    job = Job(*parts(), output=tmp_path)
    assert [step.number for step in itertools.islice(job.steps(DATA, 8), 1)] == [3]
    assert repr(job.state["seen"]) == repr(own["seen"])
    assert (job.state["best"], job.state[3]) == (own["best"], own[3])


def test_an_exception_saves_nothing_of_its_step(tmp_path):
    model, optimizer = parts()
    with pytest.raises(KeyError):
        for step in Job(model, optimizer, output=tmp_path, checkpoint_every=2).steps(DATA, 8):
            take(step, model, optimizer)
            if step.number == 3:
                raise KeyError
    assert [it.name for it in tmp_path.glob("checkpoints/*")] == ["step-000000002.safetensors"]
    resumed, whole = train(tmp_path), train(None)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_evaluation_is_exact_and_leaves_the_model_as_it_was():
    values = [1e16, 1.0, -1e16, 0.1, 3.0]
    model, _ = parts()
    model[1].eval()

    def score(batch):
        assert not model.training and not torch.is_grad_enabled()
        return {"value": batch}

    scores = Job(model).evaluate(values, score, batch_size=2)
    assert scores == {"value": float(sum(map(Fraction, values)) / 5)}
    assert [it.training for it in model.modules()] == [True, True, False, True]
    with pytest.raises(popdist.UsageError, match="one value for each sample"):
        Job(model).evaluate(values, lambda batch: {"value": batch.mean()})


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


@pytest.mark.parametrize(
    ("data", "message"),
    [(Stream(), "has no length"), (iter(DATA), "has no length"), (DataLoader(DATA), "DataLoader")],
)
def test_data_that_cannot_be_indexed_is_named(data, message):
    with pytest.raises(popdist.UsageError, match=message):
        Job(*parts()).steps(data, 4)


def test_a_model_in_ddp_is_named():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with pytest.raises(popdist.UsageError, match="wrapped in DistributedDataParallel"):
            Job(nn.parallel.DistributedDataParallel(parts()[0]))
    finally:
        torch.distributed.destroy_process_group()


def test_state_that_cannot_be_saved_is_named_before_the_first_step(tmp_path):
    job = Job(*parts(), output=tmp_path / "run")
    job.state["log"] = [object()]
    with pytest.raises(popdist.UsageError, match="job.state/log/0 cannot be saved"):
        next(iter(job.steps(DATA, 4)))
    assert not (tmp_path / "run").exists()


def test_an_update_inside_the_inner_loop_is_named():
    model, optimizer = parts()
    with pytest.raises(popdist.UsageError, match="optimizer.step.. was called while the inner"):
        for step in Job(model, optimizer).steps(DATA, 4):
            for _ in step:
                optimizer.step()


def test_a_peers_message_cannot_name_a_function():
    with pytest.raises(pickle.UnpicklingError):
        messages.decode(pickle.dumps(print))
