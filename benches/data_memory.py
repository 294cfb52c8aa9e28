"""Measures an instance's peak private memory as a data set grows tenfold.

Run it as: python3 benches/data_memory.py target/release/poprun-rs
It needs: pip install pandas pyarrow scikit-learn
"""

import functools
import os
import random
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tables import HOUSES, houses

FEATURES = 256
SAMPLES = 10_000
HOUSE_ROWS = 300_000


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


def write_houses(extension: str, folder: Path, samples: int) -> Path:
    table, file = houses(samples, seed=0), folder / f"houses.{extension}"
    if extension == "csv":
        table.to_csv(file)
    elif extension == "parquet":
        table.to_parquet(file)
    else:
        table.to_json(file, orient="records", lines=True)
    return file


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


def measure(name: str, write: Callable[[Path, int], Path], samples: int, job: list[str]) -> None:
    peaks = []
    for count in [samples, 10 * samples]:
        with tempfile.TemporaryDirectory() as folder:
            data = write(Path(folder), count)
            peaks.append(peak_mib([os.path.abspath(sys.argv[1]), *job, "--data", str(data)]))
    print(f"| {name} | {samples:,} | {peaks[0]:.1f} | {peaks[1]:.1f} |", flush=True)


def main() -> None:
    print("| data | rows | peak private MiB | with ten times the rows |\n|---|---|---|---|")
    for name, write in [("npy", write_npy), ("csv", write_csv)]:
        measure(f"{FEATURES} numbers, {name}", write, SAMPLES, ["evaluate", "--model", "mlp"])
    job = ["train", "--max-steps", "100", *HOUSES]
    for extension in ["csv", "parquet", "jsonl"]:
        write_table = functools.partial(write_houses, extension)
        measure(f"house prices, {extension}", write_table, HOUSE_ROWS, job)


if __name__ == "__main__":
    main()
