"""Reads tables beside pandas, and fits one beside scikit-learn. It fails if a target is missed.

python3 benches/tables.py [reading] [accuracy]
It needs: pip install pandas pyarrow scikit-learn
"""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import harness
import numpy as np
import pandas as pd
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import root_mean_squared_error
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

ROWS, ROUNDS, SEEDS = 1_000_000, 5, 3
HOUSES = ["--label", "price", "--task", "regression", "--standardize"]
missed: list[str] = []


def houses(rows: int, seed: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    city = random.integers(0, 12, rows)
    columns = {
        "area": random.lognormal(4.6, 0.4, rows).round(1),
        "rooms": random.integers(1, 8, rows),
        "age": random.integers(0, 100, rows),
        "distance": random.exponential(6, rows).round(2),
        "garden": random.random(rows) < 0.4,
    }
    table = pd.DataFrame({"city": [f"City {index}" for index in city], **columns})
    value = table.area * (2000 + 400 * city) * np.exp(-table.distance / 30 - table.age / 400)
    value += 6000 * table.rooms + 30_000 * table.garden
    table["price"] = (value * random.lognormal(0, 0.08, rows)).round(-2).astype(int)
    for column in ["city", "age", "distance"]:
        table[column] = table[column].mask(random.random(rows) < 0.05)
    return table


def numbers(digits: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(ROWS, 10)).round(digits)).add_prefix("x")
    return table.assign(label=random.integers(0, 10, ROWS))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def read_in_turns(
    title: str, file: Path, options: list[str], read: Callable[[Path], object]
) -> list[str]:
    """Ours is a whole job that takes no step, and pandas' the call alone. Both use every core."""
    job = [str(harness.binary()), "train", "--max-steps", "0", *options]
    run = functools.partial(
        subprocess.run, [*job, "--data", str(file)], check=True, capture_output=True
    )
    contenders = {"ours": lambda: seconds(run), "pandas": lambda: seconds(lambda: read(file))}
    ours, pandas = harness.medians(contenders, ROUNDS).values()
    if file.suffix == ".csv" and ours > pandas:
        missed.append(title)
    size = f"{file.stat().st_size / 1e6:.0f}"
    return [title, size, f"{ours:.2f}", f"{pandas:.2f}", f"{pandas / ours:.2f}×"]


def reading() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        csv, parquet = Path(folder, "table.csv"), Path(folder, "table.parquet")
        for digits in [4, 15]:
            numbers(digits).to_csv(csv, index=False)
            rows.append(read_in_turns(f"CSV, 10 numbers of {digits} places", csv, [], pd.read_csv))
        table = houses(ROWS, seed=0)
        table.to_csv(csv, index=False)
        rows.append(read_in_turns("CSV, house prices", csv, HOUSES, pd.read_csv))
        table.to_parquet(parquet)
        rows.append(read_in_turns("Parquet, house prices", parquet, HOUSES, pd.read_parquet))
        lines = Path(folder, "table.jsonl")
        table.to_json(lines, orient="records", lines=True)
        read_lines = functools.partial(pd.read_json, lines=True)
        rows.append(read_in_turns("JSON Lines, house prices", lines, HOUSES, read_lines))
    harness.print_table(["a million rows", "MB", "poprun-rs, s", "pandas, s", "speed"], rows)


def scikit_learn_error(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> float:
    quantities = ["area", "rooms", "age", "distance", "garden"]
    columns = make_column_transformer(
        (OneHotEncoder(sparse_output=False), ["city"]),
        (make_pipeline(SimpleImputer(), StandardScaler()), quantities),
    )
    network = make_pipeline(columns, MLPRegressor(max_iter=1000, random_state=seed))
    model = TransformedTargetRegressor(network, transformer=StandardScaler())
    return float(root_mean_squared_error(test.price, model.fit(train, train.price).predict(test)))


def accuracy() -> None:
    train, test = houses(5000, seed=1), houses(5000, seed=2)
    with tempfile.TemporaryDirectory() as folder:
        train.to_csv(f"{folder}/train.csv", index=False)
        test.to_csv(f"{folder}/test.csv", index=False)
        job = [str(harness.binary()), "train", "--json", "--data", folder, *HOUSES, "--seed"]
        ours = [harness.result([*job, seed])["test_loss"] ** 0.5 for seed in range(SEEDS)]
    theirs = [scikit_learn_error(train, test, seed) for seed in range(SEEDS)]
    rows = [
        [name, f"{statistics.median(runs):,.0f}", f"{min(runs):,.0f} to {max(runs):,.0f}"]
        for name, runs in {"poprun-rs": ours, "`MLPRegressor`": theirs}.items()
    ]
    harness.print_table(["house prices", "root mean squared error", "range"], rows)
    if statistics.median(ours) > 1.1 * statistics.median(theirs):
        missed.append("the error on house prices")


if __name__ == "__main__":
    harness.chosen_parts({"reading": reading, "accuracy": accuracy})
    sys.exit(f"missed: {'; '.join(missed)}" if missed else 0)
