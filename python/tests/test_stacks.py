"""Stacks, read from outside. POPRUN_PYTHONS may name more interpreters, with colons between."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support import PROGRAMS, SCRIPTS, attempt, launcher, program, run

PYTHONS = [sys.executable, *filter(None, os.environ.get("POPRUN_PYTHONS", "").split(":"))]


@contextmanager
def stuck(python):
    """Gives the launcher's pid, and each instance's frames as it sees them."""
    words = [*launcher(3), "sh", "-c", '"$@"; true', "sh", python, PROGRAMS / "stuck.py"]
    with subprocess.Popen([*map(str, words)], stdout=subprocess.PIPE, text=True) as job:
        try:
            lines = sorted(job.stdout.readline() for _ in range(3))
            yield job.pid, [json.loads(line.partition(" ")[2]) for line in lines]
            assert job.poll() is None
        finally:
            job.terminate()


@pytest.mark.parametrize("python", PYTHONS)
def test_the_frames_are_those_that_python_sees(python):
    with stuck(python) as (pid, frames):
        status = json.loads(run(SCRIPTS / "poprun-rs", "status", "--stacks", "--json", pid))
        text = run(SCRIPTS / "poprun-rs", "status", "--stacks", pid)
    for instance, expected in zip(status["instances"], frames, strict=True):
        main, other = instance["stacks"]
        assert main == {"thread": "main", "frames": expected}
        assert (other["thread"], other["frames"][-1]["function"]) == ("other", "wait")
    headings = [line for line in text.splitlines() if line.endswith(":")]
    assert headings[:2] == ["instance 1, main thread:", "instances 0, 2, main thread:"]


@pytest.mark.parametrize(
    ("option", "arguments", "cause"),
    [
        ("--collective-timeout", ["collective"], "instance 1 has not arrived"),
        ("--output-timeout", [], "it printed nothing for 3 s"),
    ],
)
def test_a_timeouts_report_has_the_stack(option, arguments, cause):
    finished = attempt(*launcher(2), option, 3, *program("stuck.py", *arguments))
    _, report = finished.stderr.rsplit("poprun-rs: ", 1)
    assert cause in report and "instance 1, main thread:" in report and ", in größe_行" in report
