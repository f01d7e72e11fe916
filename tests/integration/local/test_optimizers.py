"""Every optimizer and schedule against torch.optim: with every algorithm and engine, and across a resume."""

import shutil
from functools import partial

import comparison
import numpy as np
import pytest
import reference
import torch
from comparison import assert_matches, convolutional, dense, pictures
from gpu_runs import assert_like_cpu, train
from sampling import pairs
from torch import nn

import dfl_dist
from dfl_dist.config.keys import BUILT_IN
from dfl_dist.store.checkpoint import list_checkpoints

OPTIMIZERS = {
    "momentum": {"momentum": 0.7},
    "nesterov": {"optimizer": "nesterov", "lr": 0.05},
    "adam": {"optimizer": "adam", "lr": 0.01},
    "adamw": {"optimizer": "adamw", "lr": 0.01, "betas": (0.8, 0.95), "adam_eps": 1e-4, "weight_decay": 0.3},
}
SCHEDULES = {
    "exponential": {},
    "cosine": {"lr_schedule": "cosine"},
    "warm-exponential": {"warmup_rounds": 2},
    "warm-cosine": {"lr_schedule": "cosine", "warmup_rounds": 2},
}
ENGINES = ("eager", "batched", "fused", "channels-last", "native")
SAM = {"algorithm": "dfedsam-mgs", "topology": "ring", "rho": 0.1, "local_epochs": 1}
run, expected = (partial(f, data=pictures((1, 9, 4, 7, 5))) for f in (comparison.run, comparison.expected))


def rectified():
    return nn.Sequential(nn.Flatten(), nn.Linear(60, 8), nn.ReLU(), nn.Linear(8, 3))


def model_for(engine):
    return {"native": rectified, "channels-last": convolutional}.get(engine, dense)


def copy_in_round_3(line):
    if line["round"] == 3:
        shutil.copytree("whole", "resumed")


def resumed(keys, ranks, build, **changes):
    """A whole run on 1 or 3 ranks, and the same one resumed after round 2 on the other number."""
    whole = run(keys | {"checkpoint_every": 2}, ranks, build, out="whole", callback=copy_in_round_3)
    again = run(keys | changes, 4 - ranks, build, out="resumed")
    assert again.lines[:2] == whole.lines[:2] and again.summary["world_size"] == 4 - ranks  # even the seconds
    return whole, again


@pytest.mark.parametrize(
    ("optimizer", "schedule", "kept", "engine", "ranks"),
    pairs(OPTIMIZERS, SCHEDULES, (False, True), ENGINES, (1, 3)),
)
def test_under_sam_and_gossip_and_resumed_on_other_ranks(optimizer, schedule, kept, engine, ranks):
    keys = SAM | OPTIMIZERS[optimizer] | SCHEDULES[schedule] | {"rounds": 4, "keep_optimizer_state": kept}
    build, then = model_for(engine), "batched" if engine == "eager" else "eager"
    whole, again = resumed(keys | {"engine": engine, "eval_every": 0}, ranks, build, engine=then)
    assert (whole.summary["resolved"]["engine"], whole.summary["world_size"]) == (engine, ranks)
    loop = expected(keys, build)
    assert_matches(whole, loop)
    assert_matches(again, loop)


@pytest.mark.parametrize(
    ("algorithm", "optimizer", "kept", "engine"),
    pairs(BUILT_IN["algorithm"], ["nesterov", "adam", "adamw"], (False, True), ("eager", "fused", "native")),
)
def test_with_every_algorithm_while_clients_are_absent(algorithm, optimizer, kept, engine):
    keys = {"algorithm": algorithm, "topology": "ring", "participation": 0.6, "client_dropout": 0.3}
    keys |= OPTIMIZERS[optimizer] | {"keep_optimizer_state": kept, "local_epochs": 1, "clip_norm": 0.9}
    outcome = run(keys | {"engine": engine, "eval_every": 0}, build=model_for(engine))
    assert outcome.summary["resolved"]["engine"] == engine
    assert_matches(outcome, expected(keys, model_for(engine)))


def test_pooled_keeps_one_optimizer_and_resumes():
    keys = OPTIMIZERS["adam"] | {"algorithm": "pooled", "local_epochs": 1, "keep_optimizer_state": True}
    keys["rounds"] = 4
    _, again = resumed(keys, 1, dense)
    assert_matches(again, expected(keys))
    stored = list_checkpoints(again.out)[0]
    assert {name.split("/")[0] for file in stored.files_of(range(5)) for name in stored.read(file)} == {"0"}


class InParts(dfl_dist.Algorithm):
    """Trains the last layer, then the first weight, then everything, each time with a pull to the start."""

    def __init__(self, hooked: bool = False):
        self.hooks = {"update": lambda y, d, lr, own: y - lr * d / d.norm()} if hooked else {}

    def round(self, fed, state):
        x, names = state.clients["x"], list(fed.split(fed.initial))
        for only in (names[-2:], names[:1], None):
            fed.train(x, only=only, pull=0.5, anchor=fed.initial + 1, **self.hooks)
        fed.gossip(x)


class InPartsLoop(reference.Loop):
    def begin(self):
        self.anchor = self.x[0] + 1

    def gradient(self, *args, **options):
        loss, g = super().gradient(*args, **options)
        return loss, torch.cat([part * (n in self.only) for n, part in enumerate(g.split(self.sizes))])

    def train(self, client):
        numbers = range(len(self.sizes))
        for self.only, suffix in [(numbers[-2:], ""), (numbers[:1], "/1"), (numbers, "/2")]:
            self.x[client], h = super().train(client, lambda y: 0.5 * (y - self.anchor), 1, self.only, suffix)
        return self.x[client], h

    def optimizer(self, client):
        optimizer, y = super().optimizer(client)

        def normalised_step():
            before = y.clone()
            type(optimizer).step(optimizer)
            y.copy_(before + self.rate * (y - before) / (y - before).norm())

        if self.keys.hooked:
            optimizer.step = normalised_step
        return optimizer, y


@pytest.mark.parametrize(
    ("optimizer", "kept", "engine", "hooked"),
    [
        ("adam", True, "batched", False),
        ("adam", False, "fused", False),
        ("adamw", True, "native", False),
        ("nesterov", True, "native", False),
        ("adamw", True, "batched", True),
        ("nesterov", True, "eager", True),
    ],
)
def test_several_trainings_a_round_in_which_only_some_parameters_move(optimizer, kept, engine, hooked):
    keys = SAM | OPTIMIZERS[optimizer] | {"algorithm": f"{__name__}:InParts", "hooked": hooked, "rounds": 4}
    keys |= {"keep_optimizer_state": kept, "engine": engine}
    whole, again = resumed(keys, 1, model_for(engine))
    assert whole.summary["resolved"]["engine"] == engine
    loop = expected(keys, model_for(engine), loop=InPartsLoop)
    assert_matches(whole, loop)
    assert_matches(again, loop)


@pytest.mark.parametrize(
    "keys",
    [
        OPTIMIZERS["adamw"] | {"warmup_rounds": 2},
        OPTIMIZERS["nesterov"]
        | {"algorithm": "scaffold", "participation": 0.7, "keep_optimizer_state": True},
        OPTIMIZERS["adam"] | {"keep_optimizer_state": True, "devices": ("cuda", "cpu", "cuda")},
        OPTIMIZERS["adam"] | {"keep_optimizer_state": True, "algorithm": f"{__name__}:InParts"},
    ],
    ids=["adamw", "nesterov", "resumed", "in parts"],
)
def test_replayed_as_a_graph_on_the_pretended_gpu(keys):
    assert_like_cpu(partition="dirichlet", **keys)


def test_a_checkpoint_holds_torchs_own_state_for_each_client():
    keys = SAM | OPTIMIZERS["adam"] | {"keep_optimizer_state": True, "client_dropout": 0.3}
    (checkpoint,), loop = list_checkpoints(run(keys).out), expected(keys)
    stored = checkpoint.read("clients-0-4.safetensors")
    for client, (optimizer, _) in loop.kept.items():
        state = optimizer.state_dict()["state"][0]
        assert stored[f"{client}/optimizer/steps"].item() == state["step"]
        for ours, theirs in [("first_moment", "exp_avg"), ("second_moment", "exp_avg_sq")]:
            np.testing.assert_allclose(stored[f"{client}/optimizer/{ours}/1.weight"].flatten(), state[theirs])


def biased_before_a_norm():
    """The first bias has no gradient but for rounding, and Adam's first step is the sign of that."""
    block = nn.Conv2d(3, 4, 1), nn.GroupNorm(4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*block, nn.Flatten(), nn.Linear(4, 4))


def test_adam_does_not_make_a_gpus_first_step_reject_a_sound_engine():
    keys = {"optimizer": "adamw", "lr": 0.01, "rounds": 1, "precision": "fp32", "engine": "batched"}
    assert train("cuda", biased_before_a_norm, keys=keys).summary["resolved"]["engine"] == "batched"
