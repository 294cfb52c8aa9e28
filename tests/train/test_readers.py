"""A run folder, as TensorBoard and Chromium read it. POPRUN_BINARY names the binary."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from html.parser import HTMLParser

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

CLASSES = [
    "<img src=x onerror=document.body.remove()>",
    "</table><script>document.write(1)</script>",
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run whose last checkpoint was lost, so that some of its steps were taken twice."""
    folder = tmp_path_factory.mktemp("readers")
    rows = [f"{row % 2},{CLASSES[row % 2]}\n" for row in range(200)]
    (folder / "data.csv").write_text("x,label\n" + "".join(rows))

    def poprun(line):
        subprocess.run([os.environ["POPRUN_BINARY"], *line.split()], cwd=folder, check=True)

    train = "--num-instances 2 train --data data.csv --holdout 0.2 --batch-size 2 --output run"
    poprun(f"{train} --epochs 2 --checkpoint-every 50")
    (folder / "run/checkpoints/step-000000080.safetensors").unlink()
    poprun(f"{train} --epochs 4 --resume")
    poprun("report run")
    return folder / "run"


def test_tensorboard_reads_each_step_once(run):
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert len(records) == 160
    events = EventAccumulator(str(run), purge_orphaned_data=False).Reload()
    fields = {
        "train/loss": "loss",
        "train/learning_rate": "learning_rate",
        "test/loss": "test_loss",
        "test/accuracy": "accuracy",
    }
    for tag, field in fields.items():
        expected = [(r["step"], pytest.approx(r[field])) for r in records if field in r]
        assert expected
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected


@pytest.mark.parametrize("load_fast", ["true", "false"], ids=["data server", "Python reader"])
def test_a_running_tensorboard_follows_each_start(tmp_path, load_fast):
    def train(options):
        line = f"train --output run --checkpoint-every 10 {options}"
        subprocess.run([os.environ["POPRUN_BINARY"], *line.split()], cwd=tmp_path, check=True)

    def await_the_losses_of_the_run():
        lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
        expected = [[r["step"], pytest.approx(r["loss"])] for r in map(json.loads, lines)]
        deadline = time.monotonic() + 120
        while (shown := losses_at(address)) != expected:
            assert time.monotonic() < deadline, shown
            time.sleep(0.1)

    train("--max-steps 20")
    flags = f"--logdir run --host 127.0.0.1 --port 0 --reload_interval 1 --load_fast {load_fast}"
    command = [sys.executable, "-m", "tensorboard.main", *flags.split()]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            addresses = (re.search(r"http://127.0.0.1:\d+", line) for line in server.stderr)
            address = next(filter(None, addresses))[0]
            await_the_losses_of_the_run()
            # Steps 11 to 20 are taken again, and this time have other losses.
            (tmp_path / "run/checkpoints/step-000000020.safetensors").unlink()
            for options in [
                "--resume --max-steps 30 --learning-rate 0.01",
                "--resume --max-steps 40",
                "--overwrite --max-steps 5 --seed 1",
            ]:
                train(options)
                await_the_losses_of_the_run()
        finally:
            server.terminate()


def losses_at(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{address}/data/plugin/scalars/scalars?run=.&tag=train/loss") as reply:
            return [[step, loss] for _, step, loss in json.load(reply)]
    except urllib.error.HTTPError:
        return None


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_chromium_shows_the_charts_and_takes_names_for_text(run, tmp_path):
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={tmp_path}",
    ]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [shutil.which("chromium"), *flags, "--dump-dom", (run / "report.html").as_uri()]
    page = Page(
        subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    )
    assert (page.tags.count("svg"), page.tags.count("table")) == (4, 3)
    assert not {"script", "img"} & set(page.tags)
    assert [page.texts.count(name) for name in CLASSES] == [2, 2]
