"""The same lines under torchrun and poprun-rs: the same variables, files and outcome."""

import json
import re
import socket
import sys

import pytest
from support import PROGRAMS, SCRIPTS, attempt

SCRIPT = str(PROGRAMS / "as_under_torchrun.py")
LINES = [
    "--standalone --nproc_per 2 --rol trainer SCRIPT --local ${local_rank} x${local_rank}y",
    "PET_NPROC_PER_NODE=3 PET_ROLE=a PET_MAX_RESTARTS=4 PET_MODULE=1 --role b as_under_torchrun",
    "--nproc-per-node 2 --tee 3 --role w --log-dir logs --duplicate-stderr-filters 1 SCRIPT",
    "--nproc-per-node 3 -r 0:1,1:2 -t 2:1 --log_dir logs --run-path SCRIPT",
    "CUDA_VISIBLE_DEVICES=4,7 --nproc_per 2 --virtual-local-rank --local-ranks-filter 1 SCRIPT",
    "--max-restarts 1 --rdzv-id job7 --master-port PORT --no-python PYTHON SCRIPT flaky named",
    "--log-dir logs SCRIPT record",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def outcome(launcher, line, folder):
    folder.mkdir()
    names = {"SCRIPT": SCRIPT, "PYTHON": sys.executable, "PORT": free_port()}
    variables = dict(word.split("=") for word in line.split() if "=" in word)
    words = [names.get(word, word) for word in line.split() if "=" not in word]
    finished = attempt(*launcher, *words, cwd=folder, PYTHONPATH=str(PROGRAMS), **variables)
    # Our tag is put only where torchrun has none.
    output = re.sub(r"(?m)^\[\d\] ", "", finished.stdout + finished.stderr)
    shown = sorted(re.findall(r"(?m)^(?:\[\w+\]:)?(?:out \{.*|err \d)$", output))
    files = {}
    for path in folder.glob("logs/**/*.*"):
        name = re.sub(r".*attempt_0/(\d)/", r"instance-\1.", str(path)).rpartition("/")[2]
        text = path.read_text()
        files[name] = json.loads(text)["message"]["message"] if name.endswith("json") else text
    return finished.returncode == 0, shown, "ValueError: only in the file" in output, files


@pytest.mark.parametrize("line", LINES)
def test_a_line(line, tmp_path):
    *theirs, their_files = outcome(
        [sys.executable, "-m", "torch.distributed.run"], line, tmp_path / "a"
    )
    *ours, our_files = outcome([SCRIPTS / "poprun-rs"], line, tmp_path / "b")
    assert theirs[1] and ours == theirs
    # Our --log-dir also has the streams that were not redirected.
    assert {name: our_files.get(name) for name in their_files} == their_files
    assert bool(their_files) == ("logs" in line)
