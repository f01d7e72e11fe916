"""The picture of `dfl-dist topology`: the graph, its mixing matrix, and how fast it mixes."""

import networkx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.sparse import csr_array

from dfl_dist.analysis import consensus
from dfl_dist.report.drawing import COLOURS, add_heading, grid
from dfl_dist.topology import Topology, graphs
from dfl_dist.topology.weights import links

_MAX_NODES, _MAX_LINKS = 400, 25_000  # A larger graph would be illegible, and is not drawn.
_PIXELS = 200
_CURVE_POINTS = 24


def draw(topology: Topology, target: float) -> Figure:
    cycle = topology.intact(1)
    legible = topology.clients <= _MAX_NODES and sum(step.nnz for step in cycle) <= _MAX_LINKS
    figure, axes = grid(2 + legible, (2.3, 2.3), (1.0, 0))
    if legible:
        _graph(axes[0], topology, cycle)
    _matrix(axes[-2], cycle)
    _decay(axes[-1], topology, target)
    add_heading(figure, f"{topology.label()}, {topology.clients:,} clients")
    return figure


def _positions(topology: Topology, matrix: csr_array) -> np.ndarray:
    ids = np.arange(topology.clients)
    if not topology.built_in:
        layout = networkx.kamada_kawai_layout(networkx.from_scipy_sparse_array(matrix), weight=None)
        return np.array(list(layout.values()))
    rows, columns = graphs.torus_sides(topology.clients)
    if topology.name == "grid" and rows > 1:
        return np.column_stack([ids % columns, -(ids // columns)]).astype(float)
    angles = 2 * np.pi * ids / topology.clients
    return np.column_stack([np.sin(angles), np.cos(angles)])


def _graph(axes: Axes, topology: Topology, cycle: list[csr_array]) -> None:
    positions = _positions(topology, cycle[0])
    count = sum(step.nnz for step in cycle)
    for phase, step in enumerate(cycle):
        readers, senders, _ = links(step)
        ends = positions[np.column_stack([readers, senders])]
        if topology.built_in and topology.name == "grid":  # an edge that wraps around is a stub on each side
            across = ends[:, 1] - ends[:, 0]
            wraps = np.abs(across).max(axis=1) > 2 - 1e-9
            ends[wraps, 1] = ends[wraps, 0] - np.sign(across[wraps]) / 2
        width = float(np.clip(16 / np.sqrt(count), 0.15, 1.2))
        colour = COLOURS[phase % len(COLOURS)]
        axes.add_collection(LineCollection(list(ends), colors=colour, linewidths=width, alpha=0.5))
    x, y = positions.T
    axes.scatter(x, y, s=min(40, 700 / topology.clients), color="#222222", linewidths=0, zorder=2)
    axes.set_title(
        "Links" + (" in round 1" if topology.drawn else (", coloured by step" if len(cycle) > 1 else ""))
    )
    axes.set_aspect("equal", "datalim")
    axes.set_position(axes.get_position().translated(0.03, 0))  # no colour bar stands in this gap
    axes.set_axis_off()


def _matrix(axes: Axes, cycle: list[csr_array]) -> None:
    """Draws W. A pixel that covers several entries shows the largest."""
    clients = cycle[0].shape[0]
    pixels = min(clients, _PIXELS)
    image = np.zeros((pixels, pixels))
    for step in cycle:
        entries = step.tocoo()
        where = tuple(ids.astype(np.int64) * pixels // clients for ids in (entries.row, entries.col))
        np.maximum.at(image, where, entries.data)
    edge = clients - 0.5
    shown = axes.imshow(
        np.ma.masked_equal(image, 0),
        cmap="viridis_r",
        vmin=0,
        interpolation="none",
        extent=(-0.5, edge, edge, -0.5),
    )
    axes.figure.colorbar(shown, cax=axes.inset_axes((1.03, 0, 0.04, 1)), ticks=MaxNLocator(4))
    axes.set(
        title="Weights $w_{ij}$" + (", all steps" if len(cycle) > 1 else ""),
        xlabel="Sender $j$",
        ylabel="Reader $i$",
    )
    axes.spines[:].set_visible(True)
    axes.locator_params(integer=True, nbins=5)


def _decay(axes: Axes, topology: Topology, target: float) -> None:
    chebyshev = topology.config.chebyshev
    needed = consensus.steps_needed(topology, target, chebyshev) or 0
    last = max(needed + needed // 4, topology.steps + 1, 8)
    steps = np.union1d(np.linspace(1, last, _CURVE_POINTS).round().astype(int), [topology.steps]).tolist()
    floor = target / 100
    for accelerated in (False, True) if chebyshev else (False,):
        left = []
        for count in steps:
            if (share := consensus.disagreement(topology, count, accelerated)) is None:
                break
            left.append(max(share, floor / 1000))
        colour, label = COLOURS[accelerated], "Chebyshev" if accelerated else "Plain gossip"
        axes.plot([0, *steps[: len(left)]], [1, *left], color=colour, label=label)
    axes.axhline(target, color="#8C8C8C", linestyle="--", linewidth=0.8, label=f"Target {target:g}")
    axes.axvline(topology.steps, color="#222222", linestyle=":", linewidth=0.8, label=f"Q = {topology.steps}")
    axes.set(title="Disagreement left, at worst", xlabel="Gossip steps", yscale="log", ylim=(floor, 2))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(axis="y")
    axes.legend(frameon=True, edgecolor="none", framealpha=0.9)
