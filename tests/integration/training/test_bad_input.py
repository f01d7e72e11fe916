"""Each kind of bad input exits with 2, names its cause, and writes nothing over an earlier run."""

import shutil
from pathlib import Path

import fault_parts as runs
import numpy as np
import psutil
import pytest
import torch
from fault_parts import command, contents
from ranks import run_ranks

import dfl_dist
from dfl_dist import cli

MANY = 20_000  # clients
FILES = {
    "tabs.yaml": "lr: 0.1\n\tseed: 1\n",
    "twice.yaml": "lr: 0.1\nlr: 0.2\n",
    "equals.yaml": "lr = 0.1\n",
    "nested.yaml": "optim:\n  lr: 0.1\n",
    "code.yaml": "lr: !!python/object/apply:os.getcwd []\n",
    "deep.yaml": "lr: " + "[" * 5000,
    "apart.txt": "0 1\n1 2\n3 4\n4 5\n",
    "bad_syntax.py": "def net(:\n",
    "bad_exit.py": "raise SystemExit(0)\n",
    "bad_clash.py": "def net(shape, classes, lr: float = 1.0): ...\n",
}
CASES = {
    "negative value": ({"lr": -1}, "lr must be greater than or equal to 0"),
    "text for a number": ({"rounds": "many"}, "rounds must be a valid integer"),
    "not a number": ({"lr": "nan"}, "lr must be a finite number"),
    "beyond a float": ({"lr": 1e300}, "lr must be less than or equal to 1e+38"),
    "beyond an integer": ({"batch_size": 10**30}, "batch_size must be less"),
    "misspelt choice": ({"algorithm": "dfedsma"}, "Did you mean dfedsam?"),
    "misspelt key": ({"batchsize": 4}, "no key batchsize. Did you mean batch_size?"),
    "keys that clash": ({"transport": "subgroup", "mgs": "sharded"}, "mgs=sharded needs transport=p2p"),
    "no config": ({"config": "none.yaml"}, "cannot read none.yaml"),
    "tab in YAML": ({"config": "tabs.yaml"}, "tabs.yaml, line 2"),
    "key twice": ({"config": "twice.yaml"}, "lr stands twice"),
    "not YAML": ({"config": "equals.yaml"}, "key: value"),
    "nested YAML": ({"config": "nested.yaml"}, "no key optim"),
    "code in YAML": ({"config": "code.yaml"}, "code.yaml, line 1"),
    "endless YAML": ({"config": "deep.yaml"}, "deep.yaml"),
    "binary for YAML": ({"config": "data.npz"}, "data.npz is not valid YAML"),
    "disconnected graph": ({"topology": "apart.txt"}, "connected"),
    "not stochastic": ({"topology": "heavy.npy"}, "sum"),
    "mismatched arrays": ({"dataset": "short.npz"}, "y_train"),
    "non-finite arrays": ({"dataset": "nan.npz"}, "x_test"),
    "no data": ({"dataset": "none.npz"}, "none.npz"),
    "missing module": ({"model": "no_such_module:net"}, "cannot import no_such_module"),
    "missing file": ({"loss": "none.py:f"}, "there is no file none.py"),
    "missing name": ({"model": runs.part("normd")}, "Did you mean normed?"),
    "broken module": ({"model": "bad_syntax:net"}, "SyntaxError"),
    "module that exits": ({"model": "bad_exit:net"}, "SystemExit"),
    "own key that clashes": ({"model": "bad_clash:net", "lr": 1}, "--model.lr for the model"),
    "refused by the algorithm": ({"algorithm": "kgt", "topology": "random-directed"}, "doubly stochastic"),
    "more clients than samples": ({"clients": 91}, "91"),
    "past the limit": ({"clients": 100_001}, "clients must be less than or equal to 100000"),
    "a file for a folder": ({"out": "run/summary.json"}, "cannot use run/summary.json as a folder"),
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("prepared"))
        for name, text in FILES.items():
            Path(name).write_text(text)
        np.save("heavy.npy", np.full((6, 6), 0.3))
        runs.write_data()
        runs.write_data("short.npz", y_train=np.arange(89) % 3)
        runs.write_data("nan.npz", x_test=np.full((30, 4), np.nan))
        runs.train(rounds=2)
        return Path.cwd()


@pytest.fixture(autouse=True)
def _earlier_run_is_untouched(prepared, _in_scratch_folder):
    shutil.copytree(prepared, ".", dirs_exist_ok=True)
    before = contents()
    yield
    assert contents() == before


def assert_refused(outcome, named):
    code, said = outcome
    last = said.splitlines()[-1]
    assert code == 2 and last.startswith("error: ") and named in last, said
    assert said.count("error: ") == 1 and "Traceback" not in said


@pytest.mark.parametrize("case", CASES)
def test_bad_input_is_refused_even_with_overwrite(case):
    keys, named = CASES[case]
    assert_refused(command(keys, overwrite=True), named)


def test_state_that_cannot_fit_in_memory_is_refused_with_what_it_needs():
    x, y = np.zeros((MANY, 1), np.float32), np.arange(MANY) % 2
    runs.write_data("many.npz", x_train=x, y_train=y, x_test=x[:2], y_test=y[:2])
    keys = {"dataset": "many.npz", "clients": MANY, "topology": "ring", "model": f"{__file__}:wide"}
    assert_refused(command(keys, overwrite=True), "GB on host")


def wide(input_shape, num_classes):
    """For all clients, its one large parameter takes eight times this machine's memory."""
    model = torch.nn.Linear(input_shape[0], num_classes)
    model.ballast = torch.nn.Parameter(torch.zeros(psutil.virtual_memory().total // MANY))
    return model


def test_more_ranks_than_clients_are_refused_once():
    first, *others = run_ranks(3, command, {"clients": 2, "topology": "ring", "overwrite": True})
    assert_refused(first, "more ranks (3) than clients (2)")
    assert others == [(2, "")] * 2


def test_under_torchrun_bad_input_is_said_once():
    with runs.torchrun(2, batchsize=4) as launch:
        assert launch.wait() != 0
    assert (
        launch.output().count("error: there is no key batchsize") == 1 and "dfl_dist/" not in launch.output()
    )


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["trian"], "Did you mean train?"),
        (["train", "lr=0.1"], "unrecognized arguments: lr=0.1"),
        (["train", "--rounds"], "rounds needs a value"),
        (["train", "--wait"], "--wait goes with --slurm"),
    ],
)
def test_a_bad_command_line(arguments, named, capsys):
    assert_refused((cli.main(arguments), capsys.readouterr().err), named)


def test_half_a_launchers_environment_is_named(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert_refused(command(), "WORLD_SIZE is set, but MASTER_ADDR is not")


def test_from_python_bad_input_is_an_input_error():
    with pytest.raises(dfl_dist.InputError, match=r"takes a dfl_dist\.Config"):
        dfl_dist.train({"lr": 0.1})
    with pytest.raises(dfl_dist.InputError, match=r"train\(config, model=\.\.\.\)"):
        dfl_dist.Config(model=runs.normed((4,), 3))
