"""What an installation gives."""

import json
import os
import sys
import zipfile
from importlib import metadata

import pytest
from support import ROOT, SCRIPTS, run


def test_one_typed_abi3_wheel_that_needs_no_pytorch():
    wheel = os.environ["POPDIST_WHEEL"]
    assert "-cp310-abi3-" in wheel
    assert {"popdist/py.typed", "popdist/_core.pyi"} <= set(zipfile.ZipFile(wheel).namelist())
    assert metadata.requires("poprun-rs") == ["cloudpickle>=2", "numpy>=1.24"]
    run(sys.executable, "-c", "import popdist, sys; assert 'torch' not in sys.modules")


def assert_trains(launcher, folder):
    job = ["--num-instances", 2, "train", "--epochs", 2, "--json"]
    assert json.loads(run(launcher, *job, cwd=folder).splitlines()[-1])["accuracy"] > 0.5


@pytest.mark.parametrize("name", ["poprun-rs", "poprun"])
def test_both_names_train_from_any_folder(name, tmp_path):
    assert_trains(SCRIPTS / name, tmp_path)


@pytest.mark.skipif("POPDIST_SLOW" not in os.environ, reason="a release build: set POPDIST_SLOW")
def test_installing_from_git(tmp_path, monkeypatch):
    monkeypatch.setattr("support.DEADLINE", 3600)
    run(sys.executable, "-m", "venv", tmp_path)
    run(tmp_path / "bin/pip", "install", f"git+file://{ROOT}")
    assert_trains(tmp_path / "bin/poprun", tmp_path)
    run(tmp_path / "bin/python", "-c", "import popdist; popdist.barrier()")
