"""Measures and draws the loss along one and two filter-normalised directions from a run's mean model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor

from dfl_dist.analysis.output import counting, save_figure, save_numbers, show
from dfl_dist.analysis.surface import LossSurface
from dfl_dist.data.dataset import Samples
from dfl_dist.report.drawing import COLOURS, grid
from dfl_dist.report.metrics import MEASURES


def measure_landscape(surface: LossSurface, points: int, radius: float) -> None:
    """Writes landscape.json and its picture to the run's folder. `points` is odd."""
    train, test = surface.train_samples(), surface.test_samples()
    half, task = points // 2, surface.task
    offsets = (np.arange(-half, half + 1) / half * radius).tolist()
    samples = f"{len(train.y):,} training and {len(test.y):,} test samples"
    show("landscape", f"on {samples}, after round {surface.round}")

    with counting("points", points * (points + 1)) as advance:
        at = _plane(surface, advance)
        plane = np.array([[at(train, first, second) for first in offsets] for second in offsets])
        lines = {"train": plane[half], "test": np.array([at(test, first, 0) for first in offsets])}

    losses = plane[..., 0]
    show("training loss", f"{losses[half, half]:.4g} at the model, up to {losses.max():.4g} around it")
    line = {
        f"{name}_{measure}": _with_nulls(values[:, column])
        for name, values in lines.items()
        for column, measure in enumerate(("loss", task.headline))
    }
    numbers = {"round": surface.round, "samples": len(train.y), "offsets": offsets, "line": line}
    numbers |= {"task": task.name, "headline": task.headline}
    save_numbers(surface.folder / "landscape.json", numbers | {"plane": {"train_loss": _with_nulls(losses)}})
    save_figure(surface.folder / "landscape", lambda: _draw(offsets, lines, losses, task.headline))


def direction(weights: Sequence[Tensor], rng: np.random.Generator) -> list[Tensor]:
    """Gaussian, with each filter (a slice along the first axis) as long as the model's (Li et al. 2018).

    Biases and normalisation layers have no filters, and stay in place, unless the model has nothing else.
    """
    has_filters = any(weight.dim() > 1 for weight in weights)
    parts = []
    for weight in map(Tensor.detach, weights):
        filters = weight.flatten(1) if weight.dim() > 1 else weight.reshape(1, -1) * (not has_filters)
        noise = torch.from_numpy(rng.standard_normal(filters.shape)).to(filters)
        scale = filters.norm(dim=1, keepdim=True) / noise.norm(dim=1, keepdim=True)
        parts.append((noise * scale).view(weight.shape))
    return parts


def _plane(
    surface: LossSurface, advance: Callable[[], None]
) -> Callable[[Samples, float, float], tuple[float, float]]:
    weights, rng = surface.weights, surface.rng("landscape")
    centre = [weight.detach().clone() for weight in weights]
    across, up = direction(weights, rng), direction(weights, rng)

    @torch.no_grad()
    def at(samples: Samples, first: float, second: float) -> tuple[float, float]:
        for weight, start, one, other in zip(weights, centre, across, up, strict=True):
            weight.copy_(start).add_(one, alpha=first).add_(other, alpha=second)
        advance()
        return surface.evaluate(samples)

    return at


def _with_nulls(values: np.ndarray) -> Any:
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()


def _draw(offsets: list[float], lines: dict[str, np.ndarray], losses: np.ndarray, headline: str) -> Figure:
    figure, (loss, score, plane) = grid(3, (2.3, 2.3), (0.7, 0))
    word = MEASURES[headline]
    title, scale = ("Accuracy, %", 100) if headline == "accuracy" else (word[0].upper() + word[1:], 1)
    for (name, values), colour, style in zip(lines.items(), COLOURS, ("-", "--"), strict=False):
        for axes, curve in ((loss, values[:, 0]), (score, scale * values[:, 1])):
            axes.plot(offsets, curve, style, color=colour, label=name.capitalize())
            axes.grid(axis="y", visible=True)
    loss.set(title="Loss", xlabel="Direction 1")
    score.set(title=title, xlabel="Direction 1")
    if headline == "perplexity" and score.get_ylim()[1] > 100 * np.nanmin(lines["test"][:, 1]):
        score.set_yscale("log")
    loss.legend()
    plane.set(title="Training loss", xlabel="Direction 1", ylabel="Direction 2", aspect="equal")
    finite = np.ma.masked_invalid(losses)
    if finite.count() and (low := finite.min()) < (high := finite.max()):
        # On a linear scale, a steep rim would leave the whole basin one colour.
        steep = 0 < low < high / 10
        levels = np.geomspace(low, high, 16) if steep else np.linspace(low, high, 16)
        filled = plane.contourf(
            offsets, offsets, finite, levels, cmap="viridis", norm=LogNorm() if steep else None
        )
        plane.contour(offsets, offsets, finite, levels[1:-1], colors="white", linewidths=0.4, alpha=0.6)
        bar = figure.colorbar(
            filled, cax=plane.inset_axes((1.04, 0, 0.05, 1)), ticks=levels[::3], format="{x:.3g}"
        )
        bar.minorticks_off()
    plane.plot(0, 0, "+", color=COLOURS[1])
    plane.spines[:].set_visible(True)
    for axis in (loss.xaxis, score.xaxis, plane.xaxis, plane.yaxis):
        axis.set_ticks(np.linspace(offsets[0], offsets[-1], 5))
    return figure
