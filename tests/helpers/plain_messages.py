"""Compressors, robust rules and attacks as a plain float64 loop, one message after another.

It imports nothing from dfl_dist. The attackers and the random numbers follow the recipe in docs/messages.md.
"""

import math

import numpy as np
import reference
import torch
from scipy import stats

DEFAULTS = {
    **{"compressor": "none", "bits": 8, "keep_fraction": 0.1, "gossip_lr": 1.0},
    **{"aggregator": "mean", "trim": 1, "attack": "none", "attackers": 0, "attack_scale": None},
}


def quantized(x, bits, rng):
    blocks = [x[at : at + 256] for at in range(0, len(x), 256)]
    drawn, result = rng.random(len(blocks) + 256), []
    for block, shift in zip(blocks, drawn, strict=False):
        low, high = np.float32(block.min()), np.float32(block.max())
        low = float(low if low <= block.min() else np.nextafter(low, np.float32(-np.inf)))
        high = float(high if high >= block.max() else np.nextafter(high, np.float32(np.inf)))
        step = (high - low) / (2**bits - 1)
        result.append(
            low + step * np.floor((block - low) / (step or 1) + (shift + drawn[-256:][: len(block)]) % 1)
        )
    packed = len(x) * (bits // 8) + math.ceil(len(x) / 8) * (bits % 8)
    return np.concatenate(result), packed + 8 * len(blocks)


def trimmed(rows, trim):
    if trim is None or len(rows) <= 2 * trim:
        return np.median(rows, axis=0)
    return np.sort(rows, axis=0)[trim : len(rows) - trim].mean(axis=0)


class Rules:
    """Goes before a loop of reference.py among the base classes, and replaces its gossip and its server's mean."""

    def __init__(self, model, data, keys, **options):
        super().__init__(model, data, DEFAULTS | keys, **options)
        self.attackers = sorted(self.stream("attackers", 0, 0).permutation(self.m)[: self.keys.attackers])
        self.honest = [i for i in range(self.m) if i not in self.attackers]
        if self.keys.attack_scale is None:
            z = stats.norm.ppf(1 - (self.m // 2 + 1 - len(self.attackers)) / len(self.honest))
            self.keys.attack_scale = z if self.keys.attack == "alie" else 1
        if self.keys.attack == "label-flip":
            self.data = [(x, 2 - y if i in self.attackers else y) for i, (x, y) in enumerate(data)]
        self.start, self.public, self.distances = self.x.numpy().copy(), {}, []

    def run(self):
        super().run()
        for line, distance in zip(self.lines, self.distances, strict=True):
            line["consensus_distance"] = distance
        return self

    def round(self):
        self.sent = 0
        super().round()
        x = self.x[self.honest]
        self.distances.append(float(((x - x.mean(0)) ** 2).sum() / len(x)))

    def train(self, client, *args, **options):
        result = super().train(client, *args, **options)
        if client in self.attackers:
            self.losses.pop()
        return result

    def state_dict(self, client=None):
        if client is not None:
            return super().state_dict(client)
        x, buffers = self.x, self.buffers
        self.x, self.buffers = x[self.honest], buffers[self.honest]
        result, self.x, self.buffers = super().state_dict(), x, buffers
        return result

    def falsified(self, x, clients, tag):
        keys, sent = self.keys, x.copy()
        honest = x[[client in self.honest for client in clients]]
        for row, client in enumerate(clients):
            if client in self.attackers and keys.attack == "sign-flip":
                sent[row] = -keys.attack_scale * x[row]
            elif client in self.attackers and keys.attack == "noise":
                sent[row] += keys.attack_scale * self.stream(f"attack/{tag}", client, self.t).normal(
                    size=x.shape[1]
                )
            elif client in self.attackers and keys.attack == "alie":
                sent[row] = honest.mean(0) - keys.attack_scale * honest.std(0)
            elif client in self.attackers and keys.attack.endswith(":nans"):
                sent[row, -1] = np.nan
        return sent

    def slot(self):
        """A tensor's place among those that the product sends in a round, and whether it holds models."""
        return 0, True

    def gossip(self, rows, accelerate=True):
        x, (slot, is_model) = rows.numpy(), self.slot()
        for step, w in enumerate(self.matrices()):
            sent = self.falsified(x, range(self.m), f"{slot}/{step}")
            if self.keys.compressor == "none":
                x, size = self.aggregated(x, sent, w), x.shape[1] * self.width
            elif self.keys.aggregator != "mean":
                rngs = (self.stream(f"compressor/{slot}/{step}", i, self.t) for i in range(self.m))
                pairs = [quantized(row, self.keys.bits, rng) for row, rng in zip(sent, rngs, strict=True)]
                combined, size = self.aggregated(x, np.stack([row for row, _ in pairs]), w), pairs[0][1]
                x = x + self.keys.gossip_lr * (combined - x)
            else:
                x, size = self.compressed(x, sent, w, f"{slot}/{step}", self.start * is_model, slot)
            self.count([w], size)
        return torch.from_numpy(x)

    def gossip_buffers(self):
        x = self.buffers.numpy()
        for w in self.matrices() if x.size else ():
            x = self.aggregated(x, x, w)
            self.count([w], x.shape[1] * self.width)
        self.buffers = torch.from_numpy(x)

    def aggregated(self, x, sent, w):
        keys, result = self.keys, x.copy()
        for i in range(self.m):
            others = [j for j in range(self.m) if j != i and w[i, j]]
            if keys.aggregator == "mean":
                result[i] = w[i, i] * x[i] + sum(w[i, j] * sent[j] for j in others)
                continue
            others = [j for j in others if np.isfinite(sent[j]).all()]
            if keys.aggregator == "clipped":
                for j in others:
                    length = np.linalg.norm(sent[j] - x[i])
                    result[i] += w[i, j] * (sent[j] - x[i]) * keys.clip_radius / max(length, keys.clip_radius)
            else:
                result[i] = self.robust(np.vstack([x[i], sent[others]]))
        return result

    def robust(self, rows):
        return trimmed(rows, self.keys.trim if self.keys.aggregator == "trimmed-mean" else None)

    def compressed(self, x, sent, w, tag, start, slot):
        keys, width = self.keys, x.shape[1]
        public = self.public.setdefault(slot, start.copy())
        for i in range(self.m):
            news = sent[i] - public[i]
            if keys.compressor == "quantize":
                public[i], size = quantized(sent[i], keys.bits, self.stream(f"compressor/{tag}", i, self.t))
            elif keys.compressor == "topk":
                kept = np.argsort(-abs(news))[: math.ceil(keys.keep_fraction * width)]
                public[i, kept] += news[kept]
                size = len(kept) * (self.width + 4)
            else:
                public[i] += np.where(news >= 0, 1, -1) * abs(news).mean()
                size = math.ceil(width / 8) + self.width
        result = x.copy()
        for i in range(self.m):
            own = x[i] if i in self.attackers and keys.attack != "label-flip" else public[i]
            result[i] += keys.gossip_lr * sum(w[i, j] * (public[j] - own) for j in range(self.m) if j != i)
        return result, size


class Gossip(Rules, reference.Loop):
    pass


class Tracking(Rules, reference.Tracking):
    def slot(self):
        """This loop gossips the corrections first."""
        self.sent += 1
        return (1, False) if self.sent == 1 else (0, True)


class Serving(Rules):
    def serve(self, drawn, z, weights):
        sent = self.falsified(z.numpy(), drawn, "0/0")
        if self.keys.aggregator != "mean":  # a mean of equal rows is then the rule's result
            sent = np.tile(self.robust(sent[np.isfinite(sent).all(axis=1)]), (len(drawn), 1))
            self.buffers[drawn] = torch.from_numpy(self.robust(self.buffers[drawn].numpy()))
        super().serve(drawn, torch.from_numpy(sent), weights)


LOOPS = {
    name: type(name, (Serving if issubclass(loop, reference.FedAvg) else Rules, loop), {})
    for name, loop in reference.LOOPS.items()
} | {"kgt": Tracking}
