"""Writes table_fixtures/ with pandas, Polars and Hugging Face's datasets, at their defaults.

scikit-learn gives the expected columns and the score to match.
It needs: pip install pandas polars pyarrow datasets scikit-learn
"""

import datetime
import json
import shutil
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import mean_squared_error
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

FIXTURES = Path(__file__).parent / "table_fixtures"
PRICE_BY_AREA = {"Lyon": 4100, "Malmö": 3300, "Porto": 2600, "San José, CA": 7000, "Graz": 3700}


def houses(rows: int, seed: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    area = random.uniform(35, 220, rows).round(1)
    city = random.choice(list(PRICE_BY_AREA), rows)
    garden = random.random(rows) < 0.4
    age = random.integers(0, 90, rows)
    price = area * [PRICE_BY_AREA[name] for name in city] * (1 - age / 300) + 40_000 * garden
    price = (price + random.normal(0, 30_000, rows)).round(-2).astype(int)
    table = pd.DataFrame({"area": area, "city": city, "garden": garden, "age": age, "price": price})
    for column in ["city", "age"]:
        table[column] = table[column].mask(random.random(rows) < 0.06)
    return table


def save_in_every_way(table: pd.DataFrame) -> None:
    # A filtered or shuffled frame has an index that pandas stores as a column.
    table = table.set_axis(np.random.default_rng(0).permutation(len(table)))
    table.to_csv(FIXTURES / "pandas.csv")
    table.to_parquet(FIXTURES / "pandas.parquet")
    table.to_json(FIXTURES / "pandas.jsonl", orient="records", lines=True)
    frame = pl.from_pandas(table)
    frame.write_csv(FIXTURES / "polars.csv")
    frame.write_parquet(FIXTURES / "polars.parquet")
    frame.write_ndjson(FIXTURES / "polars.ndjson")
    data_set = datasets.Dataset.from_pandas(table, preserve_index=False)
    data_set.to_json(FIXTURES / "datasets.json")
    for index in range(2):
        shard = data_set.shard(2, index, contiguous=True)
        shard.to_parquet(FIXTURES / f"shards/train-0000{index}-of-00002.parquet")


def prepare_and_fit(train: pd.DataFrame, test: pd.DataFrame) -> None:
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    categories = make_pipeline(
        SimpleImputer(strategy="constant", fill_value=""),
        OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    columns = make_column_transformer(
        (numbers, ["area"]), (categories, ["city"]), (numbers, ["garden", "age"])
    )
    x_train, x_test = columns.fit_transform(train), columns.transform(test)
    y_test = StandardScaler().fit(train[["price"]]).transform(test[["price"]])
    np.savez_compressed(FIXTURES / "prepared.npz", x=np.float32(x_test), y=np.float32(y_test))
    errors = []
    for seed in range(5):
        network = MLPRegressor(max_iter=2000, random_state=seed)
        model = TransformedTargetRegressor(network, transformer=StandardScaler())
        predicted = model.fit(x_train, train["price"]).predict(x_test)
        errors.append(mean_squared_error(test["price"], predicted) ** 0.5)
    (FIXTURES / "scikit_learn.json").write_text(json.dumps({"rmse": np.median(errors)}) + "\n")


def parquet_types() -> None:
    required = pa.field("label", pa.int8(), nullable=False)
    table = pa.table(
        {
            "tags": [[1], [], [2, 3]],
            "u32": pa.array([4_000_000_000, 1, 2], pa.uint32()),
            "u64": pa.array([2**63, 1, 2], pa.uint64()),
            "point": [{"x": 1, "y": 2}] * 3,
            "half": np.array([0.5, -2, np.nan], np.float16),
            "single": np.array([0.25, 1, 2], np.float32),
            "money": [Decimal("-12.50"), Decimal("300.25"), Decimal("0.00")],
            "kind": pa.array(["b", "a", "b"]).dictionary_encode(),
            "flag": [True, None, False],
            "nothing": pa.nulls(3),
            "when": [datetime.datetime(2020, 1, day) for day in [1, 2, 3]],
            "picture": [b"\xff\xd8"] * 3,
        }
    ).append_column(required, pa.array([0, 1, 0], pa.int8()))
    unusual = {"compression": "gzip", "data_page_version": "2.0", "row_group_size": 2}
    pq.write_table(table, FIXTURES / "types.parquet", store_schema=False, **unusual)
    pq.write_table(table.select(["u32", "label"]), FIXTURES / "lz4.parquet", compression="lz4")


if __name__ == "__main__":
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    train, test = houses(400, seed=1), houses(300, seed=2)
    save_in_every_way(train)
    test.to_csv(FIXTURES / "test.csv", index=False)
    prepare_and_fit(train, test)
    parquet_types()
