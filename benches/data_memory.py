"""Measures an instance's peak private memory in `evaluate`, as a data set grows tenfold.

Run it as: python3 benches/data_memory.py target/release/poprun-rs
"""

import os
import random
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

FEATURES = 256
SAMPLES = 10_000


def write_npy(folder: Path, samples: int) -> Path:
    def save(name: str, descr: str, shape: tuple[int, ...], block: bytes) -> None:
        header = repr({"descr": descr, "fortran_order": False, "shape": shape}).ljust(117) + "\n"
        start = b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode()
        (folder / name).write_bytes(start + block * (samples // 10))

    values = [random.random() for _ in range(10 * FEATURES)]
    save("x.npy", "<f4", (samples, FEATURES), struct.pack(f"<{len(values)}f", *values))
    save("y.npy", "<i8", (samples,), struct.pack("<10q", *range(10)))
    return folder


def write_csv(folder: Path, samples: int) -> Path:
    header = ",".join(f"x{index}" for index in range(FEATURES)) + ",label\n"
    rows = "".join(f"{random.random():.2f}," * FEATURES + f"{label}\n" for label in range(10))
    (folder / "data.csv").write_text(header + rows * (samples // 10))
    return folder / "data.csv"


def private_kib(pid: int) -> int:
    """The largest anonymous memory of this process and those below it."""
    try:
        status = Path(f"/proc/{pid}/status").read_text().splitlines()
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:
        return 0
    own = [int(line.split()[1]) for line in status if line.startswith("RssAnon")]
    return max([0, *own, *(private_kib(int(child)) for child in " ".join(lists).split())])


def peak_mib(command: list[str]) -> float:
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        while job.poll() is None:
            peak = max(peak, private_kib(job.pid))
            time.sleep(0.005)
    if job.returncode != 0:
        sys.exit(f"failed: {' '.join(command)}")
    return peak / 1024


def main() -> None:
    binary = os.path.abspath(sys.argv[1])
    writers: dict[str, Callable[[Path, int], Path]] = {"npy": write_npy, "csv": write_csv}
    print("| format | samples | peak private MiB |\n|---|---|---|")
    for name, write in writers.items():
        for samples in [SAMPLES, 10 * SAMPLES]:
            with tempfile.TemporaryDirectory() as folder:
                data = write(Path(folder), samples)
                peak = peak_mib([binary, "evaluate", "--model", "mlp", "--data", str(data)])
            print(f"| {name} | {samples:,} | {peak:.1f} |")


if __name__ == "__main__":
    main()
