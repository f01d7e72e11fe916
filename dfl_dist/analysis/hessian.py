"""Measures and draws the curvature of the training loss at a run's mean model."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dfl_dist.analysis import curvature
from dfl_dist.analysis.output import counting, save_figure, save_numbers, show
from dfl_dist.analysis.surface import LossSurface
from dfl_dist.report.drawing import COLOURS, grid

_DENSITY_STARTS = 2


def measure_hessian(surface: LossSurface, count: int, probes: int, steps: int) -> dict[str, str]:
    """Writes hessian.json, with `count` top eigenvalues, and its picture. Returns the run's row of a table."""
    samples, size = surface.train_samples(), surface.size
    show("Hessian", f"of {size:,} weights on {len(samples.y):,} samples, after round {surface.round}")
    numbers: dict[str, Any] = {"round": surface.round, "samples": len(samples.y), "parameters": size}

    with counting("Hessian-vector products") as advance:

        def product(vector: np.ndarray) -> np.ndarray:
            advance()
            return surface.hessian_product(samples, vector)

        top = curvature.top_eigenvalues(product, size, count, surface.rng("eigenvalues"))
        numbers |= {"top_eigenvalue": top[0], "top_eigenvalues": top}
        show("top eigenvalue" + ("s" if len(top) > 1 else ""), ", ".join(f"{value:.4g}" for value in top))
        numbers |= {"trace": None, "trace_standard_error": None, "density": None}
        if probes:
            trace, error = curvature.trace(product, size, probes, surface.rng("trace"))
            numbers |= {"trace": trace, "trace_standard_error": error}
            show("trace", f"{trace:.4g} ± {error:.2g} (standard error)")
        if steps:
            nodes, weights = curvature.spectral_density(
                product, size, steps, _DENSITY_STARTS, surface.rng("density")
            )
            numbers["density"] = {"nodes": nodes.tolist(), "weights": weights.tolist()}

    save_numbers(surface.folder / "hessian.json", numbers)
    if steps:
        save_figure(surface.folder / "hessian", lambda: _draw(nodes, weights, top, size))
    else:  # an earlier picture would not match the new numbers
        for suffix in ("png", "pdf"):
            (surface.folder / f"hessian.{suffix}").unlink(missing_ok=True)
    row = {"round": str(surface.round), "top eigenvalue": f"{top[0]:.4g}"}
    return row | ({"trace": f"{trace:.4g} ± {error:.2g}"} if probes else {})


def _draw(nodes: np.ndarray, weights: np.ndarray, top: list[float], size: int) -> Figure:
    figure, (axes,) = grid(1, (4.0, 2.4), (0, 0))
    low, high = nodes[0], max(nodes[-1], top[0])
    width = (high - low or 1) / 120
    points = np.linspace(low - 6 * width, high + 6 * width, 1500)
    bell = 1 / (width * np.sqrt(2 * np.pi))
    density = bell * np.exp(-0.5 * ((points[:, None] - nodes) / width) ** 2) @ weights
    floor = bell / size / 100  # far below the peak of one eigenvalue on its own
    axes.plot(points, np.maximum(density, floor / 10), color=COLOURS[0], linewidth=1.2)
    axes.fill_between(points, floor, np.maximum(density, floor), color=COLOURS[0], alpha=0.15, linewidth=0)
    label = f"Top eigenvalue{'s' if len(top) > 1 else ''}: {top[0]:.4g}" + (", …" if len(top) > 1 else "")
    axes.plot(
        top, [floor] * len(top), "^", color=COLOURS[1], markersize=5, clip_on=False, zorder=3, label=label
    )
    axes.set(xlabel="Eigenvalue of the Hessian", ylabel="Density", yscale="log", ylim=(floor, 3 * bell))
    axes.margins(x=0)
    axes.legend(loc="upper right", handletextpad=0.2)
    return figure
