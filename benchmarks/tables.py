"""Seconds from starting `dfl-dist train` on a table of 30 columns to its first round, for n and 10 n rows."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from dfl_dist.config import Config
from dfl_dist.config.settings import select
from dfl_dist.data.sources.loading import DataSettings, load_dataset

KEYS = {"target_column": "outcome", "client_column": "site", "model": "linear"}


def write_table(path: Path, rows: int) -> None:
    """24 columns of numbers, four of them with gaps; four of categories; a client and a target."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(50, 15, (24, rows)).round(3)
    columns = {f"x{n}": pa.array(x, mask=rng.random(rows) < 0.05 * (n < 4)) for n, x in enumerate(numbers)}
    for name in ("ward", "region", "device", "payer", "site"):
        columns[name] = pa.array([f"{name} {letter}" for letter in "abcdefgh"]).take(
            rng.integers(8, size=rows)
        )
    columns["outcome"] = pa.array(numbers[0] + rng.normal(0, 15, rows) > numbers[5])
    (parquet.write_table if path.suffix == ".parquet" else csv.write_csv)(pa.table(columns), path)


def seconds_to_load(path: Path) -> float:
    settings, start = select(Config(dataset=path, **KEYS), DataSettings), time.perf_counter()
    load_dataset(settings)
    return time.perf_counter() - start


def seconds_to_train(path: Path) -> float:
    """A whole run of one round of one step, in a new process: imports, reading, a round, its evaluation and saving."""
    keys = KEYS | {
        "dataset": path,
        "rounds": 1,
        "local_steps": 1,
        "device": "cpu",
        "out": path.with_suffix(""),
    }
    flags, start = [f"--{key}={value}" for key, value in keys.items()], time.perf_counter()
    subprocess.run([sys.executable, "-m", "dfl_dist", "train", *flags], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the larger table")
    parser.add_argument("--format", choices=("csv", "parquet"), default="csv")
    arguments, times = parser.parse_args(), []
    print("| Rows | MB | Loading, s | Start to the end of a round, s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for rows in (arguments.rows // 10, arguments.rows):
            path = Path(folder, f"{rows}.{arguments.format}")
            write_table(path, rows)
            times.append((min(seconds_to_load(path) for _ in range(2)), seconds_to_train(path)))
            print(
                f"| {rows:,} | {path.stat().st_size / 1e6:,.0f} | {times[-1][0]:.2f} | {times[-1][1]:.1f} |"
            )
    print("| Ratio | | {:.1f} | {:.1f} |".format(*np.divide(times[1], times[0])))


if __name__ == "__main__":
    main()
