"""What the tests of sweeps, Slurm and W&B share: tiny runs, and algorithms that wait or fail on cue."""

import json
import os
import time
from pathlib import Path

import torch
import yaml

import dfl_dist
from dfl_dist.store.folder import read_metrics, read_summary

TINY = {"clients": 4, "rounds": 3, "local_steps": 2, "topology": "ring", "precision": "fp64", "device": "cpu"}
ROUNDS_HERE = []


class Slow(dfl_dist.Algorithm):
    """Takes its time in a process that ran round 1, so that a test can stop it. A resumed run is quick."""

    def round(self, fed, state):
        ROUNDS_HERE.append(fed.round)
        if ROUNDS_HERE[0] == 1:
            time.sleep(float(os.environ.get("PAUSE", 0)))
        super().round(fed, state)


class Moody(dfl_dist.Algorithm):
    """Notes where it runs. While the file `cue` exists, its last rank fails."""

    def __init__(self, cue: str = ""):
        self.cue = cue

    def round(self, fed, state):
        if Path(self.cue).is_file() and fed.config.clients - 1 in fed.clients:
            raise RuntimeError("as cued")
        Path(fed.config.out, "threads").write_text(str(torch.get_num_threads()))
        super().round(fed, state)


SLOW, MOODY = f"{__file__}:Slow", f"{__file__}:Moody"


def write_sweep(file, method="grid", **keys):
    """A sweep of tiny runs. A list is swept, a dict is W&B's own description, anything else is fixed."""
    parameters = {
        name: value if isinstance(value, dict) else {"values" if isinstance(value, list) else "value": value}
        for name, value in (TINY | keys).items()
    }
    file.write_text(yaml.safe_dump({"method": method, "parameters": parameters}, sort_keys=False))
    return str(file)


def flags(**keys):
    return [f"--{name}={value}" for name, value in (TINY | keys).items()]


def summaries(out):
    return {file.parent: json.loads(file.read_text()) for file in sorted(out.glob("*/summary.json"))}


def assert_equals_plain_run(out, scratch, **keys):
    """The run in `out` has the model and the losses of an undisturbed run with these keys in this process."""
    plain = dfl_dist.train(dfl_dist.Config(**TINY | keys, out=scratch, overwrite=True))
    assert read_summary(out)["status"] == "finished"
    lines = read_metrics(out)
    assert [line["round"] for line in lines] == [line["round"] for line in plain.metrics]
    losses = [[line["train_loss"] for line in run] for run in (lines, plain.metrics)]
    torch.testing.assert_close(*losses, rtol=1e-9, atol=1e-12)
    torch.testing.assert_close(*map(dfl_dist.load_weights, (out, scratch)), rtol=1e-9, atol=1e-12)
