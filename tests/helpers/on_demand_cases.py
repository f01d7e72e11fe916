"""Runs whose samples are read on demand, in windows so small that every client needs several."""

import os
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np

import dfl_dist
from dfl_dist.data.sources.npy_files import ArrayFile
from dfl_dist.errors import InputError
from dfl_dist.local import schedule
from dfl_dist.training.evaluation import evaluator as held_out

KEYS = {"dataset": "arrays", "model": "linear", "partition": "natural", "topology": "ring", "device": "cpu"}
KEYS |= {"rounds": 2, "local_epochs": 2, "batch_size": 4, "precision": "fp64", "lr": 0.02}
CLIENTS = np.random.default_rng(0).permutation(np.repeat(range(4), [41, 3, 18, 10]))


def write_arrays():
    x, y = np.random.default_rng(0).integers(256, size=(92, 6, 6, 3), dtype=np.uint8), np.arange(92) % 3
    os.mkdir("arrays")
    arrays = {
        "x_train": x[:72],
        "y_train": y[:72],
        "client_train": CLIENTS,
        "x_test": x[72:],
        "y_test": y[72:],
    }
    for name, array in arrays.items():
        np.save(f"arrays/{name}", array)


def small_windows():
    held = ExitStack()
    held.enter_context(patch.object(schedule, "PIECE_BYTES", 13 * 108))
    held.enter_context(patch.object(held_out, "_READ_AT_ONCE", 7 * 108))
    return held


def train(keys, callback=None):
    with small_windows():
        return dfl_dist.train(dfl_dist.Config(**KEYS | keys), callback=callback)


def rows_read(keys):
    """Trains, and leaves in a file the training samples that this rank has read once its first round was over."""
    rows, read, line = set(), ArrayFile._read, Path(keys["out"], "metrics.jsonl")

    def watched(file, wanted):
        if file.shape[0] == len(CLIENTS) and line.exists() and line.stat().st_size:
            rows.update(wanted.tolist())
        return read(file, wanted)

    with patch.object(ArrayFile, "_read", watched):
        train(keys)
    np.save(f"rows-{os.environ['RANK']}", sorted(rows))


def failure(keys, spoil):
    """The message with which a run ends whose file is spoilt after its second round."""
    try:
        train(keys, lambda metrics: metrics["round"] == 2 and spoil("arrays/x_train.npy"))
    except (InputError, dfl_dist.errors.RunError) as error:
        return str(error)


def cut_short(file):
    os.truncate(file, 300)


def overwrite(file):
    np.save(file, np.load(file) // 2)
