"""Writes and resumes a small run where the user's run would be."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from dfl_dist import algorithms
from dfl_dist.comm.world import World
from dfl_dist.config import Config
from dfl_dist.console import without_warnings
from dfl_dist.doctor.findings import Finding
from dfl_dist.errors import RunError
from dfl_dist.store.finding import run_folder
from dfl_dist.training.run import train

_CURE = "Choose an `out` that every rank can write to, on one file system that all hosts share"


def _folder(config: Config) -> Path:
    with without_warnings():
        return run_folder(algorithms.resolve(config))


def place_of(config: Config) -> Path:
    """The nearest folder that exists on the way to the run's. A folder with files in it is never entered."""
    out = _folder(config).resolve()
    if out.is_dir() and not any(out.iterdir()):
        return out
    return next(parent for parent in out.parents if parent.exists())


def check_checkpoint(config: Config, world: World) -> Finding:
    out, place = _folder(config), place_of(config)
    if out.exists() and not (out.is_dir() and os.access(out, os.W_OK)):
        raise RunError(f"{out} is no folder that this user can write to. {_CURE}")
    with ExitStack() as held:
        name = ""
        if world.is_first:
            try:
                name = held.enter_context(tempfile.TemporaryDirectory(prefix=".dfl-dist-doctor-", dir=place))
            except OSError as error:
                raise RunError(f"cannot write in {place}: {error.strerror}. {_CURE}") from None
        folder = place / world.gather(Path(name).name)[0]
        return _resume(config, world, folder)


def _resume(config: Config, world: World, folder: Path) -> Finding:
    keys: dict[str, Any] = {"algorithm": "dfedavg", "topology": "ring", "partition": "iid", "engine": "eager"}
    small = Config(
        **keys, clients=max(world.size, 4), local_steps=2, device=config.device, timeout=config.timeout
    )
    lines: list[dict[str, Any]] = []
    whole = train(small.replace(rounds=2, out=folder / "whole"))
    train(small.replace(rounds=1, out=folder / "resumed"))
    resumed = train(small.replace(rounds=2, out=folder / "resumed"), callback=lines.append)
    if world.is_first and [line["round"] for line in lines] != [2]:
        return Finding("failed", f"the checkpoint was not found again, or was damaged. {_CURE}")
    if not (whole.model and resumed.model):
        return Finding("failed", "a small run has diverged. Report this with doctor.json")
    pairs = zip(whole.model.parameters(), resumed.model.parameters(), strict=True)
    if not all(torch.allclose(one, other, atol=1e-6) for one, other in pairs):
        return Finding("failed", "a resumed run differs from an unbroken one. Report this with doctor.json")
    return Finding("ok", "a small run was saved and resumed in the run's place, and equals an unbroken one")
