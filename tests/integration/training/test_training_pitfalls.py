"""Cases in which other federated and SAM libraries have gone wrong."""

import gc
import sys

import pytest
import torch
from comparison import (
    KEYS,
    arrays,
    assert_matches,
    assert_same_run,
    batch_norm,
    dense,
    distance,
    expected,
    pictures,
    refusal,
    run,
    seeded,
)
from torch import nn

import dfl_dist
from dfl_dist.algorithms.variates import Scaffold

SAM = {"algorithm": "dfedsam", "topology": "ring", "rho": 0.2, "local_epochs": 1}
ENGINES = ["eager", "batched", "fused"]


class Counting(dfl_dist.Algorithm):
    def round(self, fed, state):
        steps = fed.for_each_client(torch.zeros(()))
        fed.train(
            state.clients["x"], carry={"steps": steps}, accumulate=lambda d, own: {"steps": own["steps"] + 1}
        )
        for client in fed.clients:
            fed.log(f"steps_{client}", steps[client])


@pytest.mark.parametrize("engine", ENGINES)
def test_clients_of_1_127_and_129_samples(engine):
    data, keys = pictures([1, 127, 129]), SAM | {"batch_size": 128, "clip_norm": 0.5, "engine": engine}
    assert_matches(run(keys, data=data), expected(keys, data=data))
    (line,) = run(keys | {"algorithm": f"{__name__}:Counting", "rounds": 1}, data=data).lines
    assert [line[f"steps_{client}"] for client in range(3)] == [1, 1, 2]


@pytest.mark.parametrize(("algorithm", "warning"), [("dfedsam", "complete"), ("fedavg", "only one client")])
def test_eight_clients_run_with_the_defaults_and_warn(algorithm, warning, caplog):
    data, keys = pictures([3] * 8), {"algorithm": algorithm, "local_epochs": 1}
    assert_matches(run(keys, data=data), expected(keys | {"topology": "full"}, data=data))
    assert [warning in record.message for record in caplog.records if record.levelname == "WARNING"] == [True]


@pytest.mark.parametrize("clients", [1, 2])
@pytest.mark.parametrize("algorithm", ["dfedsam-mgs", "kgt", "dispfl"])
def test_a_ring_of_one_or_two_trains(algorithm, clients):
    data, keys = pictures([7, 5][:clients]), SAM | {"algorithm": algorithm}
    assert_matches(run(keys, data=data), expected(keys, data=data))


def test_ten_clients_on_three_ranks():
    data = pictures([5] * 10)
    assert_same_run(run(SAM, 3, data=data), run(SAM, data=data))


def test_more_ranks_than_clients_are_refused():
    assert "more ranks (3) than clients (2)" in refusal(SAM, 3, data=pictures([5, 5]))


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize(
    ("engine", "precision"), [*((engine, "fp32") for engine in ENGINES), ("eager", "bf16")]
)
def test_a_zero_gradient_gives_no_shift_and_no_nan(engine, precision, adaptive):
    keys = SAM | {
        "loss": nn.CrossEntropyLoss(torch.zeros(3), reduction="none"),
        "weight_decay": 0.0,
        "clip_norm": 1.0,
        "rounds": 1,
    }
    outcome = run(keys | {"engine": engine, "precision": precision, "adaptive_sam": adaptive})
    assert outcome.summary["resolved"]["engine"] == engine
    assert distance(dfl_dist.load_weights(outcome.out, 3), seeded(dense).state_dict()) < 1e-6


def test_norms_are_taken_in_float32_under_bf16():
    """One clipped step moves by exactly lr * clip_norm. A norm in bf16 would miss that in the third digit."""
    keys = SAM | {"precision": "bf16", "local_steps": 1, "rounds": 1, "lr": 1.0, "weight_decay": 0.0}
    weights = dfl_dist.load_weights(run(keys | {"clip_norm": 0.1}, data=pictures([6])).out)
    moves = [(weights[name] - first).flatten() for name, first in seeded(dense).state_dict().items()]
    assert torch.cat(moves).norm().item() == pytest.approx(0.1, rel=1e-5)


@pytest.mark.parametrize(
    ("keys", "ranks"),
    [
        ({"Q": 3, "chebyshev": True, "adaptive_sam": True}, 3),
        ({"algorithm": "kgt", "client_dropout": 0.3, "engine": "eager"}, 1),
        ({"algorithm": "dispfl"}, 1),
        ({"algorithm": "fedsam", "participation": 0.3, "server_lr": 1.7}, 3),
        ({"algorithm": "scaffold", "participation": 0.5, "server_lr": 0.5, "client_dropout": 0.2}, 1),
    ],
    ids=["chebyshev", "kgt", "dispfl", "fedsam", "scaffold"],
)
def test_batch_statistics_are_only_averaged(keys, ranks):
    assert_matches(run(SAM | keys, ranks, batch_norm), expected(SAM | keys, batch_norm))


def test_batch_norm_counts_one_batch_for_each_sam_step():
    out = run(SAM, build=batch_norm, data=pictures([4, 9, 6])).out
    counters = [dfl_dist.load_weights(out, client)["1.num_batches_tracked"] for client in (0, 1, 2, None)]
    assert [(counter.dtype, counter.item()) for counter in counters] == [
        (torch.int64, n) for n in (3, 9, 6, 9)
    ]


def flat_batch_norm():
    return nn.Sequential(nn.Flatten(), nn.Linear(60, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))


def test_a_batch_that_batch_norm_cannot_take_is_refused_at_the_start(tmp_path):
    data = pictures([4, 9, 6])
    assert "client 1, of 9 samples, a batch of 1" in refusal(SAM, build=flat_batch_norm, data=data)
    assert not list(tmp_path.iterdir())
    run(SAM | {"local_steps": 2}, build=flat_batch_norm, data=data)  # which stop before the short batch


def with_dropout():
    return nn.Sequential(nn.Flatten(), nn.Linear(60, 8), nn.Dropout(0.5), nn.Linear(8, 3))


def test_dropout_gives_one_result_on_any_ranks():
    alone = run(SAM, build=with_dropout)
    for ranks in (2, 3):
        assert_same_run(run(SAM, ranks, with_dropout), alone)


def test_sam_uses_one_dropout_mask_in_both_passes():
    """With a vanishing radius SAM is SGD, unless its second pass drops other units."""
    sam, sgd = (run(SAM | {"rho": rho}, build=with_dropout).out for rho in (1e-11, 0.0))
    assert distance(dfl_dist.load_weights(sam), dfl_dist.load_weights(sgd)) < 1e-9


def test_each_client_and_step_has_its_own_dropout_mask():
    masks = []

    def watched():
        model = with_dropout()
        model[2].register_forward_hook(
            lambda layer, _, out: masks.append(out != 0) if layer.training else None
        )
        return model

    run(SAM | {"rho": 0.0, "rounds": 2, "engine": "eager"}, build=watched, data=pictures([8, 8]))
    assert len({mask.numpy().tobytes() for mask in masks[-8:]}) == 8


class WatchedScaffold(Scaffold):
    def round(self, fed, state):
        c, own = state.shared["c"], state.clients["c_i"]
        fed.log("size_before", c.norm() + fed.mean(own.norm(dim=1), message_bytes=0))
        super().round(fed, state)
        fed.log("gap", (c - fed.mean(own, message_bytes=0)).norm() / c.norm())


def test_scaffold_with_clients_of_1_and_20_steps():
    data = pictures([2, 40] * 5)
    keys = {"participation": 0.2, "batch_size": 2, "local_epochs": 1, "rounds": 6, "lr_decay": 0.7}
    outcome = run(keys | {"algorithm": f"{__name__}:WatchedScaffold"}, data=data)
    assert_matches(outcome, expected(keys | {"algorithm": "scaffold"}, data=data))
    assert [line["size_before"] > 0 for line in outcome.lines] == [False] + [True] * 5
    assert max(line["gap"] for line in outcome.lines) < 1e-12


def test_kgt_refuses_a_graph_that_shifts_the_mean():
    assert "doubly stochastic" in refusal({"algorithm": "kgt", "topology": "random-directed", "neighbors": 2})


def test_memory_is_flat_for_100_clients_and_200_rounds():
    """Live objects are counted, since a process's resident size moves with the allocator's mood."""
    held = []

    def count(line):
        if line["round"] in (20, 195):
            gc.collect()
            tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
            held.append((len(tensors), sum(t.numel() for t in tensors), sys.getallocatedblocks()))

    keys = KEYS | {"rounds": 200, "local_epochs": 1, "momentum": 0.5, "eval_every": 5, "checkpoint_every": 0}
    data = arrays(lambda rng, size: rng.normal(size=(size, 2)), [2] * 100)
    dfl_dist.train(dfl_dist.Config(**keys), model=nn.Linear(2, 3), dataset=data, callback=count)
    (*tensors_early, blocks_early), (*tensors_late, blocks_late) = held
    assert tensors_late == tensors_early
    assert (blocks_late - blocks_early) / 175 < 100  # the metrics' lines are kept; an object a client is not
