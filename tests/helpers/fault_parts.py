"""What the tests of resuming and of faults share: a tiny run, algorithms that act on cue, and real launchers."""

import contextlib
import io
import json
import os
from pathlib import Path

import numpy as np
import psutil
import torch
from launching import Forked, wait_until
from torch import nn

import dfl_dist
from dfl_dist import cli

UNREPEATABLE = ("seconds", "wire_bytes")


def part(name):
    return f"{__file__}:{name}"


TINY = {
    **{"dataset": "data.npz", "model": part("normed"), "clients": 6, "partition": "iid", "batch_size": 5},
    **{"rounds": 6, "local_steps": 2, "neighbors": 3, "precision": "fp64", "device": "cpu"},
    **{"checkpoint_every": 1, "eval_every": 2, "out": "run"},
}


def normed(input_shape, num_classes):
    return nn.Sequential(
        nn.Linear(input_shape[0], 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, num_classes)
    )


def normed_without_bias(input_shape, num_classes):
    """The gradient of a bias before BatchNorm is rounding alone, which would then choose what DisPFL regrows."""
    model = normed(input_shape, num_classes)
    model[0].bias = None
    return model


def write_data(file="data.npz", seed=0, **changes):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(120, 4)).astype(np.float32)
    y = x[:, :3].argmax(axis=1)
    np.savez(file, **{"x_train": x[:90], "y_train": y[:90], "x_test": x[90:], "y_test": y[90:]} | changes)


class Awkward(dfl_dist.Algorithm):
    """State that is easy to restore wrongly: aliased, expanded, of several types, and coming and going."""

    def init(self, fed):
        x = fed.initial.expand(len(fed.clients), -1)
        zero = torch.zeros((), dtype=x.dtype)
        clients = {"x": x, "before": x, "visits": fed.for_each_client(torch.zeros(2, dtype=torch.int16))}
        shared = {"a": zero, "b": zero, "once": zero, "best": zero + torch.inf, "none": torch.zeros(0, 3)}
        return dfl_dist.State(clients, shared)

    def round(self, fed, state):
        own, shared = state.clients, state.shared
        shared.pop("once", None)
        shared["a"], shared["b"] = shared["a"] + 0.01, shared["b"] + 0.03
        own["visits"] = own["visits"] + 1
        x = own["x"] + shared["a"] * (own["x"] - own["before"]) + shared["b"] * (fed.initial - own["x"])
        x += own.get("late", 0) / own["visits"][:, :1]
        fed.gossip(fed.train(x))
        own["before"], own["x"] = own["x"], x
        if fed.round >= 2:
            own["late"] = 0.01 * x[:, :1]


class Gated(dfl_dist.Algorithm):
    """Waits before round N while the file hold-N exists, and leaves its process id in at-N-RANK."""

    def round(self, fed, state):
        gates = Path(os.environ.get("GATES", "."))
        if (gates / f"hold-{fed.round}").exists():
            rank = os.environ.get("RANK", 0)
            (gates / f"note-{rank}").write_text(str(os.getpid()))
            (gates / f"note-{rank}").rename(gates / f"at-{fed.round}-{rank}")
            wait_until(lambda: not (gates / f"hold-{fed.round}").exists())
        super().round(fed, state)


def hold(*rounds):
    for round in rounds:
        Path(f"hold-{round}").touch()


def release(round):
    Path(f"hold-{round}").unlink()


def arrivals(round, ranks, *launchers):
    """The ranks' process ids, once all wait before that round."""
    notes = [Path(f"at-{round}-{rank}") for rank in range(ranks)]
    wait_until(lambda: all(map(Path.exists, notes)) or any(one.has_ended() for one in launchers))
    assert all(map(Path.exists, notes)), "\n".join(one.output() for one in launchers)
    return [int(note.read_text()) for note in notes]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def flags(**keys):
    return [f"--{name}={value}" for name, value in (TINY | keys).items()]


def command(keys=None, /, **more):
    """`dfl-dist train` in this process: its exit code, and all that it said."""
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
        return cli.main(["train", *flags(**(keys or {}) | more)]), said.getvalue()


def train(callback=None, **keys):
    return dfl_dist.train(dfl_dist.Config(**TINY | keys), callback=callback)


class Crash(BaseException):
    """Ends a run without the save that an Exception in a callback gets."""


def stop_after(round, **keys):
    """Leave the folder as a run does that is killed after `round`, with the checkpoints up to it."""

    def callback(line):
        if line["round"] > round:
            raise Crash

    with contextlib.suppress(Crash):
        train(callback, **keys)


def torchrun(ranks, *options, **keys):
    """`torchrun -m dfl_dist train`, forked."""
    launcher = ["torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}", *options]
    return Forked([*launcher, "-m", "dfl_dist", "train", *flags(**keys)])


def summary(out="run"):
    return json.loads(Path(out, "summary.json").read_text())


def metrics(out="run"):
    return [json.loads(text) for text in Path(out, "metrics.jsonl").read_text().splitlines()]


def checkpoints(out="run"):
    return sorted(path.name for path in Path(out, "checkpoints").glob("*"))


def contents(out="run"):
    """Every file's bytes and time of change, to show that nothing was touched."""
    return {
        file: (file.read_bytes(), file.stat().st_mtime_ns) for file in Path(out).rglob("*") if file.is_file()
    }


def assert_same_run(out, reference, tolerance=0.0):
    """The mean model, each client's and every round's line. A tolerance of 0 means bit for bit."""
    assert summary(out)["status"] == "finished"
    resolved = summary(out)["resolved"]
    for client in [None, *range(resolved["clients"] if resolved["keep"] == "checkpoint" else 0)]:
        ours, theirs = (dfl_dist.load_weights(folder, client) for folder in (out, reference))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
    assert [line["round"] for line in metrics(out)] == list(range(1, resolved["rounds"] + 1))
    for ours, theirs in zip(metrics(out), metrics(reference), strict=True):
        # A round that was once the last has been evaluated, and may hold more.
        for name in theirs.keys() - UNREPEATABLE:
            assert ours[name] == theirs[name] or abs(ours[name] - theirs[name]) <= tolerance, (name, ours)
