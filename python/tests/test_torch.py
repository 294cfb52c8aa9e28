"""The torch.distributed backend, and the examples."""

import json
import os
import sys

import pytest
from support import ROOT, attempt, launcher, program, run

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]


@pytest.mark.parametrize(
    ("command", "ranks"),
    [
        ([*launcher(3), *program("beside_gloo.py")], 3),
        ([*TORCHRUN, program("beside_gloo.py")[1]], 2),
    ],
    ids=["poprun-rs", "torchrun"],
)
def test_every_operation_gives_what_gloo_gives(command, ranks):
    assert run(*command, GLOO_SOCKET_IFNAME="lo").count("all checks passed") == ranks


def test_every_feature_gives_what_gloo_gives(tmp_path):
    command = [*launcher(2), *program("torch_features.py", tmp_path)]
    assert run(*command, GLOO_SOCKET_IFNAME="lo").count("all checks passed") == 2


def test_frameworks_train_as_on_gloo(tmp_path):
    def outcome(backend):
        output = run(*launcher(2), "--no-tags", *program("frameworks.py", backend, tmp_path))
        return json.loads(output[output.index('{"group"') :].splitlines()[0])

    ours, theirs = outcome("popdist"), outcome("gloo")
    assert ours["group"].startswith("popdist") and ours["weights"] == theirs["weights"]


def test_an_unchanged_script_gets_the_backend_in_place_of_gloo():
    script = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1), group=(group := dist.new_group()))
dist.monitored_barrier()
print(dist.get_backend(group), group.name(), int(total))
"""
    finished = attempt(*launcher(2), "--no-tags", "--replace-gloo", sys.executable, "-c", script)
    assert finished.stdout == "gloo popdist 2\n" * 2, finished.stderr
    assert finished.stderr.count("stands in for") == 1
    assert "--replace-gloo had no effect" in attempt(*launcher(2), "--replace-gloo", "true").stderr


def test_ranks_that_a_script_starts_itself(tmp_path):
    assert run(*program("forked_ranks.py", tmp_path / "store")).count("all checks passed") == 2


def test_the_replica_loop_gives_the_same_weights_on_any_layout():
    example = [sys.executable, ROOT / "examples/torch_replicas.py"]
    results = {run(*launcher(instances, 4), *example) for instances in (1, 2, 4)}
    assert len(results) == 1
    assert float(results.pop().split()[2]) > 0.9


def test_the_keras_example_counts_what_keras_counts(tmp_path):
    python, site = os.environ["KERAS_PYTHON"], tmp_path / "site"
    run(python, "-m", "pip", "install", "--no-deps", "--target", site, os.environ["POPDIST_WHEEL"])
    everything, whole_steps = run(python, program("keras_fixture.py")[1], cwd=tmp_path).split()[-2:]
    example = [python, ROOT / "examples/evaluate_keras.py", "saved_model.h5", "test.npz"]
    options = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert f"{everything} of 10000 correct" in run(*launcher(2, 3), *example, **options)
    output = run(*launcher(2, 8), *example, "--drop-remainder", **options)
    assert f"{whole_steps} of 9984 correct" in output
    assert "Steps per execution:\t39" in output
