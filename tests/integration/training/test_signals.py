"""Signals, and errors on one rank: all ranks end together, and one says why."""

import os
import signal
import sys
import threading
from pathlib import Path

import fault_parts as runs
import pytest
import torch
from fault_parts import assert_same_run, command, part, summary, train
from launching import wait_until
from ranks import Ranks, run_ranks

import dfl_dist
from dfl_dist.store import folder

GATED = {"algorithm": part("Gated"), "checkpoint_every": 0}
SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR2, signal.SIGHUP]


@pytest.fixture(autouse=True)
def _data(_in_scratch_folder):
    runs.write_data()


def assert_saved_after_round_3_and_resumes():
    assert (summary()["status"], summary()["round"], runs.checkpoints()) == (
        "interrupted",
        3,
        ["round-000003"],
    )
    assert "resuming after round 3" in command(GATED)[1]
    command(GATED, out="whole")
    assert_same_run("run", "whole", 1e-9)


def hearing_sighup(keys):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    return command(keys)


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_signal_to_one_rank_makes_all_save_at_the_rounds_end(number):
    runs.hold(3)
    with Ranks(3, hearing_sighup, GATED) as ranks:
        os.kill(runs.arrivals(3, 3)[2], number)
        runs.release(3)
        (code, said), *others = [ranks.result(rank) for rank in range(3)]
    assert code == 75 and "interrupted after round 3" in said and others == [(75, "")] * 2
    assert_saved_after_round_3_and_resumes()


def sending(*numbers):
    def callback(line):
        for number in numbers if line["round"] == 3 else ():
            signal.raise_signal(number)

    return callback


def test_from_python_repeated_signals_raise_interrupted_and_the_handlers_are_given_back():
    handlers = list(map(signal.getsignal, SIGNALS))
    with pytest.raises(dfl_dist.Interrupted) as caught:
        train(sending(*[signal.SIGTERM] * 3), **GATED)
    assert (caught.value.code, caught.value.signal, len(caught.value.result.metrics)) == (
        75,
        signal.SIGTERM,
        3,
    )
    assert list(map(signal.getsignal, SIGNALS)) == handlers
    assert_saved_after_round_3_and_resumes()


def test_a_second_ctrl_c_does_not_wait_and_claims_no_save():
    with pytest.raises(KeyboardInterrupt):
        train(sending(signal.SIGINT, signal.SIGINT))
    assert summary()["status"] == "failed" and "resuming after round 2" in command()[1]


def test_a_run_works_outside_the_main_thread():
    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert summary()["status"] == "finished"


def into_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    sys.stdout, sys.stderr = open(writer, "w"), open(os.dup(writer), "w")  # noqa: SIM115
    return train(neighbors=10).status


def test_a_closed_pipe_ends_no_run():
    assert run_ranks(1, into_a_closed_pipe) == ["finished"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_when_torchrun_is_ended_its_ranks_save_and_free_the_folder(number):
    runs.hold(3)
    with runs.torchrun(2, **GATED) as launch:
        workers = runs.arrivals(3, 2, launch)
        os.kill(launch.pid, number)
        # torchrun logs a signal just before it sends it, so once the second is logged, the first rank has its own.
        wait_until(lambda: launch.has_ended() or launch.output().count("closing signal") == 2)
        runs.release(3)
        wait_until(lambda: all(map(runs.is_gone, workers)))
    assert launch.output().count("interrupted after round 3") == 1 and not folder.is_live(Path("run"))
    assert_saved_after_round_3_and_resumes()


def fail_at(place):
    if os.environ.get("FAIL") == f"{place} on rank {os.environ.get('RANK')}":
        raise ZeroDivisionError("the cause")


def failing_model(input_shape, num_classes):
    fail_at("model")
    return runs.normed(input_shape, num_classes)


class Failing(dfl_dist.Algorithm):
    def init(self, fed):
        fail_at("init")
        return super().init(fed)

    def round(self, fed, state):
        def at(place):
            if fed.round == 3:
                fail_at(place)

        at("round")
        fed.train(state.clients["x"], project=lambda y, own: at("hook") or y)
        at("between")
        fed.gossip(state.clients["x"])
        at("end")


FAILING = {
    "algorithm": f"{__file__}:Failing",
    "model": f"{__file__}:failing_model",
    "rounds": 3,
    "local_steps": 1,
}
PLACES = ["model", "init", "round", "hook", "between", "end"]


def failing_in_turn():
    """The ranks stay in step, so the same processes can go on to the next run."""
    outcomes = {}
    for place in PLACES:
        for rank in (0, 2):
            os.environ["FAIL"] = f"{place} on rank {rank}"
            outcomes[place, rank] = command(FAILING, out=f"{place}-{rank}")
    return outcomes


def test_an_error_on_one_rank_ends_all_and_is_shown_once_with_its_cause():
    first, *others = run_ranks(3, failing_in_turn)
    for (place, rank), (code, said) in first.items():
        assert code == 1 and f"error: on rank {rank}: Traceback" in said
        assert said.count("ZeroDivisionError: the cause") == 1
        assert [other[place, rank] for other in others] == [(1, "")] * 2
        if place not in ("model", "init"):
            assert summary(f"{place}-{rank}")["status"] == "failed"
            assert "resuming after round 2" in command(FAILING, out=f"{place}-{rank}")[1]


def with_a_failing_callback():
    with pytest.raises(dfl_dist.RunError, match=r"(?s)on rank 0: .*ZeroDivisionError"):
        train(lambda line: 1 / (6 - line["round"]))
    return train().status


def test_an_error_in_the_callback_reaches_every_rank():
    assert run_ranks(2, with_a_failing_callback) == ["finished"] * 2


def test_the_callback_may_take_gradients():
    weight = torch.zeros((), requires_grad=True)
    train(lambda line: (2 * weight).backward())
    assert weight.grad == 12


def without_rank_1():
    return command(timeout=1) if os.environ["RANK"] == "0" else None


def test_a_rank_that_never_comes_ends_the_wait():
    code, said = run_ranks(2, without_rank_1)[0]
    assert code == 1 and "rank 0 could not reach its peers" in said
