"""Every sweep file under configs/ passes a dry run, and costs what the docs say."""

import re

import pytest
import yaml
from paths import ROOT

from dfl_dist import cli
from dfl_dist.data.sources import loading as sources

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


def test_the_docs_list_every_file_of_the_paper():
    assert PAPER and sorted(DOCUMENTED) == [file.name for file in PAPER]


@pytest.mark.parametrize("file", SWEEPS, ids=str)
def test_a_dry_run_accepts_the_file_and_finds_the_documented_cost(file, tmp_path, capsys, monkeypatch):
    read_built_in = sources.read_built_in

    def without_download(name, *arguments):
        assert name == "digits", f"a dry run asked for {name}"
        return read_built_in(name, *arguments)

    monkeypatch.setattr(sources, "read_built_in", without_download)
    flags = ["--out", str(tmp_path / "out"), f"--data_dir={tmp_path / 'data'}"]
    if file in PAPER and not file.name.startswith("cifar"):
        flags.append(
            "--model=mlp"
        )  # the count does not depend on it, and the paper's networks are slow to build
    assert cli.main(["sweep", str(file), "--dry-run", *flags]) == 0
    assert not list(tmp_path.iterdir())
    said = capsys.readouterr().out
    runs, cost = re.search(r"(\d+) point\(s\):.*In all: ([\d,]+) gradient", said, re.DOTALL).groups()
    if file in PAPER:
        assert (int(runs), int(cost.replace(",", ""))) == DOCUMENTED[file.name]
