"""The manual's links lead somewhere, and its commands run.

A block marked `sh` or `bash` is run, shrunk. A `python` block that begins with `# name.py` is saved under that name,
and run. A block marked `console` or `text` needs a cluster, an account or a download.
"""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from paths import ROOT
from ranks import run_ranks

from dfl_dist import cli
from dfl_dist.store import folder

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "CONTRIBUTING.md"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHRINK = {
    "train": ["--rounds=2", "--local_epochs=1"],
    "sweep": ["--rounds=1", "--local_epochs=1", "--count=2"],
    "hessian": ["--samples=50"],
    "landscape": ["--samples=50", "--points=3"],
}


def text_of(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", text_of(page))):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert all(f"({page.relative_to(ROOT)})" in text_of(PAGES[0]) for page in PAGES[1:])


def run_command(words):
    ranks = 1
    if words[0] == "torchrun":
        ranks = min(int(re.search(r"--nproc_per_node=(\d+)", " ".join(words))[1]), 3)
        words = words[words.index("dfl_dist") :]
    assert words[0] in ("dfl-dist", "dfl_dist"), (
        f"mark the block of {words} as console, or teach this test to run it"
    )
    arguments = words[1:] + SHRINK.get(words[1], [])
    codes = run_ranks(ranks, cli.main, arguments) if ranks > 1 else [cli.main(arguments)]
    assert codes == [0] * ranks, words


def runnable_blocks(page):
    blocks = BLOCK.findall(text_of(page))
    return [
        (kind, code)
        for kind, code in blocks
        if kind in ("sh", "bash") or (kind == "python" and "import " in code)
    ]


@pytest.mark.parametrize("page", list(filter(runnable_blocks, PAGES)), ids=lambda page: page.name)
def test_the_commands_of_a_page_run(page, monkeypatch):
    for name in ("configs", "examples"):
        Path(name).symlink_to(ROOT / name)
    monkeypatch.setattr(sys, "path", list(sys.path))
    if page.name == "report.md":  # it starts from runs that the reader has
        run_command(["dfl-dist", "train"])
    for kind, code in runnable_blocks(page):
        if kind == "python":
            named = re.match(r"# (\w+)\.py", code)
            file = Path(f"{named[1] if named else 'block'}.py")
            file.write_text(code, encoding="utf-8")
            monkeypatch.delitem(sys.modules, file.stem, raising=False)
            runpy.run_path(str(file))
            continue
        if "\ndone\n" in code:  # a script, in a real shell
            subprocess.run(["bash", "-e", "-c", code], check=True, timeout=300)
            assert all(
                folder.read_summary(out)["status"] == "finished" for out in Path("sites").glob("*-run")
            )
            assert len(list(Path("sites").glob("*-run"))) == 4
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if words := shlex.split(line, comments=True):
                run_command(words)
    for name in [file.stem for file in Path().glob("*.py")]:
        sys.modules.pop(name, None)
