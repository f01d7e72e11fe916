"""FedProx, the adaptive servers, push-sum and OledFL: against the float64 loop, and against what theory says."""

import json
import logging
import re
import shutil
from functools import partial

import comparison
import numpy as np
import pytest
import torch
from comparison import assert_matches, assert_same_run, batch_norm, dense, pictures
from gpu_runs import assert_like_cpu
from leaves import run_folder
from torch import nn

import dfl_dist
from dfl_dist.algorithms.gossip import DFedAvg
from dfl_dist.algorithms.lookahead import OledFL
from dfl_dist.algorithms.push_sum import SGP
from dfl_dist.topology import Topology

DATA = pictures((1, 9, 4, 7, 5, 3))
run, expected, refusal = (
    partial(f, data=DATA) for f in (comparison.run, comparison.expected, comparison.refusal)
)
DIRECTED = {"topology": "random-directed", "neighbors": 2}
STEP = {"rho": 0.2, "momentum": 0.7, "clip_norm": 0.9, "local_steps": 3, "client_dropout": 0.2}
ADAMW = {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.3, "keep_optimizer_state": True, "rho": 0.1}
SERVER = {"participation": 0.5, "server_lr": 0.03, "beta1": 0.7, "beta2": 0.6, "tau": 0.02}
CASES = {
    "fedprox": STEP | {"algorithm": "fedprox", "mu": 0.7, "participation": 0.5, "server_lr": 1.4},
    "fedadam": STEP | SERVER | {"algorithm": "fedadam"},
    "fedyogi": STEP | SERVER | {"algorithm": "fedyogi"},
    "sgp": STEP | DIRECTED | {"algorithm": "sgp", "Q": 3, "link_failure": 0.2},
    "sgp-plain": DIRECTED | {"algorithm": "sgp", "local_epochs": 1},
    "sgp-adamw": ADAMW | DIRECTED | {"algorithm": "sgp", "local_epochs": 1},
    "dfedpgp": STEP | DIRECTED | {"algorithm": "dfedpgp", "Q": 3, "head": "3", "head_epochs": 2},
    "dfedpgp-adamw": ADAMW | DIRECTED | {"algorithm": "dfedpgp", "local_epochs": 1},
    "oledfl": STEP | {"algorithm": "oledfl", "topology": "ring", "Q": 3, "beta": 0.6},
    "oledfl-adamw": ADAMW | {"algorithm": "oledfl", "topology": "ring", "local_epochs": 1},
}


def rectified():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(60, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)
    )


def copy_in_round_3(line):
    if line["round"] == 3:
        shutil.copytree("whole", "resumed")


@pytest.mark.parametrize("name", CASES)
def test_native_equals_the_loop_and_resumes_with_another_engine_on_other_ranks(name):
    number, keys = list(CASES).index(name), CASES[name] | {"rounds": 4, "eval_every": 0}
    ranks, then = (1, 3)[number % 2], ("eager", "fused", "batched")[number % 3]
    first = keys | {"engine": "native", "checkpoint_every": 2}
    whole = run(first, ranks, rectified, out="whole", callback=copy_in_round_3)
    again = run(keys | {"engine": then}, 4 - ranks, rectified, out="resumed")
    assert again.lines[:2] == whole.lines[:2]  # even the seconds, so these rounds were not run again
    assert [each.summary["resolved"]["engine"] for each in (whole, again)] == ["native", then]
    loop = expected(keys, rectified)
    assert_matches(whole, loop)
    assert_matches(again, loop)


@pytest.mark.parametrize("name", ["fedyogi", "dfedpgp-adamw", "oledfl"])
def test_statistics_are_only_averaged(name):
    assert_matches(run(CASES[name], build=batch_norm), expected(CASES[name], batch_norm))


@pytest.mark.parametrize("algorithm", ["sgp", "dfedpgp"])
def test_a_recorded_step_sees_each_round_s_weights(algorithm):
    assert_like_cpu(algorithm=algorithm, **DIRECTED, clients=5, rounds=3, momentum=0.5)


class Scattered:
    """Client i starts with i² in every weight."""

    def init(self, fed):
        state = super().init(fed)
        for name in state.clients.keys() & {"x", "z"}:
            state.clients[name][:] = fed.initial.new_tensor(list(fed.clients))[:, None] ** 2
        return state


class ScatteredSGP(Scattered, SGP):
    pass


class ScatteredGossip(Scattered, DFedAvg):
    pass


class ScatteredOledFL(Scattered, OledFL):
    pass


def after_mixing(algorithm, **keys):
    """One weight of each client, after rounds that only mix."""
    out = run({"algorithm": algorithm, "lr": 0, "local_steps": 1, "eval_every": 0} | keys).out
    return np.array([dfl_dist.load_weights(out, client)["1.bias"][0].item() for client in range(6)])


def test_sgp_reaches_the_true_mean_where_plain_gossip_agrees_on_another_point():
    pushed, gossiped = (after_mixing(each, **DIRECTED, Q=20) for each in (ScatteredSGP, ScatteredGossip))
    np.testing.assert_allclose(pushed, 55 / 6, rtol=1e-9)
    assert np.ptp(gossiped) < 1e-9 and abs(gossiped[0] - 55 / 6) > 0.5


@pytest.mark.parametrize(("beta", "stable"), [(0.4, True), (0.6, False)])
def test_oledfl_warns_just_where_its_clients_drift_apart(beta, stable, caplog):
    """A ring of six has the eigenvalue -1/3, so the bound is 1/2."""
    weights = after_mixing(ScatteredOledFL, topology="ring", beta=beta, rounds=40)
    assert np.ptp(weights) < 0.01 if stable else np.ptp(weights) > 100
    assert ("only for beta below 0.5," in caplog.text) != stable


def test_by_default_oledfl_agrees_also_on_a_graph_that_allows_little_lookahead(caplog):
    """Two halves that keep a twentieth of their own models have the eigenvalue -0.9, so the bound is 0.053."""
    np.save("halves.npy", 0.05 * np.eye(6) + np.kron([[0, 1], [1, 0]], np.full((3, 3), 0.95 / 3)))
    spreads = [np.ptp(after_mixing(ScatteredOledFL, topology="halves.npy", rounds=n)) for n in (5, 30)]
    assert spreads[1] < spreads[0] and "drive each other apart" not in caplog.text


def test_the_beta_that_oledfl_chose_is_recorded_and_the_run_is_found_with_or_without_it():
    np.save("halves.npy", 0.05 * np.eye(6) + np.kron([[0, 1], [1, 0]], np.full((3, 3), 0.95 / 3)))
    config = dfl_dist.Config(
        algorithm="oledfl",
        topology="halves.npy",
        model="linear",
        dataset="digits",
        local_steps=1,
        rounds=1,
        engine="eager",
    )
    out = dfl_dist.train(config).out
    beta = json.loads((out / "summary.json").read_text())["resolved"]["beta"]
    assert beta == pytest.approx(0.9 * 0.1 / 1.9, abs=1e-6)
    assert (
        dfl_dist.train(config.replace(rounds=2)).out
        == dfl_dist.train(config.replace(rounds=3, beta=beta)).out
        == out
    )


def graph_of(**keys):
    return Topology(dfl_dist.Config(**{"Q": 1} | keys))


@pytest.mark.parametrize(
    "keys",
    [
        {"topology": "grid", "clients": 36, "Q": 3},
        {"topology": "ring", "clients": 30, "Q": 2},
        {"topology": "ring", "clients": 30, "Q": 4, "chebyshev": True},
        {"topology": "random", "clients": 40, "neighbors": 3},
        {"topology": "full", "clients": 7},
        {"topology": "mixed-radix", "clients": 12, "Q": 2},
        {"topology": "exponential", "clients": 100},
        {"topology": "one-peer", "clients": 10, "Q": 2},
        DIRECTED | {"clients": 20},
    ],
    ids=lambda keys: "-".join(map(str, keys.values())),
)
def test_the_bound_is_where_a_round_begins_to_magnify_disagreement(keys, caplog):
    graph, identity = graph_of(**keys), np.eye(keys["clients"])
    product = identity
    for step in graph.accelerated(1):
        product = step @ product
    OledFL(1e6).choose_keys(graph)
    limit = float(re.search(r"beta below (\S+),", caplog.text)[1])
    below, above = (
        np.abs(np.linalg.eigvals(product + beta * (product - identity))).max()
        for beta in (0.99 * limit, 1.01 * limit)
    )
    assert below < 1 + 1e-9 < above


@pytest.mark.parametrize("keys", [{"clients": 1}, {"clients": 1001, "topology": "exponential"}])
def test_no_bound_is_claimed_where_there_is_none_to_measure(keys, caplog):
    OledFL(5).choose_keys(graph_of(**keys))
    assert "oledfl" not in caplog.text


def test_without_their_own_term_they_are_the_methods_that_they_build_on():
    keys = {"local_epochs": 1, "rounds": 2}
    for ours, theirs, more in [
        ({"algorithm": "fedprox", "mu": 0}, "fedavg", {"participation": 0.5}),
        ({"algorithm": "oledfl", "beta": 0}, "dfedsam", {"topology": "ring"}),
    ]:
        assert_same_run(run(keys | more | ours), run(keys | more | {"algorithm": theirs}))


@pytest.mark.parametrize(
    ("head", "private"),
    [(None, {"5.weight", "5.bias"}), ("1.bias, 3", {"1.bias", "3.weight"}), ("*.bias", {"1.bias", "5.bias"})],
)
def test_only_the_body_is_shared(head, private, caplog):
    caplog.set_level(logging.INFO, "dfl_dist")
    out = run({"algorithm": "dfedpgp", "topology": "full", "head": head, "rounds": 1, "local_epochs": 1}).out
    one, other = (dfl_dist.load_weights(out, client) for client in (1, 2))
    assert {name for name in one if not torch.allclose(one[name], other[name], 0, 1e-12)} == private
    assert f"each client keeps its own {', '.join(name for name in one if name in private)}" in caplog.text


def test_a_head_must_exist_and_leave_a_body():
    keys = {"algorithm": "dfedpgp", "topology": "ring"}
    assert "'5.wieght' matches no trainable parameter. Did you mean 5.weight" in refusal(
        keys | {"head": "5.wieght"}
    )
    assert "'' matches no trainable parameter" in refusal(keys | {"head": "5,"})
    assert "nothing to share" in refusal(keys, build=lambda: nn.Sequential(nn.Flatten(), nn.Linear(60, 3)))


@pytest.mark.parametrize(
    ("algorithm", "key", "value"),
    [
        ("fedprox", "mu", -0.1),
        ("fedprox", "mu", "nan"),
        ("fedprox", "mu", True),
        ("fedadam", "beta1", 1),
        ("fedyogi", "beta2", -0.5),
        ("fedyogi", "tau", 0),
        ("dfedpgp", "head_epochs", 0),
        ("dfedpgp", "head_epochs", 1.5),
        ("oledfl", "beta", -1),
        ("oledfl", "beta", "inf"),
    ],
)
def test_a_setting_out_of_range_is_refused(algorithm, key, value):
    with pytest.raises(dfl_dist.InputError, match=f"^{key} (must|needs)"):
        dfl_dist.Config(algorithm=algorithm, **{key: value})


def test_a_setting_names_the_run_unless_it_is_the_default():
    unset, default, other = (
        run_folder(dfl_dist.Config(algorithm="fedprox", **keys)) for keys in ({}, {"mu": "0.01"}, {"mu": 1})
    )
    assert unset == default != other
    keys = {"algorithm": "fedprox", "rounds": 1, "local_epochs": 1}
    assert run(keys, out="run").summary["resolved"]["mu"] == 0.01
    assert "mu was 0.01, and is now 1" in refusal(keys | {"mu": 1, "rounds": 2}, out="run")


def scaled_loss(outputs, labels, mu: float = 1.0):
    return mu * nn.functional.cross_entropy(outputs, labels, reduction="none")


def test_the_algorithm_and_a_users_loss_each_get_their_own_key_of_one_name():
    keys = {"algorithm": "fedprox", "participation": 0.5, "local_epochs": 2}
    outcome = run(keys | {"loss": scaled_loss, "loss.mu": 0.5, "algorithm.mu": 0.3})
    assert_matches(outcome, expected(keys | {"mu": 0.3}, dense, loss=partial(scaled_loss, mu=0.5)))


class Scaled(dfl_dist.Algorithm):
    def __init__(self, shape: str):
        self.shape = shape

    def round(self, fed, state):
        x = state.clients["x"]
        fed.train(x, step_scale={"number": 2.0, "rows": x, "short": x[:2, 0]}[self.shape])


@pytest.mark.parametrize("shape", ["number", "rows", "short"])
def test_step_scale_needs_one_number_for_each_client(shape):
    assert re.match(
        "algorithm: step_scale .* for each client", refusal({"algorithm": Scaled, "shape": shape})
    )
