"""Every sweep file under configs/ is accepted, costs what the docs say, and trains."""

import re

import numpy as np
import pytest
import yaml
from paths import ROOT

from dfl_dist import cli
from dfl_dist.data.sources import loading as sources
from dfl_dist.store.folder import read_summary

SWEEPS = [
    file.relative_to(ROOT)
    for file in sorted(ROOT.glob("configs/**/*.yaml"))
    if "parameters" in yaml.safe_load(file.read_text())
]
PAPER = [file for file in SWEEPS if file.parent.name == "paper"]
# For each file in docs/paper.md: its runs, and its gradient evaluations.
DOCUMENTED = {
    name: (int(runs), int(millions.replace(",", "")) * 10**6)
    for name, runs, millions in re.findall(
        r"\| `(\S+\.yaml)` \| (\d+) \| ([\d,]+) \|", (ROOT / "docs/paper.md").read_text()
    )
}


@pytest.fixture(autouse=True)
def from_the_root(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    rng = np.random.default_rng(0)
    file = tmp_path_factory.mktemp("data") / "images.npz"
    x, y = rng.integers(256, size=(12, 32, 32, 3), dtype=np.uint8), np.arange(12) % 2
    np.savez(file, x_train=x[:8], y_train=y[:8], x_test=x[8:], y_test=y[8:])
    return file


def test_the_docs_list_every_file_of_the_paper():
    assert PAPER and sorted(DOCUMENTED) == [file.name for file in PAPER]


@pytest.mark.parametrize("file", SWEEPS, ids=str)
@pytest.mark.halved
def test_a_dry_run_accepts_the_file_and_finds_the_documented_cost(file, tmp_path, capsys, monkeypatch):
    read_built_in = sources.read_built_in

    def without_download(name, *arguments):
        assert name == "digits", f"a dry run asked for {name}"
        return read_built_in(name, *arguments)

    monkeypatch.setattr(sources, "read_built_in", without_download)
    flags = ["--out", str(tmp_path / "out"), f"--data_dir={tmp_path / 'data'}"]
    # The count does not depend on the model, and the next test builds the paper's own networks.
    flags += ["--model=mlp"] * (file in PAPER)
    assert cli.main(["sweep", str(file), "--dry-run", *flags]) == 0
    assert not list(tmp_path.iterdir())
    said = capsys.readouterr().out
    runs, cost = re.search(r"(\d+) point\(s\):.*In all: ([\d,]+) gradient", said, re.DOTALL).groups()
    if file in PAPER:
        assert (int(runs), int(cost.replace(",", ""))) == DOCUMENTED[file.name]


@pytest.mark.parametrize("file", SWEEPS, ids=str)
@pytest.mark.halved
def test_a_shrunk_point_trains(file, images, tmp_path):
    shrunk = [f"--dataset={images}", "--clients=2", "--rounds=1", "--local_epochs=1", "--engine=eager"]
    if "target_column" in yaml.safe_load(file.read_text())["parameters"]:
        del shrunk[:2]  # a table is small as it is, and names its clients
    shrunk += ["--val_fraction=0.25"]
    # The paper's networks are slow on a CPU, so only the main comparison's files train them.
    shrunk += ["--model=mlp"] * (file in PAPER and not file.name.startswith("cifar"))
    assert cli.main(["sweep", str(file), "--out", str(tmp_path), "--count=1", *shrunk]) == 0
    [summary] = filter(None, map(read_summary, tmp_path.iterdir()))
    assert summary["status"] == "finished"
    assert 0 < summary["metrics"]["test_loss"] < np.inf
