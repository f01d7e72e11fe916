"""A later release, made by planting new keys and a new metric in a copy of the package, meets stored runs."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from paths import RELEASE_1
from planted import planted_copy

from dfl_dist.store.folder import read_metrics, read_summary

NEW_KEYS = """    made_up: float | None = _algorithm(None, "None: the algorithm's")
    hidden: Literal["no", "yes"] = _execution("no", "has the name of a key of the stored sweep's model")
    adaptive_sam: bool"""
LATER_RELEASE = [
    ("config/keys.py", "    adaptive_sam: bool", NEW_KEYS),
    ("config/keys.py", '"density": 1.0,', '"density": 1.0, "made_up": 1.0,'),
    ("config/keys.py", '{"rounds", "data_dir",', '{"hidden", "rounds", "data_dir",'),
    # One algorithm gets its own default for the new key. Another gets arguments, one named like a model's key.
    ("algorithms/gossip.py", '{"rho": 0.01}', '{"rho": 0.01, "made_up": 2.0}'),
    (
        "algorithms/server.py",
        "    def init(",
        "    def __init__(self, eta: float = 0.5, width: int = 0):\n        assert not width\n\n    def init(",
    ),
    # The new metric has the name of a scalar of that model. The built-in `hidden` must not get the model's.
    (
        "training/evaluation/mean_model.py",
        'metrics["balanced_accuracy"] =',
        'metrics["margin"], metrics["is_hidden"] = -1, self._rank.config.hidden != "no"; '
        'metrics["balanced_accuracy"] =',
    ),
]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return planted_copy(tmp_path_factory.mktemp("later"), LATER_RELEASE)


@pytest.fixture
def later(release):
    """Runs the later release's Python among the stored runs, and returns all that it says."""
    shutil.copytree(RELEASE_1, ".", dirs_exist_ok=True)

    def run(*arguments, code=0):
        environment = os.environ | {"PYTHONPATH": str(release)}
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    return run


def test_a_stored_run_resumes_unless_a_new_key_is_changed(later):
    train = ["-m", "dfl_dist", "train", "--config", "scaffold/config.yaml"]
    assert "made_up was 1.0, and is now 3.0; eta was 0.5, and is now 0.1" in later(
        *train, "--made_up=3", "--eta=0.1", code=2
    )
    said = later(*train, "--hidden=yes")
    assert "resuming after round 2" in said and "width is a key of your own model" in said
    expected = json.loads(Path("expected.json").read_text())["scaffold"]["train_loss"]
    assert [line["train_loss"] for line in read_metrics("scaffold")] == pytest.approx(expected, abs=1e-9)
    assert read_summary("scaffold")["resolved"].items() >= {"made_up": 1.0, "eta": 0.5}.items()


def test_a_stored_sweep_goes_on_in_its_folders_and_its_model_keeps_its_names(later):
    shutil.copytree("sweep", "both/old")
    said = later("-m", "dfl_dist", "sweep", "sweep.yaml", "--out=sweep")
    assert said.count("hidden is a key of your own model") == 1
    expected = json.loads(Path("expected-sweep.json").read_text())
    assert sorted(os.listdir("sweep")) == list(expected)
    for name, losses in expected.items():
        lines = read_metrics(Path("sweep", name))
        assert "resuming after round 2" in Path("sweep", name, "train.log").read_text()
        assert [line["train_loss"] for line in lines] == pytest.approx(losses, abs=1e-9)
        assert (lines[-1]["margin"], lines[-1]["is_hidden"]) == (7, 0)

    # The report takes runs from before and after the new keys as seeds of one setting.
    later("-m", "dfl_dist", "sweep", "sweep.yaml", "--out=both/new", "--seed=1", "--rounds=2")
    assert "8 runs in 4 groups" in later("-m", "dfl_dist", "report", "both", "--out=report")
    with open("report/results.csv", encoding="utf-8-sig") as file:
        assert {row["hidden"] for row in csv.DictReader(file)} == {"2", "3"}


def test_a_program_sees_its_own_key_and_the_same_default_folders(later):
    script = """if True:
        from dfl_dist import Config
        from dfl_dist.config.identity import run_folder
        mine = Config(**Config().to_dict() | {"model": "swept_model:build"})
        print(Config().hidden, Config(HIDDEN="Yes").hidden, mine.hidden, mine.replace(hidden="3").to_dict()["hidden"])
        print(run_folder(Config()), run_folder(mine.replace(hidden=3)))
        print(run_folder(Config(made_up=1)) == run_folder(Config()) != run_folder(Config(made_up=2)))"""
    folders = "runs/dfedsam-mgs-44136fa3 runs/dfedsam-mgs-81dd5fa3"  # as the first release names them
    assert later("-c", script).splitlines() == ["no yes 2 3", folders, "True"]


def test_a_built_in_algorithms_argument_stays_with_that_algorithm(later):
    Path("grid.yaml").write_text(
        "method: grid\nparameters: {algorithm: {values: [FedAvg, dfedavg]}, eta: {values: [0.1, 0.2]}}"
    )
    said = later("-m", "dfl_dist", "sweep", "grid.yaml", "--status")
    assert "3 point(s)" in said and "fedavg,eta=0.2" in said
    Path("keys.yaml").write_text("algorithm: fedavg\neta: 0.1")
    script = """if True:
        from dfl_dist.config.flags import load_config
        print(load_config("keys.yaml", {"algorithm": "kgt"}).model_extra)"""
    assert later("-c", script).strip() == "{}"
