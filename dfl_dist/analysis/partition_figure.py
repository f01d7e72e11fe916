"""Draws a partition: each client's number of samples, above its share of each class."""

import numpy as np
from matplotlib.axis import Axis
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dfl_dist.analysis.partition_stats import PartitionStats
from dfl_dist.report.drawing import COLOURS, DOTS_PER_INCH, add_heading, literal

_NAMED_CLIENTS, _NAMED_CLASSES = 40, 100
_NAME_LENGTH = 24
_MOST_STEPS = 2000  # of the sizes' outline; a picture has no pixels for more


def draw(stats: PartitionStats) -> Figure:
    clients, classes = stats.counts.shape
    order, order_name = _order(stats)
    top, gap, bottom = 1.0, 0.15, min(max(0.2 * classes, 1.2), max(0.085 * min(classes, _NAMED_CLASSES), 4))
    width, height = min(max(0.17 * clients, 3.2), 7), top + (gap + bottom) * bool(classes)
    figure = Figure(figsize=(width, height), dpi=DOTS_PER_INCH)
    lowest = sizes = figure.add_axes((0, 1 - top / height, 1, top / height))
    edges = np.append(np.arange(0, clients, -(-clients // _MOST_STEPS)), clients)
    tallest = np.maximum.reduceat(stats.sizes["train"][order], edges[:-1])
    sizes.stairs(tallest, edges - 0.5, fill=True, color=COLOURS[0])
    sizes.set(xlim=(-0.5, clients - 0.5), ylabel="Training\nsamples")
    sizes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    if classes:
        sizes.set_xticks([])
        lowest = figure.add_axes((0, 0, 1, bottom / height))
        shares = stats.shares[order].T.astype(np.float32)
        # The root of a share keeps a small one visible.
        image = lowest.imshow(shares, "Blues", PowerNorm(0.5, 0), aspect="auto", interpolation="nearest")
        bar = figure.add_axes((1 + 0.1 / width, 0, 0.12 / width, min(bottom, 2.5) / height))
        figure.colorbar(
            image, bar, format=PercentFormatter(1), label="Share of the client's\ntraining samples"
        )
        lowest.set_ylabel(stats.kind.capitalize())
        _name(lowest.yaxis, stats.classes, _NAMED_CLASSES, fontsize=8 if classes <= 30 else 5.5)
    if clients <= _NAMED_CLIENTS:
        is_long = max(map(len, stats.clients)) > 2
        _name(lowest.xaxis, stats.clients, _NAMED_CLIENTS, rotation=90 * is_long)
    lowest.set_xlabel(order_name)
    add_heading(figure, stats.description)
    return figure


def _order(stats: PartitionStats) -> tuple[np.ndarray, str]:
    """Clients that are too many to name are sorted, or the picture would be noise."""
    count = len(stats.clients)
    if count <= _NAMED_CLIENTS:
        return np.arange(count), "Client"
    if stats.partition == "quantity" or len(stats.classes) < 2:
        return np.argsort(-stats.sizes["train"], kind="stable"), f"{count:,} clients, sorted by size"
    order = np.lexsort((-stats.shares.max(1), stats.counts.argmax(1)))
    return order, f"{count:,} clients, sorted by their commonest {stats.kind.split()[-1]}"


def _name(axis: Axis, names: list[str], most: int, **style: float) -> None:
    """Name all places, or evenly spaced ones."""
    places = range(0, len(names), -(-len(names) // most))
    axis.set_ticks(places, [literal(shortened(names[place])) for place in places], **style)  # type: ignore[arg-type]


def shortened(name: str) -> str:
    """A name as one short line, without the characters that a terminal would obey."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return (
        name if len(name) <= _NAME_LENGTH else f"{name[: _NAME_LENGTH // 2]}…{name[1 - _NAME_LENGTH // 2 :]}"
    )
