"""Graphcore's API and the collectives on arrays."""

import json
import os
import signal
import subprocess
import uuid

import pytest
from support import DEADLINE, attempt, launcher, program, run


def layouts(*command):
    lines = run(*command, *program("layout.py")).splitlines()
    return [json.loads(line[line.index("{") :]) for line in sorted(lines)]


def test_the_answers_without_a_launcher():
    assert layouts() == [
        {
            "isPopdistEnvSet": False,
            "getNumInstances": 1,
            "getInstanceIndex": 0,
            "getLocalInstanceIndex": 0,
            "getNumTotalReplicas": 1,
            "getNumLocalReplicas": 1,
            "getReplicaIndexOffset": 0,
            "getNumIpusPerReplica": 1,
            "isUniformReplicasPerInstance": True,
            "getDeviceId": 0,
            "fits three IPUs": True,
        }
    ]


def test_the_answers_under_the_launcher():
    assert layouts(*launcher(2, 5), "--ipus-per-replica", 2)[1] == {
        "isPopdistEnvSet": True,
        "getNumInstances": 2,
        "getInstanceIndex": 1,
        "getLocalInstanceIndex": 1,
        "getNumTotalReplicas": 5,
        "getNumLocalReplicas": 2,
        "getReplicaIndexOffset": 3,
        "getNumIpusPerReplica": 2,
        "isUniformReplicasPerInstance": False,
        "getDeviceId": 1,
        "fits three IPUs": False,
    }


@pytest.mark.parametrize(("instances", "transport"), [(1, "auto"), (2, "tcp"), (3, "shm")])
def test_collectives(instances, transport):
    output = run(*launcher(instances, 4), "--transport", transport, *program("arrays.py"))
    assert output.count("all checks passed") == instances


def test_an_instance_that_raises_is_the_one_reported():
    finished = attempt(*launcher(3), *program("faults.py", "raise"))
    report = finished.stderr[finished.stderr.rindex("poprun-rs: ") :]
    assert finished.returncode == 1
    assert report.startswith("poprun-rs: instance 1") and "ZeroDivisionError" in report


@pytest.fixture
def pair():
    """Starts two instances with no launcher, which would otherwise end them by itself."""
    started = []

    def start(fault):
        job = {"POPDIST_NUM_INSTANCES": "2", "POPDIST_RENDEZVOUS": f"@test-{uuid.uuid4()}"}
        for index in "01":
            variables = os.environ | job | {"POPDIST_INSTANCE_INDEX": index}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            started.append(subprocess.Popen(program("faults.py", fault), env=variables, **pipes))
        assert [instance.stdout.readline() for instance in started] == ["ready\n"] * 2
        return started

    yield start
    for instance in started:
        instance.kill()
        instance.communicate(timeout=DEADLINE)


def test_a_wait_releases_the_gil_and_ends_at_ctrl_c(pair):
    waiter, _ = pair("wait")
    assert waiter.stdout.readline() == "another thread ran\n"
    waiter.send_signal(signal.SIGINT)
    assert waiter.stdout.readline().startswith("KeyboardInterrupt")


def test_a_forked_child_does_not_hide_a_death(pair):
    waiter, parent = pair("fork")
    parent.kill()
    assert waiter.stdout.readline().startswith("JobFailed: instance 1 died")


def test_a_mismatch_is_an_exception_on_every_instance(pair):
    for instance in pair("mismatch"):
        expected = "JobFailed: instances disagree: instance 0 called all_reduce(1 x f64, sum)"
        assert instance.stdout.readline().startswith(expected)
