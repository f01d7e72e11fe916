"""No work is lost to an evaluation, none is overwritten, and a message's advice is true."""

import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import fault_parts as runs
import pytest
from fault_parts import assert_same_run, checkpoints, command, summary, train
from standing_ranks import on_ranks
from torch.nn import functional

import dfl_dist

FRAGILE = {"loss": f"{__name__}:fragile", "checkpoint_every": 0, "eval_every": 2, "rounds": 4}


@pytest.fixture(autouse=True)
def _data(_in_scratch_folder):
    runs.write_data()


def fragile(outputs, labels):
    """Fails in evaluation, on the last rank alone, once so many rounds as the file `fail` says are logged."""
    is_last = int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1))
    if not outputs.requires_grad and is_last and Path("fail").exists() and Path("run/metrics.jsonl").exists():
        assert len(runs.metrics()) < int(Path("fail").read_text())
    return functional.cross_entropy(outputs, labels, reduction="none")


def outcome(keys):
    try:
        return train(**keys).status
    except (AssertionError, dfl_dist.RunError):
        return "failed"


@pytest.mark.parametrize(
    ("logged", "saved", "keep"), [(1, 2, "checkpoint"), (3, 4, "checkpoint"), (3, 4, "model")]
)
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_failed_evaluation_loses_no_round_and_is_made_up_for(ranks, logged, saved, keep):
    # The small test set is one chunk, on rank 0. The last rank evaluates only its clients' own models.
    keys = FRAGILE | {"keep": keep, "engine": "eager", "model": "linear", "client_eval_every": 2}
    Path("fail").write_text(str(logged))
    assert on_ranks(ranks, outcome, keys) == "failed"
    assert (summary()["status"], checkpoints()) == ("failed", [f"round-{saved:06d}"])
    Path("fail").unlink()
    seen = []
    resumed, whole = train(seen.append, **keys), train(**keys, out="whole")
    assert [line["round"] for line in seen] == list(range(saved + 1, 5))
    for ours, theirs in zip(resumed.metrics, whole.metrics, strict=True):
        unrepeatable = dict.fromkeys(runs.UNREPEATABLE, 0)
        assert ours | unrepeatable == pytest.approx(theirs | unrepeatable, rel=1e-6)


def test_a_failed_callback_loses_no_round():
    with pytest.raises(ZeroDivisionError):
        train(lambda line: 1 / (line["round"] - 3), checkpoint_every=0, rounds=5)
    assert checkpoints() == ["round-000003"]
    train(rounds=5)
    train(rounds=5, out="whole")
    assert_same_run("run", "whole")


def leave_in_round_3():
    try:
        train(lambda line: line["round"] == 3 and sys.exit(7), checkpoint_every=0, rounds=5)
    except SystemExit as leaving:
        return leaving.code


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_callback_that_exits_loses_no_round(ranks):
    assert on_ranks(ranks, leave_in_round_3) == 7
    assert (summary()["status"], checkpoints()) == ("interrupted", ["round-000003"])


def test_a_callback_may_change_the_working_directory(tmp_path):
    Path("elsewhere").mkdir()
    assert train(lambda _: os.chdir(tmp_path / "elsewhere"), checkpoint_every=1).status == "finished"
    assert summary(tmp_path / "run")["status"] == "finished" and not os.listdir()


def test_under_nohup_a_hang_up_changes_nothing():
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(lambda _: os.kill(os.getpid(), signal.SIGHUP)).status == "finished"
    finally:
        signal.signal(signal.SIGHUP, earlier)


@pytest.mark.parametrize("when", [2, 4])
@pytest.mark.parametrize("fate", ["removed", "moved", "replaced"])
def test_a_run_whose_folder_is_gone_stops_and_writes_nothing(fate, when):
    train(out="other", lr=0.5)
    theirs = {}

    def interfere(line):
        if line["round"] == when:
            shutil.move("run", "moved") if fate == "moved" else shutil.rmtree("run")
            if fate == "replaced":
                shutil.copytree("other", "run")
                theirs.update(runs.contents())

    with pytest.raises(dfl_dist.RunError, match="removed or replaced"):
        train(interfere, rounds=4, checkpoint_every=1)
    assert runs.contents() == theirs if fate == "replaced" else not Path("run").exists()


def test_a_removed_log_is_written_again_whole():
    train(lambda line: line["round"] == 2 and Path("run/metrics.jsonl").unlink(), rounds=4)
    assert [line["round"] for line in runs.metrics()] == [1, 2, 3, 4]


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_full_disk_speaks_of_a_checkpoint_only_if_there_is_one(has_checkpoint):
    def fill(line):
        if line["round"] == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(dfl_dist.RunError, match="cannot write") as failure:
            train(fill, rounds=4, checkpoint_every=int(has_checkpoint))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ("unharmed" in str(failure.value)) == has_checkpoint == bool(checkpoints())


def too_large(input_shape, num_classes):
    raise MemoryError


def test_memory_that_runs_out_is_one_message():
    code, said = command(model=f"{__name__}:too_large")
    assert code == 1 and "memory ran out" in said and "Traceback" not in said
