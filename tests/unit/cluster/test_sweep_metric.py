"""A sweep's metric must be one that its points can give."""

import json
from pathlib import Path

import pytest

import dfl_dist
from dfl_dist.cli import main


class Own(dfl_dist.Algorithm):
    """A user's algorithm, which may log any metric."""


@pytest.mark.parametrize(
    ("metric", "flags", "code", "said"),
    [
        ("val_loss", [], 2, "Set val_fraction"),
        ("test_acuracy", [], 2, "Did you mean test_accuracy?"),
        ("val_loss", ["--val_fraction=0.2"], 0, ""),
        ("mine", [f"--algorithm={__name__}:Own"], 0, "your own code must log it"),
    ],
)
def test_a_sweep_checks_its_metric_before_any_point_trains(metric, flags, code, said, capsys):
    sweep = {"method": "grid", "metric": {"name": metric}, "parameters": {"lr": {"values": [0.1]}}}
    Path("sweep.yaml").write_text(json.dumps(sweep))
    assert main(["sweep", "sweep.yaml", *flags, *([] if code else ["--dry-run"])]) == code
    assert said in capsys.readouterr().err and not Path("runs").exists()
