"""Times the launcher beside Open MPI 5's mpirun and torchrun, and prints Markdown.

python3 benches/launch.py [start] [failure] [scale]
"""

import argparse
import os
import resource
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INSTANCES = 8
# torchrun takes seconds where the others take milliseconds, so it runs in fewer rounds.
ROUNDS, TORCHRUN_EVERY = 45, 15
KILL_ROUNDS = 5

Launchers = dict[str, list[str]]


def launchers(binary: Path, peers: Path) -> Launchers:
    count = str(INSTANCES)
    mpirun = [str(peers / "ompi5/bin/mpirun"), "--allow-run-as-root", "--oversubscribe"]
    return {
        "poprun-rs": [str(binary), "--num-instances", count],
        "mpirun": [*mpirun, "-n", count],
        "torchrun": [str(peers / "env/bin/torchrun"), "--no-python", "--nproc-per-node", count],
    }


def time_to_finish(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return time.perf_counter() - started


def start_job(command: list[str]) -> subprocess.Popen[bytes]:
    nothing = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=nothing, stdout=subprocess.PIPE, stderr=nothing)


def kill_one(job: subprocess.Popen[bytes]) -> float:
    """Waits until every instance has printed its pid, and returns the time of the kill."""
    assert job.stdout is not None
    pids = [int(job.stdout.readline().split()[-1]) for _ in range(INSTANCES)]
    time.sleep(0.1)
    killed = time.perf_counter()
    os.kill(pids[INSTANCES // 2], signal.SIGKILL)
    return killed


def time_from_kill_to_exit(launcher: list[str]) -> float:
    with start_job([*launcher, "bash", "-c", "echo $BASHPID; exec sleep 60"]) as job:
        started = kill_one(job)
        if job.wait() == 0:
            sys.exit(f"{launcher[0]} did not notice the kill")
        return time.perf_counter() - started


def time_from_kill_to_restart(launcher: list[str]) -> float:
    script = '[ "$TORCHELASTIC_RESTART_COUNT" = 0 ] && echo $BASHPID && exec sleep 60; echo again'
    with start_job([*launcher, "--max-restarts", "1", "bash", "-c", script]) as job:
        started = kill_one(job)
        assert job.stdout is not None
        if not all(b"again" in job.stdout.readline() for _ in range(INSTANCES)):
            sys.exit(f"{launcher[0]} did not restart")
        return time.perf_counter() - started


def compare(
    title: str, commands: Launchers, trial: Callable[[list[str]], float], rounds: int
) -> dict[str, float]:
    """The launchers take turns, so that a busy moment slows them all."""
    samples: dict[str, list[float]] = {name: [] for name in commands}
    for turn in range(rounds):
        for name, command in commands.items():
            if name != "torchrun" or turn % TORCHRUN_EVERY == 0:
                samples[name].append(trial(command))
    medians = {name: statistics.median(times) for name, times in samples.items()}
    print(f"| {title} | runs | median, ms | range, ms | × poprun-rs |\n|---|---|---|---|---|")
    for name, times in samples.items():
        ratio = medians[name] / medians["poprun-rs"]
        spread = f"{min(times) * 1e3:,.1f} to {max(times) * 1e3:,.1f}"
        figures = f"{medians[name] * 1e3:,.1f} | {spread} | {ratio:,.1f}"
        print(f"| {name} | {len(times)} | {figures} |")
    print()
    return medians


def start(commands: Launchers) -> dict[str, bool]:
    title = f"start and reap {INSTANCES} × `true`"
    times = compare(title, commands, lambda launcher: time_to_finish([*launcher, "true"]), ROUNDS)
    return {
        "start is 5× as fast as mpirun": times["mpirun"] >= 5 * times["poprun-rs"],
        "start is 100× as fast as torchrun": times["torchrun"] >= 100 * times["poprun-rs"],
    }


def failure(commands: Launchers) -> dict[str, bool]:
    title = f"`kill -9` one of {INSTANCES}, to the launcher's exit"
    times = compare(title, commands, time_from_kill_to_exit, KILL_ROUNDS)
    restarting = {name: command for name, command in commands.items() if name != "mpirun"}
    title = f"`kill -9` one of {INSTANCES}, until all run again"
    compare(title, restarting, time_from_kill_to_restart, KILL_ROUNDS)
    return {"a failure ends the job within 100 ms": times["poprun-rs"] < 0.1}


def scale(commands: Launchers) -> dict[str, bool]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    binary = commands["poprun-rs"][0]
    print("| instances | `true`, ms | start, all-reduce and exit, ms | ms for each instance |")
    print("|---|---|---|---|")
    each = {}
    for count in (32, 64, 128, 256):
        launcher = [binary, "--num-instances", str(count)]
        bare, whole = (
            statistics.median(time_to_finish([*launcher, program]) for _ in range(3))
            for program in ("true", str(Path(binary).parent / "examples/all_reduce"))
        )
        each[count] = whole / count
        print(f"| {count} | {bare * 1e3:,.0f} | {whole * 1e3:,.0f} | {each[count] * 1e3:.1f} |")
    print()
    return {"an instance of 256 costs under twice one of 32": each[256] < 2 * each[32]}


def main() -> None:
    parts = {"start": start, "failure": failure, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--binary", type=Path, help="time this one and build nothing")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    if args.binary is None:
        build = ["cargo", "build", "--release", "--bins", "--example", "all_reduce"]
        subprocess.run(build, cwd=ROOT, check=True)
    binary = (
        args.binary or ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/poprun-rs"
    )
    peers = os.environ.get("POPRUN_PEERS") or subprocess.check_output(
        [ROOT / "benches/setup.sh"], text=True
    )
    commands = launchers(binary.resolve(), Path(peers.strip()))

    targets: dict[str, bool] = {}
    for name, part in parts.items():
        if name in args.parts or not args.parts:
            targets |= part(commands)
    for target, is_met in targets.items():
        print(f"- {'met' if is_met else 'MISSED'}: {target}")
    sys.exit(0 if all(targets.values()) else 1)


if __name__ == "__main__":
    main()
