"""What the benchmarks share: the binary, the peers, running a job, and printing a table."""

import functools
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

BENCHES = Path(__file__).resolve().parent
ROOT = BENCHES.parent
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

Command = Sequence[str | int | Path]
Json = dict[str, Any]
T = TypeVar("T")
Contenders = Mapping[str, Callable[[], T]]


def build(*options: str) -> Path:
    """Builds for release, and gives the folder of the results."""
    command = ["cargo", "build", "--release", "--locked", "--quiet", *options]
    subprocess.run(command, cwd=ROOT, check=True)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"


@functools.cache
def binary() -> Path:
    """The release build, or the binary that POPRUN_BINARY names."""
    if chosen := os.environ.get("POPRUN_BINARY"):
        return Path(chosen).resolve()
    return build() / "poprun-rs"


def example(name: str) -> Path:
    return build("--example", name) / "examples" / name


@functools.cache
def peers() -> Path:
    """The folder of the peers, which are installed if they are missing."""
    return Path(subprocess.check_output([BENCHES / "setup.sh"], text=True).strip())


def torchrun(processes: int) -> list[str | int | Path]:
    return [peers() / "env/bin/torchrun", "--standalone", "--nproc-per-node", processes]


def environment() -> dict[str, str]:
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo"}


def json_lines(command: Command) -> list[Json]:
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=ROOT, env=environment(), capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")
    # A launcher may have put a tag in front.
    found = (re.fullmatch(r"(?:\[\d+\] )?(\{.*)", line) for line in done.stdout.splitlines())
    return [json.loads(match[1]) for match in found if match]


def result(command: Command) -> Json:
    """The last JSON line that `command` prints."""
    return json_lines(command)[-1]


def take_turns(contenders: Contenders[T], rounds: int) -> dict[str, tuple[T, ...]]:
    """Runs the contenders in turn, so that a slow spell of the machine hits them all."""
    table = [[measure() for measure in contenders.values()] for _ in range(rounds)]
    return dict(zip(contenders, zip(*table, strict=True), strict=True))


def medians(contenders: Contenders[float], rounds: int) -> dict[str, float]:
    return {name: statistics.median(runs) for name, runs in take_turns(contenders, rounds).items()}


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = {name.strip(): value.strip() for name, _, value in (it.partition(":") for it in lines)}
    flags = fields.get("flags", "").split()
    vectors = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "no AVX2"
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {fields.get('model name', 'an unnamed CPU')} ({vectors})"


def has_bf16() -> bool:
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def chosen_parts(parts: Mapping[str, Callable[[], None]]) -> None:
    """Runs the parts that the command line names, or all of them."""
    names = sys.argv[1:] or list(parts)
    if unknown := [name for name in names if name not in parts]:
        sys.exit(f"there is no part {unknown[0]!r}; choose from {', '.join(parts)}")
    print(f"{hardware()}\n")
    for name in names:
        parts[name]()
