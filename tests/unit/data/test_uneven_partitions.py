"""`quantity` and `dirichlet-by-class`: their invariants, and their laws against closed forms and a plain loop."""

import numpy as np
import pytest
import torch

from dfl_dist.config import Config
from dfl_dist.config.identity import idle_keys
from dfl_dist.data.dataset import Samples, make_dataset
from dfl_dist.data.splits.partition import split
from dfl_dist.errors import InputError

PARTITIONS = ("quantity", "dirichlet-by-class")


def counts_of(labels, **keys):
    """Clients × classes, once every sample is known to be used once."""
    samples = Samples(torch.zeros(len(labels), 1), torch.tensor(labels))
    data = make_dataset(samples, samples, list(map(str, range(labels.max() + 1))), "auto")
    parts = split(data, Config(**keys)).train
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(len(labels)))
    assert len(parts) == keys["clients"] and min(map(len, parts)) >= 1
    return np.array([np.bincount(labels[own], minlength=labels.max() + 1) for own in parts])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("partition", PARTITIONS)
def test_each_sample_is_used_once_and_no_client_is_empty(partition):
    rng = np.random.default_rng(0)
    for seed in range(80):
        size = int(rng.integers(1, 200))
        labels = rng.choice(7, size, p=rng.dirichlet(np.full(7, 0.5)))
        clients = size if seed % 8 == 0 else int(rng.integers(1, size + 1))
        alpha = (5e-324, 1e308, 10 ** rng.uniform(-4, 3))[min(seed % 10, 2)]
        counts_of(labels, partition=partition, clients=clients, alpha=alpha, seed=seed)
    counts_of(np.arange(50_000) % 10, partition=partition, clients=1000, alpha=0.01)


@pytest.mark.parametrize("partition", PARTITIONS)
def test_the_seed_and_alpha_decide_the_deal(partition):
    labels, keys = np.arange(500) % 5, {"partition": partition, "clients": 8}
    first, again, *others = (counts_of(labels, **keys | more) for more in ({}, {}, {"seed": 1}, {"alpha": 3}))
    assert np.array_equal(first, again) and not any(np.array_equal(first, other) for other in others)
    assert "alpha" not in idle_keys(Config(**keys).to_dict())


@pytest.mark.parametrize("alpha", [0.3, 5])
def test_quantity_has_the_dirichlet_law_s_variance_and_mixes_the_classes(alpha):
    labels, clients = np.arange(20_000) // 5000, 50
    deals = [counts_of(labels, partition="quantity", clients=clients, alpha=alpha, seed=s) for s in range(40)]
    shares = np.sum(deals, axis=2) / len(labels)
    assert shares.var() == pytest.approx((1 - 1 / clients) / clients / (clients * alpha + 1), rel=0.15)
    largest = deals[0][deals[0].sum(1).argmax()]
    np.testing.assert_allclose(largest / largest.sum(), 0.25, atol=0.06)


def by_class_loop(stock, clients, alpha, rng):
    counts = np.zeros((clients, len(stock)))
    for label, count in enumerate(stock):
        shares = rng.dirichlet([alpha] * clients) * (counts.sum(1) < sum(stock) / clients)
        counts[:, label] = count * shares / shares.sum()
    return counts


@pytest.mark.parametrize("alpha", [0.2, 2])
def test_by_class_has_the_law_of_a_plain_loop(alpha):
    stock, rng = [900, 300, 600, 1200, 600, 400], np.random.default_rng(0)
    labels, keys = np.repeat(np.arange(6), stock), {"partition": "dirichlet-by-class", "alpha": alpha}
    ours = np.array([counts_of(labels, **keys, clients=10, seed=seed) for seed in range(150)])
    theirs = np.array([by_class_loop(stock, 10, alpha, rng) for _ in range(600)])
    np.testing.assert_allclose(ours.std(axis=(0, 1)), theirs.std(axis=(0, 1)), rtol=0.1)
    assert ours.sum(2).std() == pytest.approx(theirs.sum(2).std(), rel=0.06)
    assert not ours[ours.cumsum(2) - ours >= 400].any()  # a client with the average takes no more


def test_rounding_favours_no_client():
    """Cutting each class at rounded-down places would give a class of one sample to the last client."""
    counts = counts_of(np.arange(400), partition="dirichlet-by-class", clients=4, alpha=100)
    assert counts[:, :200].sum(1).max() < 75


def test_too_many_shares_are_refused():
    with pytest.raises(InputError, match="partition=dirichlet-by-class takes at most"):
        counts_of(np.arange(8000), partition="dirichlet-by-class", clients=7000)
