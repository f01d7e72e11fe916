"""Small models and uneven clients, on which an engine is compared with `eager`."""

import numpy as np
import torch
from torch import nn

import dfl_dist
from dfl_dist.comm.world import World
from dfl_dist.federation.round import Round
from dfl_dist.federation.verbs import Federation
from dfl_dist.training.preparation.plan import plan_run
from dfl_dist.training.preparation.rank import set_up_rank

SIZES = [1, 7, 8, 9, 30, 17, 8]
RULES = {
    "sgd": {"rho": 0},
    "sam": {"rho": 0.1, "clip_norm": 0.5},
    "adaptive with momentum": {"rho": 0.3, "adaptive_sam": True, "momentum": 0.9},
}


def arrays():
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(sum(SIZES), 3, 8, 8), dtype=np.uint8), rng.integers(4, size=sum(SIZES))
    return {
        "x_train": x,
        "y_train": y,
        "x_test": x,
        "y_test": y,
        "client_train": np.repeat(range(len(SIZES)), SIZES),
    }


def dense(*middle):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(192, 24), *(middle or [nn.ReLU()]), nn.Linear(24, 4, bias=False)
    )


def convolutional(*middle):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1), *middle, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64, 4)
    )


def rank_for(build, device="cpu", **keys):
    torch.manual_seed(0)
    keys = {
        "partition": "natural",
        "batch_size": 8,
        "local_epochs": 2,
        "precision": "fp64",
        "augment": True,
    } | keys
    config = dfl_dist.Config(topology="ring", lr=0.05, **keys)
    return set_up_rank(plan_run(config, model=build(), dataset=arrays()), World(torch.device(device)))


@torch.no_grad()
def moves(rank, **hooks):
    """How two rounds of local training move each client, and its buffers."""
    x = rank.network.initial.repeat(len(SIZES), 1)
    for round in (1, 2):
        Federation(Round(rank, round)).train(x, **hooks)
    return torch.cat([x - rank.network.initial, rank.buffers["floats"]], dim=1).cpu()


def assert_like_eager(build, engine, expected=None, tolerance=1e-10, device="cpu", **keys):
    rank = rank_for(build, device, engine=engine, **keys)
    assert rank.engines.engine.name == (expected or engine)
    reference = moves(rank_for(build, engine="eager", **keys))
    assert (reference.norm(dim=1) > 0).all()
    assert ((moves(rank) - reference).norm(dim=1) / reference.norm(dim=1)).max() < tolerance
