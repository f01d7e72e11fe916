"""The package runs when it is installed away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from paths import ROOT

from dfl_dist.store.folder import read_summary

PIP = [sys.executable, "-m", "pip", "-q"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def files(root):
    return {path.relative_to(root) for path in (root / "dfl_dist").rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "dfl_dist", source / "dfl_dist", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    return source


def install(package):
    installed = Path("installed").absolute()
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "--target", installed, package], check=True)
    return installed


def test_the_wheel_holds_every_file_and_compiles_its_kernels(source):
    subprocess.run([*PIP, "wheel", *OFFLINE, source], check=True)
    (wheel,) = Path().glob("*.whl")
    installed = install(wheel)
    assert files(installed) == files(source)
    keys = ["--engine=native", "--model=linear", "--clients=3", "--rounds=1", "--local_steps=1", "--out=run"]
    environment = os.environ | {"PYTHONPATH": str(installed), "DFL_DIST_CACHE": "cache"}
    subprocess.run([sys.executable, installed / "bin/dfl-dist", "train", *keys], env=environment, check=True)
    summary = read_summary("run")
    assert (summary["status"], summary["resolved"]["engine"]) == ("finished", "native")


def test_an_installation_from_git_holds_every_file(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "All files"]):
        subprocess.run([*git, *words], check=True)
    assert files(install(f"git+{source.as_uri()}")) == files(source)
