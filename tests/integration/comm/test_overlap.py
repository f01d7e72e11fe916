"""Gossip behind training: the same result, rows that really travel meanwhile, and NCCL's rules."""

from itertools import chain

import comparison
import gpu_runs
import pytest
from comparison import assert_matches, expected, pictures
from nccl_rules import Recorder, replay
from standing_ranks import on_ranks

import dfl_dist
from dfl_dist.comm import mixer
from dfl_dist.comm import world as world_module
from dfl_dist.comm.join import join
from dfl_dist.local.engine import StepEngine

DATA = pictures([3, 4] * 18)
RING = {"algorithm": "dfedsam", "topology": "ring", "local_steps": 1, "rounds": 2, "engine": "eager"}


def recorded_run(keys, build, failing_client=None):
    """The outcome, each rank's calls, and the clients that each trained during a transfer."""
    world, train, real, size = join("cpu", 60), StepEngine.train, world_module.dist, mixer.CHUNK_BYTES["cpu"]
    recorder, meanwhile = Recorder(world.rank, world.size, live=True), []

    def watched(engine, call):
        if recorder.in_flight:
            meanwhile.extend(engine.work.first_client + row for row in call.rows)
            if failing_client in meanwhile:
                raise dfl_dist.InputError("a sample is bad")
        return train(engine, call)

    world_module.dist, StepEngine.train, mixer.CHUNK_BYTES["cpu"] = recorder, watched, 1
    try:
        outcome = comparison._train(comparison.KEYS | keys, build, DATA, "run", None)
    finally:
        world_module.dist, StepEngine.train, mixer.CHUNK_BYTES["cpu"] = real, train, size
    return outcome, *zip(*world.gather([recorder.finish(), meanwhile]), strict=True)


@pytest.mark.parametrize(
    ("keys", "build"),
    [
        ({}, comparison.dense),
        ({"Q": 3, "client_dropout": 0.3, "mgs": "stepwise"}, comparison.batch_norm),
        ({"Q": 2, "chebyshev": True, "momentum": 0.5, "keep_optimizer_state": True}, comparison.dense),
        ({"topology": "one-peer", "rounds": 3}, comparison.dense),
    ],
)
def test_it_equals_the_plain_loop_and_obeys_nccls_rules(keys, build):
    keys = RING | keys | {"eval_every": 0, "eval_clients": 1}
    outcome, calls, meanwhile = on_ranks(3, recorded_run, keys, build)
    assert_matches(outcome, expected(keys, build, DATA))
    replay(calls)
    assert any(meanwhile)
    if keys["topology"] == "ring" and "client_dropout" not in keys:
        assert sorted(chain(*meanwhile)) == sorted(2 * list(set(range(36)) - {0, 11, 12, 23, 24, 35}))
        assert outcome.lines[0]["wire_bytes"] == 6 * 557 * 8 * keys.get("Q", 1)


@pytest.mark.parametrize("keys", [{"topology": "grid"}, {"compressor": "quantize"}, {"engine": "batched"}])
def test_no_one_trains_meanwhile_where_many_rows_cross_a_rule_applies_or_all_train_together(keys):
    outcome, _, meanwhile = on_ranks(3, recorded_run, RING | keys | {"rounds": 1}, comparison.dense)
    assert outcome.status == "finished" and not any(meanwhile)


def test_an_error_during_a_transfer_reaches_all_ranks():
    outcome, calls, _ = on_ranks(3, recorded_run, RING, comparison.dense, 15)
    assert outcome.summary["message"] == "on rank 1: a sample is bad"
    replay(calls)


def test_the_pretended_gpu_gives_the_cpus_result():
    gpu_runs.assert_like_cpu(ranks=3, clients=27, engine="eager", algorithm="dfedavg")
