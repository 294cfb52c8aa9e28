"""Fits a cost model to measurements on this machine, and projects a step to 1,024 instances.

python3 benches/projection.py      prints Markdown, and rewrites docs/projection.svg
"""

import math
from dataclasses import dataclass

import harness
import training

SIZES = [8, 4 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20]
INSTANCES = [2**power for power in range(11)]
PARAMETERS = {"mlp": 535_818, "cnn": 421_642}
ROWS = 64
LINKS = {"10 Gbit/s": 10e9 / 8, "100 Gbit/s": 100e9 / 8}
# Assumed, since loopback has no switch.
WIRE_LATENCY = 5e-6
COLOURS = ["#0072b2", "#56b4e9", "#d55e00", "#e69f00"]


@dataclass
class Ring:
    """What one hop of the ring costs the CPU."""

    latency: float
    seconds_per_byte: float

    def all_reduce(self, size: int, instances: int, link: float | None = None) -> float:
        latency = self.latency + (WIRE_LATENCY if link else 0)
        per_byte = max(self.seconds_per_byte, 1 / link if link else 0)
        return 2 * (instances - 1) * (latency + size / instances * per_byte)


def fit_ring() -> Ring:
    """Least squares on the relative error of `seconds = 2 latency + size × seconds_per_byte`."""
    launch: harness.Command = [harness.binary(), "--num-instances", 2, "--transport", "tcp"]
    job = ["bench", "all-reduce", "--json", "--bytes", ",".join(map(str, SIZES))]
    lines = harness.json_lines([*launch, *job])
    terms = [(2 / line["seconds"], line["bytes"] / line["seconds"]) for line in lines]
    aa, ab, bb = (sum(it[i] * it[j] for it in terms) for i, j in [(0, 0), (0, 1), (1, 1)])
    a, b = (sum(it[i] for it in terms) for i in [0, 1])
    determinant = aa * bb - ab * ab
    return Ring((a * bb - b * ab) / determinant, (b * aa - a * ab) / determinant)


def step_seconds(model: str) -> dict[str, float]:
    """The measured time of a step with one instance and with two."""
    contenders = {str(n): training.speed(training.ours(model, n, "tcp")) for n in [1, 2]}
    speeds = harness.medians(contenders, training.ROUNDS)
    return {count: int(count) * ROWS / speed for count, speed in speeds.items()}


def plot(curves: dict[str, list[float]]) -> str:
    top = math.ceil(max(max(curve) for curve in curves.values()) * 1e3 / 10) * 10

    def point(index: int, milliseconds: float) -> tuple[float, float]:
        return 50 + 44 * index, 250 - 210 * milliseconds / top

    def text(x: float, y: float, words: object, anchor: str, colour: str = "#333") -> str:
        return f'<text x="{x}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = ['<rect width="640" height="300" fill="#fff"/>']
    parts.append(text(50, 22, "Projected time of a step, ms", "start"))
    parts.append(text(270, 288, "instances", "middle"))
    parts += [text(point(at, 0)[0], 268, count, "middle") for at, count in enumerate(INSTANCES)]
    for level in range(0, top + 1, top // 5):
        y = point(0, level)[1]
        parts += [f'<path d="M50 {y:.0f}h440" stroke="#ddd"/>', text(44, y + 4, level, "end")]
    for row, ((name, curve), colour) in enumerate(zip(curves.items(), COLOURS, strict=True)):
        points = " ".join("{:.0f},{:.1f}".format(*point(at, s * 1e3)) for at, s in enumerate(curve))
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        parts.append(text(505, 50 + 20 * row, name, "start", colour))
    frame = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 300" width="640"'
    return "\n".join([f'<svg {frame} font-family="sans-serif" font-size="13">', *parts, "</svg>\n"])


def main() -> None:
    ring, curves, checks = fit_ring(), {}, []
    for model, parameters in PARAMETERS.items():
        measured, size = step_seconds(model), 4 * parameters
        modelled = measured["1"] + ring.all_reduce(size, 2)
        checks.append([f"`{model}`", *(f"{s * 1e3:.1f}" for s in [*measured.values(), modelled])])
        for name, link in LINKS.items():
            steps = [measured["1"] + ring.all_reduce(size, count, link) for count in INSTANCES]
            curves[f"{model}, {name}"] = steps
    print(f"{harness.hardware()}\n")
    print(f"α = {ring.latency * 1e6:.1f} µs, β = {ring.seconds_per_byte * 1e9:.2f} ns a byte\n")
    harness.print_table(["ms a step", "1 instance", "2 instances", "2, by the model"], checks)
    shown = [INSTANCES.index(count) for count in [2, 16, 128, 1024]]
    rows = [[name, *(f"{it[at] * 1e3:.1f}" for at in shown)] for name, it in curves.items()]
    harness.print_table(["projected ms a step", *(f"{INSTANCES[at]:,}" for at in shown)], rows)
    (harness.ROOT / "docs/projection.svg").write_text(plot(curves))


if __name__ == "__main__":
    main()
