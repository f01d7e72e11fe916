"""What a user sees: help, the banner, the bar and the log, in one voice."""

import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import fault_parts as runs
import pytest
from comparison import refusal, run
from fault_parts import command
from launching import Launched
from ranks import run_ranks

import dfl_dist
from dfl_dist import cli
from dfl_dist.config.keys import Keys


def test_help_explains_every_key_without_loading_torch():
    script = (
        "import sys; sys.modules['torch'] = None; from dfl_dist.cli import main; main(['train', '--help'])"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    for name, field in Keys.model_fields.items():
        assert f"--{name} " in shown and "".join(field.description.split()) in "".join(shown.split())


def test_only_the_first_rank_prints_the_help(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(SystemExit, match="0"):
        cli.main(["train", "--help"])
    assert capsys.readouterr().out == ""


def test_the_bare_command_lists_the_commands_and_the_version(capsys):
    assert cli.main([]) == cli.main(["--version"]) == 0
    shown = capsys.readouterr().out
    assert all(word in shown for word in [*cli.COMMANDS, dfl_dist.__version__])


def test_two_ranks_have_one_voice_and_the_log_has_the_same_plain_lines():
    runs.write_data()
    (code, said), other = run_ranks(2, command, {"out": "[bold]run", "server_lr": 2})
    assert code == 0 and other == (0, "") and "\x1b" not in said
    for text in (
        "server_lr=2.0 has no effect",
        "spectral gap",
        "eager on cpu, 2 ranks",
        "round 6/6",
        "in [bold]run",
    ):
        assert said.count(text) == 1
    logged = [line.split(" ", 3)[3] for line in Path("[bold]run/train.log").read_text().splitlines()]
    assert logged == [line.removeprefix("warning: ") for line in said.splitlines()]


class Alone(dfl_dist.Algorithm):
    ignores = "topology"

    def round(self, fed, state):
        fed.train(state.clients["x"])


class Misspelt(Alone):
    ignores = ["topolgy"]


def test_an_algorithm_with_no_graph_and_no_server_is_announced_so(capsys):
    run({"algorithm": f"{__name__}:Alone", "rounds": 1})
    assert "graph      none\n" in capsys.readouterr().out
    assert "Did you mean topology?" in refusal({"algorithm": f"{__name__}:Misspelt"})


def test_a_terminal_gets_a_bar_and_any_name_in_any_locale():
    runs.write_data()
    ours, theirs = pty.openpty()
    plain = {"TERM": "xterm", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    arguments = [sys.executable, "-m", "dfl_dist", "train", *runs.flags()]
    process = subprocess.Popen([*arguments, "--out=é"], stdout=theirs, env=os.environ | plain)
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    assert process.wait() == 0 and b"left" in shown and b"finished: test accuracy" in shown
    assert "left" not in Path("é/train.log").read_text(encoding="utf-8")


SCRIPT = """
import atexit, psutil
names = lambda: [open(f"/proc/self/task/{thread.id}/comm").read() for thread in psutil.Process().threads()]
atexit.register(lambda: print("threads:", names()))
import fault_parts
fault_parts.train(lambda line: __import__("torch.distributed.nn"), rounds=1)
"""


def test_no_thread_of_gloo_outlives_the_interpreter():
    """One that does may abort a process that has finished its run."""
    runs.write_data()
    arguments = ["--standalone", "--nproc_per_node=2", "--no-python", sys.executable, "-c", SCRIPT]
    with Launched([sys.executable, "-m", "torch.distributed.run", *arguments]) as launch:
        assert launch.wait() == 0, launch.output()
    assert launch.output().count("threads:") == 2 and "gloo" not in launch.output().partition("threads:")[2]
