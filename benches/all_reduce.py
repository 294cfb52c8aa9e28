"""Times `bench all-reduce` beside Open MPI 5, Gloo and the machine's limits, and prints Markdown.

python3 benches/all_reduce.py [--instances 2 4] [--transport tcp shm] [--runs 3]

Each cell is the median of its runs, and the contenders take turns. Gloo has no shared memory.
"""

import argparse
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import harness
from harness import ROOT, Command

PEERS = ROOT / "benches/peers"
SIZES = [8, 256, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
NEAR_LIMIT = 1.15

Seconds = dict[int, float]


def race(commands: dict[str, Command], runs: int) -> dict[str, Seconds]:
    def timer(command: Command) -> Callable[[], Seconds]:
        return lambda: {int(it["bytes"]): it["seconds"] for it in harness.json_lines(command)}

    turns = harness.take_turns({name: timer(it) for name, it in commands.items()}, runs)
    return {
        name: {size: statistics.median(it[size] for it in timings) for size in timings[0]}
        for name, timings in turns.items()
    }


def size_name(size: int) -> str:
    units = [(1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")]
    return next(f"{size / unit:.4g} {name}" for unit, name in units if size >= unit)


def print_timings(corner: str, timings: dict[str, Seconds], footer: dict[str, list[str]]) -> None:
    sizes = list(next(iter(timings.values())))
    rows = {}
    for name, seconds in timings.items():
        micros = [seconds[size] * 1e6 for size in sizes]
        rows[name] = [f"{time:,.0f}" if time >= 100 else f"{time:.3g}" for time in micros]
    header = [corner, *map(size_name, sizes)]
    harness.print_table(header, ([name, *cells] for name, cells in (rows | footer).items()))


def target(transport: str, instances: int, size: int) -> float:
    """The most that our time may be, as a share of the faster peer's."""
    if size >= 16 << 20:
        return 0.7 if transport == "tcp" else 0.6
    if size >= 1 << 20:
        return 0.9 if transport == "tcp" else 0.8
    return 1.1 if transport == "shm" and instances == 2 and size < 1024 else 1.0


def contenders(
    binary: Path, peers: Path, limits: Path, transport: str, instances: int, sizes: list[int]
) -> dict[str, Command]:
    count, words = str(instances), [str(size) for size in sizes]
    bench = ["bench", "all-reduce", "--json", "--bytes", ",".join(words)]
    btl = "tcp,self" if transport == "tcp" else "sm,self"
    mpirun = f"--allow-run-as-root --oversubscribe -n {count} --mca pml ob1 --mca btl {btl}"
    mpirun += " --mca btl_tcp_if_include lo"
    commands: dict[str, Command] = {
        "poprun-rs": [binary, "--num-instances", count, "--transport", transport, *bench],
        "Open MPI": [peers / "ompi5/bin/mpirun", *mpirun.split(), peers / "mpi_allreduce", *words],
    }
    if transport == "shm":
        return commands | {"bare add": [limits, "add", count, *words]}
    return commands | {
        "Gloo": [*harness.torchrun(instances), PEERS / "torch_allreduce.py", "gloo", *words],
        "bare socket copy": [limits, "copy", count, *words],
    }


def report(transport: str, instances: int, timings: dict[str, Seconds]) -> None:
    ours, *peers, limit = timings.values()
    shares, verdicts = [], []
    for size, seconds in ours.items():
        share, most = (
            seconds / min(peer[size] for peer in peers),
            target(transport, instances, size),
        )
        is_near_limit = seconds <= NEAR_LIMIT * limit[size]
        verdict = "met" if share <= most else "at the limit" if is_near_limit else "**missed**"
        shares.append(f"{share:.2f}")
        verdicts.append(f"{most}: {verdict}")
    footer = {"share of the faster peer": shares, "target": verdicts}
    print_timings(f"{transport}, {instances} instances, µs", timings, footer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instances", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--transport", choices=["tcp", "shm"], nargs="+", default=["tcp", "shm"])
    parser.add_argument("--bytes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    binary, peers = harness.binary(), harness.peers()
    with tempfile.TemporaryDirectory() as folder:
        limits, source = Path(folder, "limits"), ROOT / "benches/all_reduce_limits.c"
        subprocess.run(["gcc", "-O3", "-march=native", source, "-o", limits], check=True)
        for transport in arguments.transport:
            for instances in arguments.instances:
                commands = contenders(binary, peers, limits, transport, instances, arguments.bytes)
                report(transport, instances, race(commands, arguments.runs))


if __name__ == "__main__":
    main()
