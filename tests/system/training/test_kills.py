"""SIGKILL at any moment, of any rank, loses no run."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import fault_parts as runs
import numpy as np
import pytest
from fault_parts import assert_same_run, command, part
from launching import PATIENCE
from ranks import Ranks, run_ranks
from standing_ranks import on_ranks

from dfl_dist.comm.world import World
from dfl_dist.config.keys import BUILT_IN

ALGORITHMS = [*BUILT_IN["algorithm"], part("Awkward")]


@pytest.fixture(autouse=True)
def _data(_in_scratch_folder):
    runs.write_data()


def killed(keys, victim, share, writing):
    """The victim counts the calls of its first round and save, and dies after that share of its second.

    With `writing`, only the calls that put a checkpoint's files on the disk count.
    """
    counts, saving = [], False

    def watch(frame, event, function):
        nonlocal saving
        name = frame.f_code.co_name
        if name == "save_checkpoint" and event in ("call", "return"):
            saving = event == "call"
        if name == "round" and event == "call":
            counts.append(0)
        elif counts and (
            not writing or (saving and event == "c_call" and function.__name__ in ("flush", "fsync"))
        ):
            counts[-1] += 1
            if len(counts) > 2 or (len(counts) == 2 and counts[1] > share * (counts[0] - writing)):
                drafts = [file.name for file in Path("run/checkpoints").glob("*.partial/*")]
                Path("drafts.json").write_text(json.dumps(drafts))
                os.kill(os.getpid(), signal.SIGKILL)

    if int(os.environ["RANK"]) == victim:
        sys.setprofile(watch)
    code, said = command(keys, timeout=20)  # Gloo can miss a peer's death during a send
    Path(f"said-{os.environ['RANK']}").write_text(said)
    os._exit(code)  # as the command does; a rank that waits for this one learns of the loss only then


def kill(keys, size, rng, writing):
    """Returns the files of the checkpoint that was being written."""
    victim = int(rng.integers(size))
    with Ranks(size, killed, keys, victim, rng.random(), writing) as ranks:
        ranks.processes[victim].join(PATIENCE)
        assert ranks.processes[victim].exitcode == -signal.SIGKILL
        for rank in set(range(size)) - {victim} if rng.random() < 0.5 else ():  # else they are killed too
            ranks.processes[rank].join(PATIENCE)
            assert ranks.processes[rank].exitcode == 1
            assert "lost contact with a peer" in Path(f"said-{rank}").read_text()
    return json.loads(Path("drafts.json").read_text())


@pytest.mark.parametrize("seed", range(len(ALGORITHMS)), ids=[name.rpartition(":")[2] for name in ALGORITHMS])
def test_two_kills_and_three_numbers_of_ranks_give_the_undisturbed_run(seed):
    rng = np.random.default_rng(seed)
    keys = {"algorithm": ALGORITHMS[seed], "participation": 0.5, "rounds": 5, "local_steps": 1}
    if keys["algorithm"] == "dispfl":
        keys["model"] = part("normed_without_bias")
    first, second, last = rng.permutation([1, 2, 3]).tolist()
    kill(keys, first, rng, writing=False)
    assert kill(keys, second, rng, writing=True), "the kill was not inside a checkpoint's write"
    code, said = on_ranks(last, command, keys)
    assert code == 0 and "resuming after round" in said and "damaged" not in said
    assert runs.checkpoints() == ["round-000005"]
    command(keys, out="undisturbed")
    assert_same_run("run", "undisturbed", 1e-9)


@pytest.mark.parametrize("model", ["mlp", part("normed")], ids=["mlp", "normed"])
def test_on_the_same_ranks_the_result_is_equal_bit_for_bit(model):
    keys = {"model": model, "precision": "fp32", "momentum": 0.9}
    kill(keys, 3, np.random.default_rng(0), writing=False)
    assert "resuming after round" in on_ranks(3, command, keys)[1]
    on_ranks(3, command, keys | {"out": "undisturbed"})
    assert_same_run("run", "undisturbed")


def photographed(keys):
    """Copy the folder whenever a file is about to change or has just been written: what a kill there leaves."""
    seen, busy = [], False

    def photograph():
        nonlocal busy
        if not busy:
            busy = True
            files = {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
            if files not in seen:
                shutil.copytree("run", f"moments/{len(seen):03d}")
                seen.append(files)
            busy = False

    def on_call(frame, event, function):
        if event == "c_call" and function.__name__ in (
            "open",
            "write",
            "fsync",
            "rename",
            "replace",
            "unlink",
        ):
            photograph()

    sys.setprofile(on_call)
    return command(keys)


@pytest.mark.parametrize("keep", ["checkpoint", "model"])
def test_a_kill_at_each_step_of_overwriting_saving_pruning_and_finishing(keep, monkeypatch):
    keys = {"rounds": 3, "keep": keep, "overwrite": True, "model": "linear", "clients": 3, "local_steps": 1}
    command(keys, out="undisturbed")
    runs.stop_after(2, lr=0.5)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert run_ranks(1, photographed, keys)[0][0] == 0
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    moments = sorted(Path("moments").iterdir())
    assert len(moments) > 40
    for moment in moments if keep == "checkpoint" else moments[-20:]:  # the two differ only at the end
        ours = runs.summary(moment)["resolved"]["lr"] != 0.5
        saved = [name for name in runs.checkpoints(moment) if ours and "partial" not in name]
        code, said = command(keys, out=moment)
        assert code == 0 and "damaged" not in said, (moment, said)
        if saved:
            assert f"resuming after round {int(saved[-1][-6:])}" in said or "finished already" in said
        assert_same_run(moment, "undisturbed")
        assert runs.checkpoints(moment) == (["round-000003"] if keep == "checkpoint" else [])
        assert not list(moment.glob(".*.partial"))


def test_torchrun_recovers_from_six_kills_of_six_and_overwrites_only_once():
    keys = {"algorithm": part("Gated"), "rounds": 8}
    command(lr=0.5)
    runs.hold(*range(2, 8))
    with runs.torchrun(2, "--max-restarts=6", **keys, overwrite=True) as launch:
        for round, victim in zip(range(2, 8), [1, 0, 0, 1, 0, 1], strict=True):
            os.kill(runs.arrivals(round, 2, launch)[victim], signal.SIGKILL)
            runs.release(round)
        assert launch.wait() == 0, launch.output()
    for round in range(1, 7):
        assert launch.output().count(f"resuming after round {round}") == 1
    command(keys, out="undisturbed")
    assert_same_run("run", "undisturbed", 1e-9)


def test_a_stopped_worker_ends_the_run_after_the_timeout_and_no_process_is_left():
    keys, timeout = {"algorithm": part("Gated")}, 3
    runs.hold(3)
    with runs.torchrun(2, **keys, timeout=timeout) as launch:
        workers = runs.arrivals(3, 2, launch)
        os.kill(workers[1], signal.SIGSTOP)
        runs.release(3)
        start = time.monotonic()
        assert launch.wait() != 0
        assert time.monotonic() - start < timeout + 30
    assert all(map(runs.is_gone, workers))
    assert launch.output().count("\nerror: ") == launch.output().count("rank 0 lost contact with a peer") == 1
    assert runs.summary()["status"] == "failed"
    assert "resuming after round 2" in command(keys)[1]


def stopped_in_gossip():
    if os.environ["RANK"] == "1":
        World.exchange = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
    return command(timeout=3, transport="p2p")


def test_the_timeout_also_holds_for_sends_and_receives():
    with Ranks(2, stopped_in_gossip) as ranks:
        code, said = ranks.result(0)
        ranks.processes[1].join(PATIENCE)
        assert ranks.processes[1].exitcode == -signal.SIGKILL
    assert code == 1 and "longer than `timeout`" in said
