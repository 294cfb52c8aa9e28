"""Starts real jobs from the installed wheel."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).with_name("programs")
SCRIPTS = Path(sys.executable).parent
DEADLINE = 300


def launcher(instances, replicas=None):
    layout = ["--num-instances", instances, "--num-replicas", replicas or instances]
    return [SCRIPTS / "poprun-rs", *layout]


def program(name, *arguments):
    return [sys.executable, PROGRAMS / name, *arguments]


def attempt(*words, cwd="/", **variables):
    return subprocess.run(
        [str(word) for word in words],
        cwd=cwd,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
        check=False,
    )


def run(*words, **options):
    """Returns the standard output of a command that must succeed."""
    finished = attempt(*words, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def processes_with(variable):
    """The live processes that have `NAME=value` in their environment."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if variable.encode() in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
    return found
