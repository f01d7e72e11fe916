"""`dfl-dist partition`: what each client holds, without a model or any training."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from rich.table import Table

from dfl_dist.analysis.output import save_figure, show
from dfl_dist.config.flags import Parser, describe_key, user_path
from dfl_dist.config.keys import Keys
from dfl_dist.console import console
from dfl_dist.errors import InputError
from dfl_dist.store.config_file import load_config
from dfl_dist.store.folder import write_atomically
from dfl_dist.store.tables import as_csv

if TYPE_CHECKING:
    from dfl_dist.analysis.partition_stats import PartitionStats

_SHOWN_CLIENTS, _SHOWN_CLASSES = 20, 3


def main(argv: Sequence[str]) -> int:
    parser = Parser("partition", "Show what each client holds in a run with these keys. Nothing is trained.")
    meaning = "where partition.csv, .png and .pdf go (default: here)"
    parser.add_argument("--out", type=user_path, default=".", metavar="DIR", help=meaning)
    parser.add_keys(
        [*(key for key in Keys.model_fields if describe_key(key)[0] == "Data"), "clients", "task", "seed"]
    )
    options, keys = parser.parse_keys(argv)
    config = load_config(options.config, keys)

    from dfl_dist.analysis.partition_figure import draw
    from dfl_dist.analysis.partition_stats import partition_stats  # torch and matplotlib take seconds

    stats = partition_stats(config)
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"out: {options.out} cannot be a folder: {error.strerror}. Give another.") from None
    _show_clients(stats)
    show("partition", stats.description)
    show("clients", f"{len(stats.clients):,}")
    show("training samples", _spread(stats.sizes["train"]) + f"; {stats.sizes['train'].sum():,} in all")
    if stats.classes:
        show(
            "classes",
            _spread(np.count_nonzero(stats.counts, axis=1)) + f"; {len(stats.classes):,} in all",
        )
        show("class skew", f"{stats.skew:.3f} (0 if every client has the same class shares, and below 1)")
    write_atomically(options.out / "partition.csv", as_csv(stats.rows()).encode(errors="backslashreplace"))
    show("table", options.out / "partition.csv")
    save_figure(options.out / "partition", lambda: draw(stats))
    return 0


def _spread(counts: np.ndarray) -> str:
    if counts.min() == counts.max():
        return f"{counts.min():,} a client"
    return f"{counts.min():,} to {counts.max():,} a client, median {np.median(counts):,.10g}"


def _show_clients(stats: "PartitionStats") -> None:
    from dfl_dist.analysis.partition_figure import shortened

    table = Table("client", box=None, pad_edge=False)
    for name in stats.sizes:
        table.add_column(name, justify="right")
    if stats.classes:
        table.add_column(f"training samples by {stats.kind}")
    for client, name in enumerate(stats.clients[:_SHOWN_CLIENTS]):
        counts = stats.counts[client]
        held = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        words = [f"{shortened(stats.classes[place])} ({counts[place]:,})" for place in held[:_SHOWN_CLASSES]]
        words += [f"{len(held) - _SHOWN_CLASSES:,} more"] if len(held) > _SHOWN_CLASSES else []
        sizes = (f"{sizes[client]:,}" for sizes in stats.sizes.values())
        table.add_row(shortened(name), *sizes, *([", ".join(words)] if words else []))
    console.print(table)
    more = len(stats.clients) - _SHOWN_CLIENTS
    console.print(f"and {more:,} more in partition.csv\n" if more > 0 else "")
