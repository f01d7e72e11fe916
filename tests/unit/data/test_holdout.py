"""Held-out samples: each has the same chance, a group stays whole, and a site alone draws what everyone would."""

import numpy as np
import pytest
import torch

from dfl_dist import InputError
from dfl_dist.data.dataset import Dataset, Samples
from dfl_dist.data.splits.holdout import draw_share
from dfl_dist.data.splits.partition import PartitionSettings, split


@pytest.mark.parametrize("size", [2, 3, 5, 7])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_every_place_of_a_small_client_has_the_same_chance(size, task):
    clients = np.arange(4000 * size) // size
    y = np.arange(len(clients)) % size
    held = draw_share(
        y[:, None] * 1.0 if task == "regression" else y // 2, task, clients, None, None, 0.2, "test"
    )
    assert held.reshape(-1, size).mean(0) == pytest.approx(0.2, abs=4 * np.sqrt(0.16 / 4000))


@pytest.mark.parametrize("seed", range(10))
def test_a_clients_draw_is_by_class_and_depends_on_no_other_client(seed):
    rng = np.random.default_rng(seed)
    clients, y, fraction = rng.integers(5, size=300), rng.integers(3, size=300), rng.uniform(0.05, 0.99)
    held = draw_share(y, "classification", clients, "abcde", None, fraction, "test")
    for client, name in enumerate("abcde"):
        own = clients == client
        assert np.array_equal(
            held[own], draw_share(y[own], "classification", 0 * y[own], [name], None, fraction, "test")
        )
        assert not held[own].all()
        assert np.abs(np.bincount(y[own], held[own]) - fraction * np.bincount(y[own])).max() < 1 + (
            fraction > 0.9
        )


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "pathological", "quantity", "dirichlet-by-class"])
def test_a_group_stays_in_one_client_and_one_split(partition):
    rng = np.random.default_rng(0)
    train, test = (
        Samples(
            torch.zeros(n, 1), torch.from_numpy(rng.integers(3, size=n)), group=rng.integers(n // 3, size=n)
        )
        for n in (300, 90)
    )
    dealt = split(
        Dataset(train, test, list("abc"), None, None, ""), PartitionSettings(partition, 4, 0.5, 2, 0.3, 0)
    )
    arrays = dealt.arrays()
    assert 0.2 < arrays["validation"].mean() < 0.4
    for name, part in (("owners", train), ("validation", train), ("test_owners", test)):
        assert len(set(zip(part.group, arrays[name], strict=True))) == len(set(part.group))


def test_a_group_of_two_clients_is_refused():
    with pytest.raises(InputError, match="belong to several clients"):
        draw_share(
            np.zeros(4, int), "classification", np.array([0, 0, 1, 1]), None, np.array([0, 1, 1, 2]), 0.2, ""
        )
