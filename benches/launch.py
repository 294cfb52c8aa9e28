"""Times the launcher beside Open MPI 5's mpirun and torchrun, and prints Markdown.

python3 benches/launch.py [start] [mpi] [status] [failure] [unlaunched] [scale]
"""

import os
import resource
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import harness

INSTANCES = 8
# torchrun takes seconds where the others take milliseconds, so it runs in fewer rounds.
ROUNDS, TORCHRUN_EVERY = 45, 15
KILL_ROUNDS = 5

Launchers = dict[str, list[str]]
# Whether each target was met.
targets: dict[str, bool] = {}


def launchers() -> Launchers:
    binary, peers, count = harness.binary(), harness.peers(), str(INSTANCES)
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
    rows = []
    for name, times in samples.items():
        spread = f"{min(times) * 1e3:,.1f} to {max(times) * 1e3:,.1f}"
        ratio = f"{medians[name] / medians['poprun-rs']:,.1f}"
        rows.append([name, str(len(times)), f"{medians[name] * 1e3:,.1f}", spread, ratio])
    harness.print_table([title, "runs", "median, ms", "range, ms", "× poprun-rs"], rows)
    return medians


def start() -> None:
    title = f"start and reap {INSTANCES} × `true`"
    times = compare(title, launchers(), lambda it: time_to_finish([*it, "true"]), ROUNDS)
    for peer, factor in {"mpirun": 5, "torchrun": 100}.items():
        is_met = times[peer] >= factor * times["poprun-rs"]
        targets[f"start is {factor}× as fast as {peer}"] = is_met


def mpi() -> None:
    peers, count = harness.peers(), str(INSTANCES)
    theirs = {"ompi5": launchers()["mpirun"], "mpich": [f"{peers}/mpich/bin/mpiexec", "-n", count]}
    for name, launcher in theirs.items():
        with tempfile.TemporaryDirectory() as folder:
            hello, prefix = f"{folder}/hello", peers / name
            flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
            source = harness.BENCHES / "peers/mpi_hello.c"
            subprocess.run(["gcc", source, "-o", hello, *flags], check=True)
            lines = {"poprun-rs": launchers()["poprun-rs"], "its own launcher": launcher}
            commands = {it: [*line, hello] for it, line in lines.items()}
            times = compare(f"hello on {INSTANCES} ranks, {name}", commands, time_to_finish, 9)
        if name == "ompi5":
            is_met = times["its own launcher"] >= 1.5 * times["poprun-rs"]
            targets["an MPI hello is 1.5× as fast as under mpirun"] = is_met


def status() -> None:
    binary, count = str(harness.binary()), 64
    script = "import time; print('up'); time.sleep(600)"
    with start_job([binary, "-n", str(count), sys.executable, "-c", script]) as job:
        assert job.stdout is not None
        for _ in range(count):
            job.stdout.readline()
        times = [time_to_finish([binary, "status", "--stacks", str(job.pid)]) for _ in range(5)]
        shown = harness.result([binary, "status", "--stacks", "--json", job.pid])["instances"]
        job.terminate()
    row = [str(sum(bool(it["stacks"]) for it in shown)), f"{max(times):.2f}"]
    harness.print_table(["`status --stacks`: instances with a stack", "slowest of 5, s"], [row])
    targets["status --stacks answers within 2 s"] = max(times) <= 2 and row[0] == str(count)


def failure() -> None:
    title = f"`kill -9` one of {INSTANCES}, to the launcher's exit"
    times = compare(title, launchers(), time_from_kill_to_exit, KILL_ROUNDS)
    restarting = {name: command for name, command in launchers().items() if name != "mpirun"}
    title = f"`kill -9` one of {INSTANCES}, until all run again"
    compare(title, restarting, time_from_kill_to_restart, KILL_ROUNDS)
    targets["a failure ends the job within 100 ms"] = times["poprun-rs"] < 0.1


def time_until_peers_know(transport: str, victim: int, count: int = 4) -> float:
    """From the kill of an instance that no launcher watches, until the others have named it."""
    job = {
        "POPDIST_NUM_INSTANCES": str(count),
        "POPDIST_RENDEZVOUS": f"@{secrets.token_hex()}",
        "POPDIST_TRANSPORT": transport,
    }
    command = [str(harness.binary()), "bench", "all-reduce", "--bytes", ",".join(["1M"] * 1000)]
    instances = [
        subprocess.Popen(
            command,
            env=os.environ | job | {"POPDIST_INSTANCE_INDEX": str(index)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        for index in range(count)
    ]
    time.sleep(0.5)
    killed = time.perf_counter()
    instances[victim].kill()
    errors = b"".join(instance.communicate()[1] for instance in instances)
    seconds = time.perf_counter() - killed
    if f"instance {victim} died".encode() not in errors:
        sys.exit(f"nobody named instance {victim}: {errors.decode()}")
    return seconds


def unlaunched() -> None:
    worst = {it: max(time_until_peers_know(it, n) for n in range(4)) for it in ["tcp", "shm"]}
    rows = [[transport, f"{seconds * 1e3:,.1f}"] for transport, seconds in worst.items()]
    harness.print_table(["`kill -9` one of 4, with no launcher", "ms until all have exited"], rows)
    targets["peers name a dead instance within a second"] = max(worst.values()) < 1


def scale() -> None:
    binary, example = str(harness.binary()), str(harness.example("all_reduce"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    rows, each = [], {}
    for count in (32, 64, 128, 256):
        launcher = [binary, "--num-instances", str(count)]
        bare, whole = (
            1e3 * statistics.median(time_to_finish([*launcher, program]) for _ in range(3))
            for program in ("true", example)
        )
        each[count] = whole / count
        rows.append([str(count), f"{bare:,.0f}", f"{whole:,.0f}", f"{each[count]:.1f}"])
    header = ["instances", "`true`, ms", "start, all-reduce and exit, ms", "ms for each instance"]
    harness.print_table(header, rows)
    targets["an instance of 256 costs under twice one of 32"] = each[256] < 2 * each[32]


if __name__ == "__main__":
    parts = [start, mpi, status, failure, unlaunched, scale]
    harness.chosen_parts({part.__name__: part for part in parts})
    for target, is_met in targets.items():
        print(f"- {'met' if is_met else 'MISSED'}: {target}")
    sys.exit(0 if all(targets.values()) else 1)
