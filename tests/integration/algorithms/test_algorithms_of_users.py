"""The verbs, as users' algorithms meet them: right numbers on any ranks, or else a refusal."""

import re
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from comparison import assert_matches, assert_same_run, batch_norm, expected, refusal, run
from own_algorithms import LocalAdam
from paths import ROOT

import dfl_dist

PAGE = ROOT / "docs" / "extending.md"
RING = {"topology": "ring", "local_epochs": 1}


def example(name):
    """Save the page's example that begins with this file name."""
    (text,) = re.findall(rf"```python\n(# {name}\n.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    Path(name).write_text(text, encoding="utf-8")
    return text


class ProxLoop(reference.Loop):
    def train(self, client):
        return super().train(client, lambda y: self.keys.mu * (y - self.x[client]))


def test_the_documented_fedprox():
    text = example("fedprox.py")
    assert len(text.splitlines()) <= 30
    assert "rank" not in text
    keys = RING | {
        "algorithm": "fedprox:FedProx",
        "mu": 2.0,
        "rho": 0.1,
        "momentum": 0.5,
        "engine": "batched",
    }
    loop = expected(keys, loop=ProxLoop)
    for ranks in (1, 3):
        outcome = run(keys, ranks)
        assert outcome.summary["resolved"]["engine"] == "batched"
        assert_matches(outcome, loop)


def test_the_documented_loss_with_a_scalar():
    example("focal.py")
    (line,) = run(RING | {"loss": "focal:focal", "gamma": 1, "rounds": 1}).lines
    assert line["test_accuracy"] < line["top2_accuracy"] < 1


def test_the_documented_script(capsys):
    names = {}
    exec(example("script.py"), names)
    assert names["result"].summary["resolved"]["clients"] == 10
    assert names["result"].metrics[-1]["test_accuracy"] > 0.8
    assert f"5 {names['result'].metrics[-1]['train_loss']}" in capsys.readouterr().out


class ChocoLoop(reference.Loop):
    def begin(self):
        self.public = self.x.clone()

    def round(self):
        z, _ = self.train_all()
        for client in np.flatnonzero(self.present):
            sent = (z - self.public)[client].abs().argsort(descending=True)[: self.keys.k]
            self.public[client, sent] = z[client, sent]
        (w,) = self.matrices()
        for i in range(self.m):
            pull = sum(w[i, j] * (self.public[j] - self.public[i]) for j in range(self.m))
            self.x[i] = z[i] + self.keys.gamma * pull
        self.count([w], self.keys.k * 12)


class PushSumLoop(reference.Loop):
    """It keeps the biased body u, as push-sum is usually written."""

    def begin(self):
        self.head = torch.arange(self.x.shape[1]) >= sum(self.sizes[:-2])
        self.u, self.mass = self.x[:, ~self.head], torch.ones(self.m, 1, dtype=torch.float64)

    def gradient(self, *args, **options):
        loss, g = super().gradient(*args, **options)
        return loss, g * self.moving

    def descend(self, client, batches):
        losses = []
        for batch in batches:
            loss, d = self.direction(client, self.x[client].clone(), batch)
            self.x[client, self.head] -= self.rate * (d * self.moving)[self.head]
            self.u[client] -= self.rate * (d * self.moving)[~self.head]
            self.x[client, ~self.head] = self.u[client] / self.mass[client]
            losses.append(loss)
        self.losses.append(np.mean(losses))

    def round(self):
        for client in np.flatnonzero(self.present):
            self.moving = self.head
            self.descend(client, self.batches(client, steps=2 * -(-len(self.data[client][1]) // 4)))
            self.moving = ~self.head
            self.descend(client, self.batches(client, suffix="/1"))
        for w in self.matrices():
            pushes = torch.from_numpy((w > 0) / (w > 0).sum(axis=0))
            self.u, self.mass = pushes @ self.u, pushes @ self.mass
            self.count([w], 8 * (self.u.shape[1] + 1))
        self.x[:, ~self.head] = self.u / self.mass


class AdamLoop(reference.FedAvg):
    """With torch's own Adam."""

    def begin(self):
        self.keys.participation = 0.5
        self.weights = [self.x[0].clone() for _ in range(self.m)]
        self.optimizers = [torch.optim.Adam([y], betas=(0.9, 0.99), eps=1e-3) for y in self.weights]

    def train(self, client, correction):
        y, losses = self.weights[client].copy_(self.x[client]), []
        self.optimizers[client].param_groups[0]["lr"] = self.rate
        for batch in self.batches(client):
            loss, y.grad = self.direction(client, y, batch)
            self.optimizers[client].step()
            losses.append(loss)
        self.losses.append(np.mean(losses))
        return y, None


class AdamInPlace(LocalAdam):
    def moments(self, d, own):
        return {}

    def step(self, y, d, lr, own):
        own["m"].lerp_(d, 0.1), own["v"].lerp_(d * d, 0.01), own["steps"].add_(1)
        return super().step(y, d, lr, own)


PLACES = [(1, "eager"), (1, "batched"), (3, "fused")]
UNRELIABLE = {"local_epochs": 1, "client_dropout": 0.3, "rho": 0.1}


def check(keys, loop, places=PLACES, **options):
    loop = expected(keys, loop=loop, **options)
    for ranks, engine in places:
        outcome = run(keys | {"engine": engine}, ranks, **options)
        assert outcome.summary["resolved"]["engine"] == engine
        assert_matches(outcome, loop)
    return outcome, loop


def test_choco():
    keys = UNRELIABLE | {"algorithm": "own_algorithms:Choco", "topology": "grid", "k": 40, "gamma": 0.6}
    outcome, loop = check(keys, ChocoLoop)
    wanted = (loop.x - loop.public).norm(dim=1).mean().item()
    assert outcome.lines[-1]["compression_error"] == pytest.approx(wanted, rel=1e-9)


def test_push_sum_with_a_private_head():
    graph = {"topology": "random-directed", "neighbors": 2, "Q": 2}
    _, loop = check(UNRELIABLE | graph | {"algorithm": "own_algorithms:PushSum", "head": "5."}, PushSumLoop)
    assert loop.mass.std() > 0.1


@pytest.mark.parametrize(
    "name", ["own_algorithms:LocalAdam", f"{__name__}:AdamInPlace"], ids=["pure", "in place"]
)
def test_local_adam(name):
    check(UNRELIABLE | {"algorithm": name, "lr": 0.01}, AdamLoop)


def test_buffers_take_a_servers_weights_also_from_a_mean_of_differences():
    keys = UNRELIABLE | {"algorithm": "own_algorithms:LocalAdam", "lr": 0.01}
    check(keys, AdamLoop, [(3, "eager")], build=batch_norm)


class AveragedRows(dfl_dist.Algorithm):
    def round(self, fed, state):
        x = fed.train(state.clients["x"])
        x[:] = fed.mean(x, weights=fed.sample_counts)


def test_buffers_are_averaged_where_clients_keep_rows_but_use_a_server():
    keys = RING | {"algorithm": f"{__name__}:AveragedRows"}
    loop = expected(keys, batch_norm, loop=reference.FedAvg)
    assert_matches(run(keys, 3, batch_norm), loop)


class Noisy(dfl_dist.Algorithm):
    def round(self, fed, state):
        for row, client in zip(state.clients["x"], fed.clients, strict=True):
            row += torch.from_numpy(fed.rng("noise", client).normal(0, 0.01, len(row)))
        super().round(fed, state)
        fed.log("drawn", fed.active_count)
        fed.log("samples", fed.sample_counts[fed.active])


def test_random_numbers_and_scalars_do_not_depend_on_the_ranks(caplog):
    keys = RING | {"algorithm": f"{__name__}:Noisy", "client_dropout": 0.7}
    alone = run(keys)
    assert "global generator" not in caplog.text
    assert_same_run(run(keys, 3), alone)
    for line in alone.lines:
        assert line["drawn"] * line["samples"] == pytest.approx(line["gradient_evaluations"])


class Mistaken(dfl_dist.Algorithm):
    """A round that is one line of text."""

    def __init__(self, line: str):
        self.line = line

    def init(self, fed):
        return dfl_dist.State({"x": fed.for_each_client(fed.initial)}, {"shared": fed.initial})

    def round(self, fed, state):
        exec(self.line, {"fed": fed, "torch": torch, **state.clients, **state.shared})


def mistaken(line, **keys):
    return RING | {"algorithm": f"{__name__}:Mistaken", "line": line} | keys


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("if 0 in fed.clients: fed.mean(x)", "rank 0 has reached mean.* rank 1 the end of round 1"),
        ("if 0 not in fed.clients: fed.train(x)", "rank 0 has reached the end of round 1.* rank 1 train"),
        ("fed.gossip(x, message_bytes=fed.clients[0])", "gossip.*message_bytes=0.* rank 1 gossip"),
        ("fed.log('size', fed.train(x).norm())", "the scalar size is .* on rank 0, but .* on rank 1"),
        ("shared.copy_(fed.train(x).mean(0))", r"state.shared\['shared'\] is .* on rank 0, but"),
    ],
)
def test_ranks_that_part_ways_are_refused(line, message):
    assert re.search(message, refusal(mistaken(line), 3))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fed.train(shared.expand(len(fed.clients), -1))", "changes x, whose rows share"),
        (
            "fed.train(x, carry={'h': shared.expand(12, -1)}, accumulate=lambda d, own: {'h': d})",
            "changes carry.*whose rows share",
        ),
        ("fed.train(x, carry={'c': shared})", "needs a row for each client"),
        ("fed.train(x, carry={'start': x})", "cannot hold"),
        ("fed.train(x[:, 1:])", "a model has"),
        ("fed.train(x, only=['head'])", "no trainable parameter"),
        ("fed.train(x, epochs=0)", "at least 1"),
        ("fed.gossip(shared)", "a row for each"),
        ("fed.gossip(x > 0)", "float tensors"),
        ("fed.gossip(x, weights='doubly')", "'doubly'"),
        ("fed.mean(x, weights=fed.sample_counts[1:])", "one weight for each"),
        ("fed.log('test_accuracy', 1)", "no built-in metric"),
        ("fed.log('personal_val_auprc', 1)", "no built-in metric"),
        ("fed.log('client_rmse_worst', 1)", "no built-in metric"),
        ("fed.gossip([x])", "only tensors can be sent"),
        ("fed.log('x', x)", "a number or a vector"),
        ("fed.log('x', 'text')", "must be a number"),
    ],
)
def test_a_misused_verb_is_refused(line, message):
    assert re.search(message, refusal(mistaken(line, eval_every=0, engine="eager")))


@pytest.mark.parametrize(
    ("line", "name", "ranks"),
    [
        ("fed.active[::2] = False; fed.train(x); fed.active[:] = True", "active", 1),
        ("if 0 in fed.clients: fed.active.numpy()[0] = False", "active", 3),
        ("fed.active = ~fed.active", "active", 1),
        ("fed.train(x); fed.sample_counts *= 2", "sample_counts", 1),
        ("if 11 in fed.clients: fed.step_counts.zero_()\nfed.gossip(x)", "step_counts", 3),
        ("fed.lr /= 2", "lr", 1),
        ("fed.round = 0", "round", 1),
        ("fed.buffers = fed.buffers * 2", "buffers", 1),
    ],
)
def test_what_the_run_sets_cannot_be_changed(line, name, ranks):
    assert f"it changes fed.{name}," in refusal(mistaken(line), ranks)


def test_what_an_algorithm_is_handed_is_its_own_copy():
    keys, usual = {"attackers": 2, "attack": "sign-flip", "rounds": 2}, "fed.train(x); fed.gossip(x)"
    spoiling = (
        "fed.initial.zero_(); fed.attacker_ids.clear(); fed.eigenvalues()[:] = 0; fed.buffers *= 1\n"
        "for _, senders, weights, (rows,) in fed.exchange(x): senders.zero_(), weights.zero_(), rows.zero_()\n"
    )
    assert_same_run(
        run(mistaken(spoiling + usual, **keys)), run(mistaken(f"fed.exchange(x); {usual}", **keys))
    )


def test_a_scalar_may_have_a_name_that_only_resembles_a_metrics():
    names = ["accuracy", "train_f1", "test_top5", "client_loss_mean", "val_loss_ratio"]
    (line,) = run(mistaken(f"for name in {names}: fed.log(name, 7)", rounds=1)).lines
    assert [line[name] for name in names] == [7] * 5


def test_a_mean_over_nobody_is_refused():
    assert "if fed.active_count" in refusal(mistaken("fed.mean(fed.train(shared))", client_dropout=1))


def test_the_global_generator_gives_a_warning(caplog):
    run(mistaken("x += torch.randn_like(x)", rounds=2))
    assert caplog.text.count("Use fed.rng") == 1
