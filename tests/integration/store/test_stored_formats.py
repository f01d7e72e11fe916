"""Run folders that version 0.1.0 wrote. Every later release must resume them, so never write them anew.

Each has done 2 rounds of 4, the single runs on two ranks. The expected numbers are the undisturbed runs'.
"""

import json
import shutil
from pathlib import Path

import fault_parts as runs
import pytest
import torch
from paths import RELEASE_1

import dfl_dist
from dfl_dist import cli


@pytest.mark.parametrize("name", ["scaffold", "dfedsam-mgs"])
def test_a_run_of_format_1_resumes_to_its_stored_numbers(name, capsys):
    shutil.copytree(RELEASE_1, ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())[name]
    assert cli.main(["train", "--config", f"{name}/config.yaml"]) == 0
    shown = capsys.readouterr()
    assert "resuming after round 2" in shown.out and shown.err == ""
    assert [line["train_loss"] for line in runs.metrics(name)] == pytest.approx(
        expected["train_loss"], abs=1e-9
    )
    for client, numbers in ((None, expected["mean"]), (3, expected["client 3"])):
        weights = dfl_dist.load_weights(name, client)
        assert weights.keys() == numbers.keys()
        for key, tensor in weights.items():
            torch.testing.assert_close(
                tensor, torch.tensor(numbers[key], dtype=tensor.dtype), rtol=0, atol=1e-9
            )


def test_a_sweep_of_format_1_goes_on_in_the_same_folders():
    shutil.copytree(RELEASE_1, ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected-sweep.json").read_text())
    assert cli.main(["sweep", "sweep.yaml", "--out=sweep"]) == 0
    assert sorted(folder.name for folder in Path("sweep").iterdir()) == list(expected)
    for name, losses in expected.items():
        assert "resuming after round 2" in Path("sweep", name, "train.log").read_text()
        assert [line["train_loss"] for line in runs.metrics(f"sweep/{name}")] == pytest.approx(
            losses, abs=1e-9
        )
