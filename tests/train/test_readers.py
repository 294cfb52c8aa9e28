"""A run folder, as TensorBoard and Chromium read it. POPRUN_BINARY names the binary."""

import json
import os
import shutil
import subprocess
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
