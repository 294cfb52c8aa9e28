"""A stock elastic DDP script, on nodes that come and go, under torchrun and under poprun-rs."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from support import DEADLINE, PROGRAMS, SCRIPTS
from test_torchrun_lines import free_port


def history(launcher, folder):
    """One node starts, a second comes and goes, and the job ends."""
    folder.mkdir()
    line = (
        f"--nnodes 1:2 --nproc-per-node 1 --rdzv-endpoint localhost:{free_port()} "
        "--rdzv-backend c10d --rdzv-id job --max-restarts 1 "
        "--rdzv-conf last_call_timeout=1,keep_alive_interval=2,start_up_time=0"
    )
    # With the store that torchrun shares by default, restarted workers may dial dead peers' ports.
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

    def node(name):
        log = cleanup.enter_context((folder / name).open("w"))
        words = [*launcher, *line.split(), PROGRAMS / "elastic_ddp.py"]
        process = subprocess.Popen(words, cwd=folder, env=variables, stdout=log, stderr=log)
        cleanup.enter_context(process)
        cleanup.callback(process.terminate)
        return process

    def starts(name):
        return re.findall(r"start \d .*", (folder / name).read_text())

    def await_starts(name, count):
        deadline = time.monotonic() + DEADLINE
        while len(starts(name)) < count:
            assert first.poll() is None and time.monotonic() < deadline, (folder / name).read_text()
            time.sleep(0.1)

    with ExitStack() as cleanup:
        first = node("first")
        await_starts("first", 1)
        second = node("second")
        await_starts("first", 2)
        await_starts("second", 1)
        second.terminate()
        await_starts("first", 3)
        (folder / "enough").touch()
        has_succeeded = [it.wait(DEADLINE) == 0 for it in (first, second)]
    return starts("first"), starts("second"), has_succeeded


def test_it_behaves_as_under_torchrun(tmp_path):
    launchers = [[sys.executable, "-m", "torch.distributed.run"], [SCRIPTS / "poprun-rs"]]
    with ThreadPoolExecutor() as pool:
        theirs, ours = pool.map(history, launchers, [tmp_path / "theirs", tmp_path / "ours"])
    assert ours == theirs
    assert [start.split()[1] for start in ours[0]] == ["1", "2", "1"]
