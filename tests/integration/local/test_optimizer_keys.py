"""What a user is told of the optimizer's and the schedule's keys, and what a kept state is reckoned to cost."""

import logging

import pytest
from comparison import KEYS, assert_same_run, dense, pictures, refusal, run, seeded

import dfl_dist
from dfl_dist import algorithms
from dfl_dist.cluster.checks import _cost
from dfl_dist.training.preparation import memory
from dfl_dist.training.preparation.plan import plan_run

ADAM = {"optimizer": "adam", "lr": 0.001}
RING = {"algorithm": "dfedavg", "topology": "ring", "local_epochs": 1}


@pytest.mark.parametrize(
    ("keys", "idle"),
    [
        (ADAM, {"momentum": 0.5}),
        ({}, {"betas": (0.5, 0.6)}),
        ({"optimizer": "nesterov"}, {"adam_eps": 0.1}),
        ({"lr_schedule": "cosine"}, {"lr_decay": 0.5}),
        ({}, {"keep_optimizer_state": True}),
    ],
)
def test_a_key_without_effect_warns_and_leaves_the_same_run(keys, idle, caplog):
    plain = algorithms.resolve(dfl_dist.Config(**keys))
    assert not caplog.messages
    assert algorithms.resolve(dfl_dist.Config(**keys, **idle)).to_dict() == plain.to_dict()
    ((name, value),), (message,) = idle.items(), caplog.messages
    assert message.startswith(f"{name}={value} has no effect under")


def test_an_algorithms_momentum_does_not_suit_adam(caplog):
    assert algorithms.resolve(dfl_dist.Config(**ADAM | {"algorithm": "dfedavgm"})).momentum == 0
    assert len(caplog.messages) == 1 and "of dfedavgm" in caplog.text


@pytest.mark.parametrize(("optimizer", "lr"), [("sgd", 0.1), ("adam", 0.001), ("adamw", 0.001)])
def test_the_default_rate_suits_the_optimizer(optimizer, lr):
    config = dfl_dist.Config(optimizer=optimizer, clients=4, rounds=1, local_steps=1, engine="eager")
    assert dfl_dist.train(config).metrics[0]["lr"] == lr


class Heavy(dfl_dist.Algorithm):
    defaults = {"momentum": 0.6}


@pytest.mark.parametrize(
    ("keys", "momentum"), [({}, 0.9), ({"momentum": 0.3}, 0.3), ({"algorithm": f"{__name__}:Heavy"}, 0.6)]
)
def test_nesterovs_momentum(keys, momentum):
    assert algorithms.resolve(dfl_dist.Config(optimizer="nesterov", **keys)).momentum == momentum


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"warmup_rounds": 4}, "warmup_rounds=4 is more than rounds=3"),
        ({"optimizer": "nesterov", "momentum": 0}, "needs a momentum above 0"),
    ],
)
def test_keys_without_meaning_are_refused(keys, reason):
    assert reason in refusal(RING | keys)


def test_a_run_may_be_all_warm_up_and_its_start_says_so(caplog):
    caplog.set_level(logging.INFO, "dfl_dist")
    outcome = run(RING | ADAM | {"lr": 0.003, "lr_schedule": "cosine", "warmup_rounds": 3})
    assert [line["lr"] for line in outcome.lines] == pytest.approx([0.001, 0.002, 0.003])
    assert "adam, lr 0.003 (cosine after 3 rounds of warm-up)" in caplog.text


class OwnsTheKeys(dfl_dist.Algorithm):
    def __init__(self, optimizer="", betas=0, lr_schedule="", warmup_rounds=0, keep_optimizer_state=False):
        assert (optimizer, betas, warmup_rounds, keep_optimizer_state) == ("adam", 7, 99, True)


def test_a_users_keys_of_these_names_set_nothing_else(caplog):
    own = {"optimizer": "adam", "betas": 7, "lr_schedule": "cosine", "warmup_rounds": 99}
    own = {f"algorithm.{name}": value for name, value in (own | {"keep_optimizer_state": True}).items()}
    own["algorithm"] = f"{__name__}:OwnsTheKeys"
    assert_same_run(run(RING | own | {"momentum": 0.5}), run(RING | {"momentum": 0.5}))
    assert "no effect" not in caplog.text


@pytest.mark.parametrize(
    ("keys", "models"), [(ADAM, 2 * 12), ({"momentum": 0.5}, 12), (ADAM | {"algorithm": "pooled"}, 2)]
)
def test_the_estimates_of_memory_and_disk_count_a_kept_state(keys, models):
    def estimates(kept):
        config = dfl_dist.Config(**KEYS | keys, keep_optimizer_state=kept)
        plan = plan_run(config, model=seeded(dense), dataset=pictures())
        return sum(map(memory.total, memory.estimate(plan, ranks=3))), _cost(plan, 0).disk_bytes

    more = [kept - fresh for kept, fresh in zip(estimates(True), estimates(False), strict=True)]
    assert more == [models * 557 * 8] * 2
