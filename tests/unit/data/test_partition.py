"""Partitions: their invariants over random cases, and the Dirichlet law against a plain loop."""

import numpy as np
import pytest
import torch

from dfl_dist.config import Config
from dfl_dist.data.dataset import Samples, make_dataset
from dfl_dist.data.splits.partition import count_clients, split
from dfl_dist.errors import InputError


def labelled(labels, client=None):
    samples = Samples(torch.zeros(len(labels), 1), torch.tensor(labels), client)
    return make_dataset(samples, samples, [str(label) for label in range(max(labels) + 1)], "auto")


def class_counts(labels, parts):
    return np.array([np.bincount(labels[own], minlength=labels.max() + 1) for own in parts])


def assert_each_used_once(parts, size):
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(size))


def as_lists(parts):
    return [own.tolist() for own in parts]


@pytest.mark.parametrize("partition", ["dirichlet", "iid", "pathological"])
def test_invariants_over_random_cases(partition):
    rng = np.random.default_rng(0)
    for seed in range(60):
        size, shards = int(rng.integers(4, 300)), int(rng.integers(1, 4))
        labels = rng.choice(7, size, p=rng.dirichlet(np.full(7, 0.5)))  # uneven, and some classes empty
        clients = int(rng.integers(1, size // shards + 1))
        keys = {"alpha": 10 ** rng.uniform(-4, 3), "shards_per_client": shards, "seed": seed}
        result = split(labelled(labels), Config(partition=partition, clients=clients, **keys))
        sizes = [len(own) for own in result.train]
        assert_each_used_once(result.train, size)
        assert len(sizes) == clients and min(sizes) >= 1
        assert max(sizes) - min(sizes) <= (shards if partition == "pathological" else 1)
        assert as_lists(result.val) == [[]] * clients


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("clients", "alpha"), [(100, 0.01), (1000, 0.01), (10_000, 0.01), (100, 1e-8), (100, 5e-324)]
)
def test_a_tiny_alpha_gives_full_clients_of_nearly_one_class(clients, alpha):
    labels = np.arange(50_000) % 10
    parts = split(labelled(labels), Config(clients=clients, alpha=alpha)).train
    assert_each_used_once(parts, 50_000)
    assert {len(own) for own in parts} == {50_000 // clients}
    assert class_counts(labels, parts).max(1).sum() > 0.75 * 50_000


@pytest.mark.parametrize("alpha", [0.05, 0.3, 5, 1e308])
def test_shares_have_the_second_moment_of_the_dirichlet_law(alpha):
    labels = np.arange(80_000) % 10
    counts = class_counts(labels, split(labelled(labels), Config(clients=4000, alpha=alpha)).train)
    same_class = (counts * (counts - 1)).sum(1).mean() / (20 * 19)  # the chance for two of a client's samples
    assert same_class == pytest.approx((1 + 1 / alpha) / (10 + 1 / alpha), rel=0.06)


def plain_dirichlet(stock, clients, alpha, rng):
    shares, counts = rng.dirichlet([alpha] * len(stock), clients), np.zeros((clients, len(stock)))
    for client in rng.permutation(np.arange(stock.sum()) % clients):
        weights = shares[client] * (counts.sum(0) < stock)
        counts[client, rng.choice(len(stock), p=weights / weights.sum())] += 1
    return counts


def test_shares_are_renormalised_when_a_class_runs_out():
    stock = np.array([100, 100, 100, 1900, 1900, 1900])
    labels = np.repeat(np.arange(6), stock)
    ours = class_counts(labels, split(labelled(labels), Config(clients=600, alpha=0.3)).train)
    plain = plain_dirichlet(stock, 600, 0.3, np.random.default_rng(0))
    # Redrawing evenly among the classes that are left would make clients far less pure.
    assert (ours**2).sum() == pytest.approx((plain**2).sum(), rel=0.05)
    assert 100 < ours[:300, :3].sum() < 200  # the scarce classes do not go to the first clients


def test_samples_are_drawn_from_anywhere_in_their_class():
    labels = np.zeros(2000, np.int64)
    for partition in ("dirichlet", "iid"):
        parts = split(labelled(labels), Config(clients=4, partition=partition)).train
        assert [own.mean() for own in parts] == pytest.approx([1000] * 4, abs=100)


def test_pathological_deals_whole_shards_of_the_sorted_samples():
    labels = np.random.default_rng(0).permutation(np.arange(2000) % 10)
    parts = split(labelled(labels), Config(clients=100, partition="pathological")).train
    by_label = sorted(range(2000), key=lambda sample: labels[sample])
    shard = {sample: place // 10 for place, sample in enumerate(by_label)}
    assert all(len(own) == 20 and len({shard[sample] for sample in own}) == 2 for own in parts)
    assert sum(len(set(labels[own])) == 2 for own in parts) > 75  # neighbouring shards would share a class


@pytest.mark.parametrize("partition", ["dirichlet", "iid", "pathological"])
def test_the_seed_alone_fixes_the_partition(partition):
    dataset, config = labelled(np.arange(90) % 3), Config(clients=9, partition=partition)
    first = as_lists(split(dataset, config).train)
    assert first == as_lists(split(dataset, config.replace(algorithm="fedavg", lr=1)).train)
    assert first != as_lists(split(dataset, config.replace(seed=1)).train)


def test_natural_keeps_the_datas_clients_and_other_partitions_warn(caplog):
    dataset = labelled([0, 1, 0, 1, 0], np.array([2, 0, 2, 1, 0]))
    assert count_clients(dataset, Config(partition="natural")) == 3
    assert as_lists(split(dataset, Config(partition="natural", clients=3)).train) == [[1, 4], [3], [0, 2]]
    assert count_clients(dataset, Config()) is None and not caplog.text
    assert len(split(dataset, Config(clients=5)).train) == 5
    assert "partition=natural keeps them" in caplog.text
    with pytest.raises(InputError, match=r"clients is 4, but .* has 3"):
        count_clients(dataset, Config(partition="natural", clients=4))


@pytest.mark.parametrize(
    ("fraction", "held"), [(0.1, [0, 0, 1, 10]), (0.5, [0, 1, 5, 50]), (0.999, [0, 1, 9, 99])]
)
def test_validation_comes_from_each_clients_own_and_leaves_it_a_sample(fraction, held):
    client = np.repeat(np.arange(4), [1, 2, 10, 100])
    config = Config(partition="natural", clients=4, val_fraction=fraction)
    result = split(labelled(np.arange(113) // 60, client), config)
    assert [len(own) for own in result.val] == held
    assert_each_used_once(result.train + result.val, 113)
    for number, (train, val) in enumerate(zip(result.train, result.val, strict=True)):
        assert set(client[train]) | set(client[val]) == {number}
    assert 40 < result.val[3].mean() < 85  # not the client's first or last samples, which are of one class


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"clients": 11}, "only 10 training samples"),
        ({"clients": 6, "partition": "pathological"}, "need 12 training samples"),
        ({"clients": 2, "partition": "natural"}, "needs each sample's client"),
        ({"clients": 10, "val_fraction": 0.5}, "holds out nothing"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(InputError, match=message):
        split(labelled(np.arange(10) % 2), Config(**keys))


def test_too_many_shares_are_refused():
    with pytest.raises(InputError, match="8,000 × 8,000"):
        split(labelled(np.arange(8000)), Config(clients=8000))
