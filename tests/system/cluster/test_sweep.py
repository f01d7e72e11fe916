"""`dfl-dist sweep` on this machine, with real processes."""

import os
import re
import signal

import pytest
import torch
from launching import Forked, wait_until
from sweep_parts import MOODY, SLOW, TINY, assert_equals_plain_run, summaries, write_sweep

import dfl_dist
from dfl_dist.cli import main
from dfl_dist.cluster import local, machine
from dfl_dist.cluster.process import noting_signals
from dfl_dist.cluster.queue import record_job
from dfl_dist.store.folder import is_live, read_metrics


@pytest.fixture
def out(tmp_path):
    return tmp_path / "it's out"


@pytest.fixture
def sweep(tmp_path, out, capsys):
    def sweep(*flags, code=0, **keys):
        capsys.readouterr()
        returned = main(["sweep", write_sweep(tmp_path / "sweep.yaml", **keys), "--out", str(out), *flags])
        said = "".join(capsys.readouterr())
        assert returned == code, said
        return said

    return sweep


def states(out):
    return sorted(summary["status"] for summary in summaries(out).values())


def test_each_point_equals_its_plain_run_and_a_second_sweep_does_only_what_is_new(sweep, out, tmp_path):
    sweep("--ranks=2", Q=[1, 3])
    first = summaries(out)
    assert [(s["resolved"]["Q"], s["world_size"]) for s in first.values()] == [(1, 2), (3, 2)]
    times = [(folder / "train.log").stat().st_mtime_ns for folder in first]
    assert "Running 1 point(s)" in sweep(Q=[1, 2, 3], seed=[0])
    assert [(folder / "train.log").stat().st_mtime_ns for folder in first] == times

    lines = read_metrics(min(first))
    assert "3 unfinished" in sweep("--status", "--rounds=5", Q=[1, 2, 3])
    said = sweep("--rounds=5", Q=[1, 2, 3])
    assert read_metrics(min(first))[0] == lines[0]  # its time too, so it was not run again
    assert len(summaries(out)) == 3
    for folder, summary in summaries(out).items():
        assert_equals_plain_run(folder, tmp_path / "plain", Q=summary["resolved"]["Q"], rounds=5)
    best = max(summary["metrics"]["test_accuracy"] for summary in summaries(out).values())
    assert f"Best test_accuracy: {best:.4f}" in said


def test_a_failed_or_diverged_point_stops_no_other(sweep, out, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(machine, "usable_cpus", lambda: set(range(6)))
    cue = tmp_path / "cue"
    cue.touch()
    keys = {"algorithm": [MOODY, "dfedavg"], "cue": str(cue), "lr": [1e38, 0.1]}
    assert "as cued" in sweep("--parallel=2", **keys, code=1)
    assert states(out) == ["diverged", "failed", "failed", "finished"]
    cue.unlink()
    assert "Running 2 point(s)" in sweep(**keys, code=3)
    assert states(out) == ["diverged", "diverged", "finished", "finished"]
    assert {summary["hardware"]["threads"] for summary in summaries(out).values()} == {3}
    assert {file.read_text() for file in out.glob("*/threads")} == {"1"}  # torch's own, in so small a run


def test_a_failing_rank_does_not_leave_its_peer_waiting(sweep, monkeypatch):
    monkeypatch.setattr(local, "_GRACE_SECONDS", 1)
    assert "as cued" in sweep("--ranks=2", algorithm=MOODY, cue=__file__, code=1)


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL], ids=lambda number: number.name
)
def test_a_stopped_sweep_saves_its_points_and_resumes(sweep, out, tmp_path, number):
    keys = {"algorithm": SLOW, "rounds": 30, "eval_every": 0}
    file = write_sweep(tmp_path / "sweep.yaml", **keys, seed=[0, 1])
    command = ["dfl_dist", "sweep", file, "--out", out, "--parallel=1", "--ranks=2"]
    with Forked(command, env=os.environ | {"PAUSE": "0.5"}) as launch:
        wait_until(lambda: launch.has_ended() or any(map(read_metrics, out.glob("*"))))
        assert "1 running, 1 new" in sweep("--status", **keys, seed=[0, 1]), launch.output()
        os.killpg(launch.pid, number)  # as a terminal does
        assert launch.wait() == (-number if number == signal.SIGKILL else 75)
    wait_until(lambda: not any(map(is_live, out.glob("*"))))
    assert states(out) == ["interrupted"]
    sweep(**keys, seed=[0, 1])
    for seed, folder in enumerate(summaries(out)):
        assert_equals_plain_run(folder, tmp_path / "plain", **keys, seed=seed)


@pytest.mark.parametrize(("handler", "heard"), [(signal.SIG_IGN, []), (lambda *_: None, [signal.SIGHUP])])
def test_a_sweep_under_nohup_does_not_hear_sighup(handler, heard):
    earlier = signal.signal(signal.SIGHUP, handler)
    try:
        with noting_signals() as signals:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert signals == heard


@pytest.mark.parametrize(
    ("flags", "keys", "message"),
    [
        ([], {"clients": [4, 5000]}, "clients=5000"),
        ([], {"dataset": ["digits", "missing.npz"]}, "missing.npz"),
        (["--ranks=5"], {}, "5 ranks are more than its 4 clients"),
        (["--wait"], {}, "--wait needs --slurm"),
        (["--parallel=0"], {}, "at least 1"),
        (["--out", __file__], {}, "is a file"),
    ],
)
def test_nothing_starts_if_any_point_is_bad(sweep, out, flags, keys, message):
    assert message in sweep(*flags, **keys, code=2)
    assert not out.exists()


def test_a_folder_with_another_run_is_not_done(sweep, out):
    name = sweep("--status").splitlines()[1].split()[0]
    dfl_dist.train(dfl_dist.Config(**TINY, lr=0.02, out=out / name))
    assert "1 other keys" in sweep("--status")
    assert "lr" in sweep(code=2)
    sweep("--overwrite")
    assert summaries(out)[out / name]["resolved"]["lr"] == 0.1


def test_changed_data_are_not_done(sweep, tmp_path):
    graph = tmp_path / "graph.txt"
    graph.write_text("0 1\n1 2\n2 3\n")
    sweep(topology=str(graph))
    graph.write_text("0 1\n0 2\n0 3\n")
    assert "topology" in sweep(topology=str(graph), code=2)


def test_a_dry_run_of_the_papers_size_needs_no_data_and_no_gpu(sweep, out, tmp_path, monkeypatch):
    monkeypatch.setattr("dfl_dist.data.sources.built_in._fetch", lambda *_: pytest.fail("it would download"))
    keys = {"dataset": "cifar10", "data_dir": str(tmp_path / "data"), "model": "vgg11", "device": "cuda"}
    keys |= {"clients": 100, "rounds": 1000, "local_steps": None, "precision": "fp32"}
    said = sweep("--dry-run", algorithm=["dfedavg", "dfedsam"], **keys)
    assert f"In all: {(1 + 2) * 50_000 * 5 * 1000:,} gradient evaluations" in said
    models = 2 * 100 * 9_231_114 * 4 / 1e9
    assert models <= float(re.search(r"([\d.]+) GB of disk", said)[1]) <= 2.1 * models
    assert list(tmp_path.iterdir()) == [tmp_path / "sweep.yaml"]


def test_a_sweep_for_gpus_is_refused_without_one(sweep, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "no GPU" in sweep(device="cuda", code=2)


def test_nothing_starts_while_slurm_cannot_say_what_is_queued(sweep, out, tmp_path, monkeypatch):
    record_job(out / sweep("--status").splitlines()[1].split()[0], "7_0")
    squeue = tmp_path / "squeue"
    squeue.write_text("#!/bin/sh\necho 7_0 PENDING")
    squeue.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "1 queued" in sweep(code=75)
    squeue.write_text("#!/bin/sh\necho no controller >&2; exit 1")
    assert "no controller" in sweep(code=1)
    assert not summaries(out)
