"""How versions 0.1.0 and 0.2.0 split their data. Format 1 has only the split's checksum, so this must never change."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dfl_dist.randomness import generator


class RedrawnSplit:
    """The split of a run with these keys, drawn again."""

    def __init__(self, keys: Mapping[str, Any]) -> None:
        self._keys = keys

    def test_rows(self, y: np.ndarray, kind: str, clients: np.ndarray) -> np.ndarray:
        shuffled = np.arange(len(y)) if kind == "leaf" else generator(0, "test set").permutation(len(y))
        if kind == "regression":
            y = np.searchsorted(np.quantile(y[:, 0], np.arange(1, 10) / 10), y[:, 0])
        elif kind == "multilabel":
            packed = np.ascontiguousarray(np.packbits(y > 0, axis=1))
            y = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)[1]
        elif kind not in ("classification", "leaf"):
            y = np.zeros(len(y), np.int64)
        places = []
        for size in np.bincount(clients).tolist():
            places.append(np.diff(np.floor(np.arange(size + 1) * self._keys["test_fraction"] + 0.5)) > 0)
            places[-1][:1] &= not places[-1].all()
        held = np.empty(len(y), bool)
        held[shuffled[np.lexsort((y[shuffled], clients[shuffled]))]] = np.concatenate(places)
        return held

    def dealt(self, labels: np.ndarray, natural: np.ndarray | None) -> dict[str, np.ndarray]:
        owners, fraction = self._owners(labels) if natural is None else natural, self._keys["val_fraction"]
        validation, rng = np.zeros(len(owners), bool), generator(self._keys["seed"], "validation")
        for ids in np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1]):
            validation[ids] = rng.permutation(len(ids)) < min(int(fraction * len(ids) + 0.5), len(ids) - 1)
        return {"owners": owners, "validation": validation}

    def _owners(self, labels: np.ndarray) -> np.ndarray:
        size, clients, partition = len(labels), self._keys["clients"], self._keys["partition"]
        rng, owners = generator(self._keys["seed"], "partition"), np.empty_like(labels)
        if partition == "iid":
            return rng.permutation(np.arange(size) * clients // size)
        if partition == "quantity":
            further = self._shared_out(size - clients, clients, rng)
            return rng.permutation(np.concatenate([np.arange(clients), further]))
        if partition == "pathological":
            shards = clients * (each := self._keys["shards_per_client"])
            shard_owners = rng.permutation(shards) // each
            owners[np.argsort(labels, kind="stable")] = shard_owners[np.arange(size) * shards // size]
            return owners
        stock = np.unique(labels, return_counts=True)[1]
        takers = (self._by_client if partition == "dirichlet" else self._by_class)(stock, clients, rng)
        shuffled = rng.permutation(size)
        owners[shuffled[np.argsort(labels[shuffled], kind="stable")]] = takers
        return owners

    def _by_client(self, stock: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
        log_shares = self._log_shares((clients, len(stock)), rng)
        takers = np.arange(stock.sum()) * clients // stock.sum()
        wishes = rng.multinomial(np.bincount(takers), _softmax(log_shares))
        turns = rng.permutation(len(takers))
        takers, classes = takers[turns], np.repeat(np.arange(wishes.size) % len(stock), wishes.ravel())[turns]
        left = stock.copy()
        for turn, taker in enumerate(takers.tolist()):
            if not left[classes[turn]]:
                in_stock = np.flatnonzero(left)
                classes[turn] = in_stock[
                    (log_shares[taker, in_stock] + rng.gumbel(size=len(in_stock))).argmax()
                ]
            left[classes[turn]] -= 1
        return takers[np.argsort(classes, kind="stable")]

    def _by_class(self, stock: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
        sizes, dealt = np.zeros(clients, dtype=np.int64), []
        for count in stock.tolist():
            wanting = np.flatnonzero(sizes < stock.sum() / clients)
            dealt.append(wanting[self._shared_out(count, len(wanting), rng)])
            sizes += np.bincount(dealt[-1], minlength=clients)
        takers, empty = np.concatenate(dealt), np.flatnonzero(sizes == 0)
        order = np.lexsort((rng.random(len(takers)), takers))
        heights = np.arange(len(takers)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        takers[order[np.argsort(-heights, kind="stable")[: len(empty)]]] = empty
        return takers

    def _shared_out(self, count: int, takers: int, rng: np.random.Generator) -> np.ndarray:
        bounds = np.cumsum(_softmax(self._log_shares(takers, rng)))[:-1] * count
        return np.searchsorted(bounds, np.arange(count) + rng.random(), "right")

    def _log_shares(self, shape: int | tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        alpha = min(max(self._keys["alpha"], 1e-100), 1e100)
        return np.log(rng.standard_gamma(alpha + 1, shape)) - rng.standard_exponential(shape) / alpha


def _softmax(values: np.ndarray) -> np.ndarray:
    powers = np.exp(values - values.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)
