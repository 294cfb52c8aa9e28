"""What a `Job` of two instances does about a mistake or a mishap."""

import json

import pytest
from support import attempt, launcher, program


def play(scene, folder, *options):
    script = program("job_scenes.py", scene, folder)
    return attempt(*launcher(2), "--no-tags", "--max-restarts", 5, *options, *script)


def weights(folder):
    return (folder / "run/model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def quiet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quiet")
    assert play("quiet", folder).returncode == 0
    return weights(folder)


@pytest.mark.parametrize(
    ("scene", "message"),
    [
        ("other model", "instance 1 does not have the model of instance 0 (it has Linear with 8"),
        ("other data", "(it has 41 samples, not 40 samples)"),
        ("inner loop left", "the inner loop of step 4 was unfinished"),
        ("diverging", "diverged by step 3: tensor model/bias differs"),
        ("lone break", "instance 0 is in step 5, but instance 1 leaves the loop after step 4"),
        ("lone evaluation", "instance 0 is in step 5, but instance 1 evaluates 40 samples"),
    ],
)
def test_a_mistake_is_named_and_not_retried(scene, message, tmp_path):
    finished = play(scene, tmp_path)
    assert finished.returncode == 1
    assert message in finished.stderr.splitlines()[-2], finished.stderr
    assert "restart" not in finished.stderr


def test_a_step_that_kills_whoever_runs_it_ends_the_job(tmp_path):
    finished = play("deadly step", tmp_path)
    assert finished.returncode == 1
    _, verdict = finished.stderr.split("step 4 kills whoever runs it")
    assert "instance 1 " in verdict and "ValueError: a bad sample" in verdict
    assert "restart 2" not in finished.stderr


def test_a_signal_loses_no_step(quiet, tmp_path):
    stopped = play("signal", tmp_path, "--max-restarts", 0)
    assert (stopped.returncode, stopped.stdout) == (143, ""), stopped.stderr
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4, 5]
    assert "resuming from step 5" in play("quiet", tmp_path).stderr
    assert weights(tmp_path) == quiet


def test_a_newcomer_that_is_too_late_never_runs_the_rest(quiet, tmp_path):
    finished = play("late newcomer", tmp_path)
    assert (finished.returncode, weights(tmp_path)) == (0, quiet), finished.stderr
    assert "it can take part in no collective" in finished.stdout
    assert finished.stdout.count("after the loop") == 1


def test_a_newcomer_with_another_pytorch_is_told_why_it_is_refused(quiet, tmp_path):
    finished = play("other version", tmp_path)
    assert (finished.returncode, weights(tmp_path)) == (0, quiet), finished.stderr
    assert "its PyTorch version is 1.0.0" in finished.stderr


def test_a_loss_in_the_scripts_own_collective_restarts_the_job(quiet, tmp_path):
    finished = play("own collective", tmp_path)
    assert (finished.returncode, weights(tmp_path)) == (0, quiet), finished.stderr
    assert "restart 1 of 5, with 2 instances" in finished.stderr


def test_an_instance_that_stays_away_is_left_behind(quiet, tmp_path):
    finished = play("late", tmp_path, "--collective-timeout", 3, "--min-instances", 1)
    assert (finished.returncode, weights(tmp_path)) == (0, quiet), finished.stderr
    assert "instance 1 has not arrived" in finished.stderr
