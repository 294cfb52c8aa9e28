"""Times training beside PyTorch, eager and compiled, and JAX, and prints Markdown.

python3 benches/training.py [mlp] [cnn] [resnet] [scaling] [memory] [accuracy]
It needs `benches/setup.sh jax optax`, and fails if a target is missed.
"""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
from harness import BENCHES, FASHION_MNIST, Command

ROUNDS = 5
# A few seconds of training for the slower side.
STEPS = {"mlp": 400, "cnn": 80, "resnet": 6}
# Our f32 speed, as a multiple of the best peer's.
TARGETS = {"mlp": 1.7, "cnn": 2.5}
DDP = BENCHES / "peers/torch_ddp.py"
# The baseline fixes one thread; this runs it unchanged with two.
WITH_TWO_THREADS = (
    "import runpy, torch; torch.set_num_threads(2); torch.set_num_threads = lambda count: None; "
    f"runpy.run_path({str(DDP)!r}, run_name='__main__')"
)
missed: list[str] = []


def ours(model: str, instances: int = 2, transport: str = "auto") -> Command:
    """64 samples for each instance, on one thread."""
    launch = ["--num-instances", str(instances), "--threads", "1", "--transport", transport]
    job = ["--model", model, "--data", str(FASHION_MNIST), "--batch-size", "64", "--json"]
    return [harness.binary(), *launch, "train", *job, "--max-steps", STEPS[model]]


def pytorch(model: str, processes: int = 2, *more: str) -> Command:
    python: Command = ["--no-python", harness.peers() / "env/bin/python", "-c", WITH_TWO_THREADS]
    options = ["--model", model, "--max-steps", str(STEPS[model]), *more]
    options += ["--channels-last"] if model == "cnn" else []
    return [*harness.torchrun(processes), *([DDP] if processes == 2 else python), *options]


def speed(command: Command) -> Callable[[], float]:
    return lambda: float(harness.result(command)["samples_per_second"])


def compare(title: str, commands: dict[str, Command]) -> dict[str, float]:
    """Prints the speeds, and gives each as a multiple of the best f32 peer's."""
    runs = harness.take_turns({name: speed(it) for name, it in commands.items()}, ROUNDS)
    speeds = {name: statistics.median(values) for name, values in runs.items()}
    best_peer = max(it for name, it in speeds.items() if not ("poprun" in name or "bf16" in name))
    rows = []
    for name, value in speeds.items():
        spread = f"{min(runs[name]):,.0f} to {max(runs[name]):,.0f}"
        rows.append([name, f"{value:,.0f}", spread, f"{value / best_peer:.2f}×"])
    harness.print_table([title, "samples/s", "range", "against the best f32 peer"], rows)
    return {name: value / best_peer for name, value in speeds.items()}


def built_in(model: str) -> None:
    jax: Command = [harness.peers() / "env/bin/python", BENCHES / "peers/jax_train.py"]
    commands = {
        "poprun-rs, 2 instances": ours(model),
        "poprun-rs, 2 instances, bf16": [*ours(model), "--precision", "bf16"],
        "PyTorch DDP, 2 processes": pytorch(model),
        "PyTorch, 2 threads": pytorch(model, 1),
        "`torch.compile`, 2 threads": pytorch(model, 1, "--compile"),
        "JAX": [*jax, "--model", model, "--max-steps", STEPS[model]],
    }
    # Without the instructions, autocast is far slower than PyTorch's own f32.
    if harness.has_bf16():
        commands["PyTorch DDP, 2 processes, bf16"] = pytorch(model, 2, "--bf16")
        commands["PyTorch, 2 threads, bf16"] = pytorch(model, 1, "--bf16")
    shares = compare(f"`{model}`, global batch 128", commands)
    full, short, *peers = (it for name, it in shares.items() if "poprun" in name or "bf16" in name)
    if full < TARGETS[model]:
        missed.append(model)
    if short < (1.4 * max(peers) if peers else 0.85 * full):
        missed.append(f"{model} in bf16")


def resnet() -> None:
    script, steps = BENCHES / "torch_resnet.py", STEPS["resnet"]
    with tempfile.TemporaryDirectory() as folder:
        harness.json_lines([harness.peers() / "env/bin/python", script, "--export", folder])
        files = ["--model", f"{folder}/resnet18.onnx", "--data", f"{folder}/images.npz"]
        job: Command = ["train", *files, "--batch-size", 32, "--max-steps", steps, "--json"]
        peer: Command = [script, "--steps", steps]
        compare(
            "ResNet-18, 64×64, 32 for each of 2 replicas",
            {
                "poprun-rs, 2 instances": [harness.binary(), "--num-instances", 2, *job],
                "PyTorch DDP, 2 processes": [*harness.torchrun(2), *peer],
                "PyTorch, 1 process, 2 threads": [*harness.torchrun(1), *peer],
            },
        )


def side_by_side(command: Command) -> float:
    """The summed speed of two jobs that share nothing but the machine."""
    with ThreadPoolExecutor(2) as pool:
        return sum(job.result() for job in [pool.submit(speed(command)) for _ in range(2)])


def scaling() -> None:
    contenders = {str(count): speed(ours("cnn", count)) for count in [1, 2]}
    contenders["2, over TCP"] = speed(ours("cnn", 2, "tcp"))
    contenders["2 separate jobs of 1"] = functools.partial(side_by_side, ours("cnn", 1))
    speeds = harness.medians(contenders, ROUNDS)
    rows = [[count, f"{it:,.0f}", f"{it / speeds['1']:.2f}×"] for count, it in speeds.items()]
    harness.print_table(["`cnn`, 64 for each instance", "samples/s", "against one"], rows)
    if speeds["2"] < 1.85 * speeds["1"]:
        missed.append("scaling")


def descendants(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(word) for path in lists for word in path.read_text().split()]
    return [found for child in children for found in [child, *descendants(child)]]


def peak_memory(command: Command) -> list[float]:
    """The most private memory and the most resident memory of any process of a job, in MiB."""
    peaks = {"RssAnon:": 0.0, "VmHWM:": 0.0}
    words, quiet = [str(word) for word in command], subprocess.DEVNULL
    with subprocess.Popen(words, env=harness.environment(), stdout=quiet, stderr=quiet) as job:
        while job.poll() is None:
            try:
                texts = [Path(f"/proc/{pid}/status").read_text() for pid in descendants(job.pid)]
            except OSError:  # A process ended meanwhile.
                continue
            for name, kib, *_ in (it.split() + [""] for text in texts for it in text.splitlines()):
                if name in peaks:
                    peaks[name] = max(peaks[name], int(kib) / 1024)
            time.sleep(0.01)
    if job.returncode != 0:
        sys.exit(f"{' '.join(words)} failed")
    return list(peaks.values())


def memory() -> None:
    rows = []
    for model in ["mlp", "cnn"]:
        own, peer = peak_memory(ours(model)), peak_memory(pytorch(model))
        figures = [f"{own[0]:.0f} ({own[1]:.0f})", f"{peer[0]:.0f} ({peer[1]:.0f})"]
        rows.append([f"`{model}`", *figures, f"{own[0] / peer[0]:.2f}×"])
    header = ["peak MiB of an instance: private (resident)", "poprun-rs", "PyTorch DDP", "ratio"]
    harness.print_table(header, rows)


def accuracy() -> None:
    job: Command = [harness.binary(), "--num-instances", 2, "--num-replicas", 4, "train", "--json"]
    half = "--model mlp --precision f16 --stochastic-rounding"
    rows = [["digits", "", f"{harness.result(job)['accuracy']:.2%}"]]
    short = [f"--model {model} --precision bf16" for model in ["mlp", "cnn"]]
    for options in ["--model mlp", short[0], half, "--model cnn", short[1]]:
        run = harness.result([*job, "--data", FASHION_MNIST, "--epochs", 3, *options.split()])
        rows.append(["Fashion-MNIST, 3 epochs", f"`{options}`", f"{run['accuracy']:.2%}"])
    harness.print_table(["data", "options", "test accuracy"], rows)


if __name__ == "__main__":
    models = {model: functools.partial(built_in, model) for model in ["mlp", "cnn"]}
    others = {part.__name__: part for part in [resnet, scaling, memory, accuracy]}
    harness.chosen_parts({**models, **others})
    sys.exit(f"missed: {'; '.join(missed)}" if missed else 0)
