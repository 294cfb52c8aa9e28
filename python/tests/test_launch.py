"""`popdist.launch`. The functions here are sent by value, as those of a notebook are."""

import os
import signal
import subprocess
import sys
import time

import pytest
from support import processes_with

import popdist


def test_each_instances_value_and_output_come_back(capsys):
    offset = 10

    def work(factor):
        import numpy as np

        print("hello")
        return offset + factor * popdist.getInstanceIndex(), popdist.all_reduce(np.ones(1))[0]

    assert popdist.launch(work, 2, num_instances=3) == [(10, 3), (12, 3), (14, 3)]
    assert sorted(capsys.readouterr().out.splitlines()) == [f"[{it}] hello" for it in range(3)]


def test_the_first_failure_is_raised_with_its_traceback():
    class Mine(Exception):
        pass

    def work():
        popdist.barrier()
        if popdist.getInstanceIndex() == 2:
            raise Mine("the cause")
        popdist.barrier()

    with pytest.raises(Mine, match="the cause") as raised:
        popdist.launch(work, num_instances=3)
    assert "in instance 2" in str(raised.value.__cause__)
    assert ", in work\n" in str(raised.value.__cause__)


def test_a_crash_and_bad_arguments_are_named():
    def crash():
        if popdist.getInstanceIndex() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)

    with pytest.raises(popdist.JobFailed, match="instance 1 .* killed by SIGKILL"):
        popdist.launch(crash, num_instances=2)
    with pytest.raises(popdist.UsageError, match="--num-replicas 1 is too few"):
        popdist.launch(print, num_instances=2, num_replicas=1)
    with pytest.raises(popdist.UsageError, match="cannot be sent"):
        popdist.launch(print, (it for it in ()))
    with pytest.raises(popdist.JobFailed, match="instance 0 exited without returning"):
        popdist.launch(sys.exit)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_caller_leaves_nothing(ending, tmp_path):
    script = """import popdist, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
popdist.launch(lambda: print("up") or time.sleep(600), num_instances=2)"""
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    words = [sys.executable, "-uc", script]
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=variables, cwd="/") as caller:
        assert all(b"up" in caller.stdout.readline() for _ in range(2))
        caller.send_signal(ending)
        assert caller.wait() == -ending
    for _ in range(1200 if ending == signal.SIGKILL else 0):
        if processes_with(f"TMPDIR={tmp_path}"):
            time.sleep(0.05)
    assert processes_with(f"TMPDIR={tmp_path}") == [] == [*tmp_path.iterdir()]
