"""Times `popdist.torch.Job` beside `torchrun --max-restarts` and torchft, on healing_script.py.

Usage: python benches/healing.py [kills] [quiet] [memory]
It needs an environment with PyTorch, torchft and this package, such as all.sh makes.
"""

import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harness import BENCHES, Command, chosen_parts, environment, medians, print_table
from recovery import wait_for

PROCESSES, KILLS, KILL_SECONDS, QUIET_SECONDS, ROUNDS = 4, 5, 15, 10, 3
# About one a second, so that torchrun has little to do again.
STEPS_PER_CHECKPOINT = 50
LAUNCHER = Path(sys.executable).with_name("poprun-rs")
TORCHRUN: Command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
# With the store that torchrun shares by default, restarted workers may dial dead peers' ports.
VARIABLES = environment() | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


class Line(NamedTuple):
    step: float
    samples: float
    time: float
    peak_kib: float


def lines_by_process(folder: Path) -> dict[int, list[Line]]:
    return {
        int(path.name.removeprefix("steps-")): [
            Line(*map(float, line.split())) for line in path.read_text().split("\n")[:-1]
        ]
        for path in folder.glob("steps-*")
    }


def new_steps(folder: Path) -> list[Line]:
    """Each step when it was first finished. Doing it again is of no use."""
    lines = itertools.chain.from_iterable(lines_by_process(folder).values())
    first: dict[float, Line] = {}
    for line in sorted(lines, key=lambda line: line.time):
        first.setdefault(line.step, line)
    return [*first.values()]


def at_work(folder: Path, count: int) -> list[int] | None:
    """The processes that finished a step in the last second, oldest first, if `count` or more."""
    paths = [it for it in folder.glob("steps-*") if it.stat().st_size > 0]
    recent = [it for it in paths if time.time() - it.stat().st_mtime < 1]
    pids = sorted(int(it.name.removeprefix("steps-")) for it in recent)
    return pids if len(pids) >= count else None


def script(loop: str, folder: Path, options: str = "") -> Command:
    return [BENCHES / "healing_script.py", loop, folder, *options.split()]


def ours(folder: Path, launch: str, options: str) -> Command:
    return [LAUNCHER, *launch.split(), sys.executable, *script("job", folder, options)]


def start(command: Command, **variables: str) -> subprocess.Popen[bytes]:
    words, quiet = [str(word) for word in command], subprocess.DEVNULL
    return subprocess.Popen(words, stdout=quiet, stderr=quiet, env=VARIABLES | variables)


@contextmanager
def supervised(command: Command) -> Iterator[None]:
    with start(command) as launcher:
        try:
            yield
        finally:
            launcher.terminate()


@contextmanager
def torchft(folder: Path) -> Iterator[None]:
    """It has no launcher, so a process that ends is started again from here, at once."""
    from torchft.coordination import LighthouseServer

    # Its default waits are of many seconds. These suit one host.
    lighthouse = LighthouseServer("127.0.0.1:0", 1, 100, 10, 300)
    address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"

    def group(rank: int) -> subprocess.Popen[bytes]:
        command = [sys.executable, *script("torchft", folder)]
        return start(command, RANK=str(rank), TORCHFT_LIGHTHOUSE=address)

    def keep_alive() -> None:
        while not is_over.wait(0.02):
            groups[:] = [it if it.poll() is None else group(k) for k, it in enumerate(groups)]

    groups, is_over = [group(rank) for rank in range(PROCESSES)], threading.Event()
    keeper = threading.Thread(target=keep_alive)
    keeper.start()
    try:
        yield
    finally:
        is_over.set()
        keeper.join()
        for process in groups:
            process.kill()
            process.wait()
        lighthouse.shutdown()


class Outcome(NamedTuple):
    quiet_speed: float
    speed: float
    pauses: list[float]
    later_pauses: list[float]


def endure(name: str) -> Outcome:
    """A quiet spell, the kills, and another quiet spell, all in one job."""
    with tempfile.TemporaryDirectory() as path:
        folder, options = Path(path), f"--checkpoint-every {STEPS_PER_CHECKPOINT}"
        restarts = ["--max-restarts", "99"]
        theirs = [*TORCHRUN, "--nproc-per-node", str(PROCESSES), *restarts]
        contender = {
            "Job": supervised(ours(folder, f"-n {PROCESSES} {' '.join(restarts)}", options)),
            "torchrun": supervised([*theirs, *script("ddp", folder, options)]),
            "torchft": torchft(folder),
        }[name]
        quiet_spells, kills = [], []

        def rest() -> None:
            wait_for(lambda: at_work(folder, PROCESSES))
            time.sleep(1)
            quiet_spells.append(time.time())
            time.sleep(QUIET_SECONDS)

        with contender:
            rest()
            for _ in range(KILLS):
                # A contender that is not back at work by now gets longer, and that time counts.
                victim = wait_for(lambda: at_work(folder, 1))[0]
                kills.append(time.time())
                os.kill(victim, signal.SIGKILL)
                time.sleep(KILL_SECONDS)
            kills_ended = time.time()
            rest()
        steps = new_steps(folder)

    def speed(began: float, ended: float) -> float:
        return sum(it.samples for it in steps if began <= it.time < ended) / (ended - began)

    gaps = [(a.time, b.time - a.time) for a, b in itertools.pairwise(steps)]
    usual = statistics.median(gap for _, gap in gaps)

    def longest(began: float, ended: float) -> float:
        return max((gap for at, gap in gaps if began <= at < ended), default=usual) - usual

    def around(kill: float) -> float:
        """A kill may come in the middle of an earlier stall."""
        begun = max(at for at, _ in gaps if at <= kill)
        return longest(min(begun, kill - 0.5), kill + 0.5)

    return Outcome(
        statistics.mean(speed(began, began + QUIET_SECONDS) for began in quiet_spells),
        speed(kills[0], kills_ended),
        [around(at) for at in kills],
        [longest(at + 0.5, at + KILL_SECONDS - 0.5) for at in kills],
    )


def kills() -> None:
    def spread(seconds: list[float]) -> str:
        return f"{statistics.median(seconds):.3f} ({max(seconds):.3f})"

    def row(name: str) -> list[str]:
        run = endure(name)
        speeds = [f"{run.quiet_speed:,.0f}", f"{run.speed:,.0f}"]
        kept = f"{run.speed / run.quiet_speed:.0%}"
        return [name, spread(run.pauses), spread(run.later_pauses), *speeds, kept]

    header = ["pause at a kill, s", "longest later pause, s", "quiet", "with kills", "kept"]
    print_table(["", *header], map(row, ["Job", "torchrun", "torchft"]))


def finish(command: Callable[[Path], Command]) -> list[list[Line]]:
    with tempfile.TemporaryDirectory() as folder:
        words = [str(word) for word in command(Path(folder))]
        subprocess.run(words, env=VARIABLES, check=True, capture_output=True)
        return [*lines_by_process(Path(folder)).values()]


def quiet() -> None:
    def speed(command: Callable[[Path], Command]) -> float:
        lines = finish(command)[0]
        # The first steps pick oneDNN's kernels and rebuild DDP's buckets.
        first, *rest = lines[max(2, len(lines) // 20) :]
        return sum(line.samples for line in rest) / (rest[-1].time - first.time)

    def theirs(folder: Path, options: str) -> Command:
        return [*TORCHRUN, "--nproc-per-node", 2, *script("ddp", folder, options)]

    rows = []
    for model, batch_size, steps in [("mlp", 64, 1000), ("resnet18", 32, 12)]:
        options = f"--model {model} --batch-size {batch_size} --steps {steps}"
        contenders = {
            "Job": partial(speed, partial(ours, launch="-n 2 --max-restarts 9", options=options)),
            "DDP": partial(speed, partial(theirs, options=options)),
        }
        job, ddp = medians(contenders, ROUNDS).values()
        rows.append([model, f"{job:,.0f}", f"{ddp:,.0f}", f"{job / ddp:.2f}"])
    print_table(["samples/s", "Job", "DDP on Gloo", "ratio"], rows)


def memory() -> None:
    gradient_kib = 11_181_642 * 4 / 1024
    options = "--model resnet18 --batch-size 8 --steps 8"

    def peak(command: Callable[[Path], Command]) -> float:
        return max(lines[-1].peak_kib for lines in finish(command))

    plain = peak(lambda folder: [sys.executable, *script("plain", folder, options)])
    rows = []
    for local, saves in [(1, False), (4, False), (1, True)]:
        own = options + " --checkpoint-every 2" * saves
        used = peak(partial(ours, launch=f"-n 2 --num-replicas {2 * local}", options=own))
        # A snapshot has the weights and Adam's two moments.
        allowed = local + 2 + 3 * saves
        extra = (used - plain) / gradient_kib
        rows.append([str(local), "yes" if saves else "no", f"{extra:.1f}", str(allowed)])
    print_table(["local replicas", "saves", "gradients beyond a plain loop", "allowed"], rows)


if __name__ == "__main__":
    chosen_parts({"kills": kills, "quiet": quiet, "memory": memory})
