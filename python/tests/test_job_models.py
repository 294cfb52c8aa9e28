"""`Job` with the models, optimizers and schedulers that people have."""

import json

import pytest
from support import launcher, program, run


def results(instances, *arguments):
    return json.loads(
        run(*launcher(instances, 4), "--no-tags", *program("job_models.py", *arguments))
    )


@pytest.fixture(scope="module")
def alone():
    return results(1)


def test_the_weights_are_those_of_plain_pytorch_on_the_whole_batch(alone):
    plain = {name: it for name, it in alone.items() if "error" in it}
    assert len(plain) > 25
    assert {name: it for name, it in plain.items() if not it["error"] < it["movement"] / 1000} == {}


def test_workers_change_no_bit(alone):
    assert alone["Workers"] == alone["DropoutAndBatchNorm"]


def test_another_layout_that_stops_and_resumes_has_the_same_bits(alone, tmp_path):
    resumed = results(3, tmp_path)
    assert resumed == {name: {"hash": it["hash"]} for name, it in alone.items()}
