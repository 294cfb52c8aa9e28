"""Seeded faults in a real `Job`. A trial runs once.

`POPRUN_CHAOS_SEEDS=0..200 .ci/tier2/python.sh -k job_chaos` runs many.
"""

import json
import os
import random
from signal import SIGKILL, SIGSTOP

import pytest
from support import attempt, launcher, processes_with, program

STEPS, REPLICAS = 40, 4
# Seeds take these in turn.
KINDS = ["admission", "rejoin", "everyone", "sum", "evaluation", "checkpoint", "two", "leader"]
SEEDS = range(*map(int, os.environ.get("POPRUN_CHAOS_SEEDS", "0..3").split("..")))


def plan(seed):
    """The number of instances, and the faults."""
    draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    instances = draw.choice([3, 4] if kind in ("admission", "rejoin", "two") else [2, 3, 4])
    seats, step = draw.sample(range(instances), instances), draw.randint(1, 18)

    def fault(moment, seat):
        return {
            "moment": draw.choice(["", "after "] if moment != "evaluation" else [""]) + moment,
            "seat": seat,
            "step": step,
            "signal": int(draw.choice([SIGKILL, SIGKILL, SIGSTOP] if seed > 2 else [SIGKILL])),
            "delay": draw.choice([0, draw.uniform(0, 0.004)]),
        }

    if kind == "rejoin":
        return instances, [fault("sum", seats[0]), fault(kind, seats[1])]
    if kind == "admission":
        return instances, [fault("sum", seats[0]), fault(kind, draw.choice(seats))]
    if kind == "leader":
        return instances, [fault(draw.choice(["sum", "evaluation", "checkpoint"]), 0)]
    victims = {"two": seats[:2], "everyone": seats}.get(kind)
    if victims is None:
        return instances, [fault(kind, seats[0])]
    first = fault("sum", 0) | {"moment": "sum", "delay": 0}
    return instances, [first | {"seat": seat} for seat in victims]


def train(folder, instances, faults, *options, expected=None):
    script = program("job_chaos.py", folder, json.dumps(faults), expected or instances)
    words = [*launcher(instances, REPLICAS), "--no-tags", *options, *script]
    finished = attempt(*words, TRIAL=str(folder))
    assert finished.returncode == 0, finished.stderr
    assert processes_with(f"TRIAL={folder}") == []
    lines = [json.loads(it) for it in (folder / "run/metrics.jsonl").read_text().splitlines()]
    ends = [json.loads(it) for it in finished.stdout.splitlines()]
    assert all(it["scores"] == ends[0]["scores"] for it in ends)
    outcome = {
        "weights": (folder / "run/model.safetensors").read_bytes(),
        "metrics": [(it["step"], it["loss"], it.get("test_loss")) for it in lines],
        "scores": ends[0]["scores"],
    }
    return outcome, {it["pid"] for it in ends}, finished.stderr


@pytest.fixture(scope="module")
def quiet(tmp_path_factory):
    outcome, _, _ = train(tmp_path_factory.mktemp("quiet"), 1, [])
    assert [it[0] for it in outcome["metrics"]] == [*range(1, STEPS + 1)]
    return outcome


@pytest.mark.parametrize("seed", SEEDS)
def test_a_trial(seed, quiet, tmp_path):
    instances, faults = plan(seed)
    kind, draw = KINDS[seed % len(KINDS)], random.Random(-seed)
    shrinks = kind not in ("admission", "everyone") and draw.random() < 0.4
    options = ["--max-restarts", 4, "--transport", draw.choice(["tcp", "shm"])]
    options += ["--min-instances", 1] * shrinks
    # Silence is the only sign of a stopped process.
    options += ["--timeout", 4] * any(it["signal"] == SIGSTOP for it in faults)
    expected = instances - len(faults) * shrinks

    outcome, finishers, errors = train(tmp_path, instances, faults, *options, expected=expected)

    assert outcome == quiet, errors
    victims = {int(it.read_text()) for it in tmp_path.glob("struck-*")}
    assert len(victims) == len(faults) and not victims & finishers, errors
    assert len(finishers) == expected, errors
    steps = {
        int(it.name.removeprefix("steps-")): [*map(int, it.read_text().split())]
        for it in tmp_path.glob("steps-*")
    }
    assert steps.keys() == victims | finishers, "a process that was not struck has ended"
    for own in (steps[pid] for pid in finishers):
        assert own == [*range(own[0], STEPS + 1)], errors
    if kind != "everyone":
        survivors = [pid for pid in finishers if steps[pid][0] == 1]
        assert len(survivors) == instances - len({it["seat"] for it in faults}), errors
