"""CPU seconds to load a long table and a wide one, and each at a tenth of its size."""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from dfl_dist.data.settings import DataSettings
from dfl_dist.data.sources.loading import load_dataset


def write_table(path: Path, rows: int, columns: int) -> None:
    """A client, a target, four columns of categories, and numbers, four columns of them with gaps."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(50, 15, (columns - 6, rows)).round(3)
    table = {
        f"x{n}": pa.array(x, mask=rng.random(rows) < 0.05 if n < 4 else None) for n, x in enumerate(numbers)
    }
    for name in ("ward", "region", "device", "payer", "site"):
        table[name] = pa.array([f"{name} {letter}" for letter in "abcdefgh"]).take(rng.integers(8, size=rows))
    table["outcome"] = pa.array(numbers[0] + rng.normal(0, 15, rows) > numbers[5])
    (parquet.write_table if path.suffix == ".parquet" else csv.write_csv)(pa.table(table), path)


def seconds_to_load(path: Path) -> float:
    keys = {"target_column": "outcome", "client_column": "site"}
    settings, before = DataSettings(str(path), "", "auto", "linear", 0, {}, **keys), time.process_time()
    load_dataset(settings)
    return time.process_time() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the long table, which has 30 columns")
    parser.add_argument("--columns", type=int, default=10_000, help="of the wide table, which has 200 rows")
    parser.add_argument("--format", choices=("csv", "parquet"), default="csv")
    arguments = parser.parse_args()
    logging.getLogger("dfl_dist").setLevel(logging.ERROR)
    long = [(arguments.rows // part, 30) for part in (10, 1)]
    wide = [(200, max(arguments.columns // part, 12)) for part in (10, 1)]
    print("| Rows | Columns | MB | Loading, s | Times the line above |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for shapes in (long, wide):
            times: list[float] = []
            for rows, columns in shapes:
                write_table(path := Path(folder, f"table.{arguments.format}"), rows, columns)
                times.append(min(seconds_to_load(path) for _ in range(2)))
                ratio = f"{times[1] / times[0]:.1f}" if times[1:] else ""
                print(
                    f"| {rows:,} | {columns:,} | {path.stat().st_size / 1e6:,.0f} | {times[-1]:.2f} | {ratio} |"
                )


if __name__ == "__main__":
    main()
