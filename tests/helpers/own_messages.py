"""Rules, attacks and algorithms on the exchange, written as a user would."""

import torch

import dfl_dist


def nans(x, mean, std, rng):
    x[-1] = torch.nan
    return x


def shifted(x, mean, std, rng, by: float = 1.0):
    return mean - by * std


def globally_random(x, mean, std, rng):
    return x + 0.1 * torch.randn_like(x)


def any_two(messages, weights):
    return messages[torch.randperm(len(messages))[:2]].mean(dim=0)


class Dithered:
    unbiased = True

    def encode(self, x, rng):
        return x + 0.01 * torch.randn_like(x)

    def decode(self, message, like):
        return message


def median(messages, weights):
    return messages.quantile(0.5, dim=0)


def trimmed(messages, weights, trim: int = 1):
    return messages.sort(dim=0).values[trim:-trim].mean(dim=0)


def scalar(messages, weights):
    return messages.mean()


class Ragged:
    def encode(self, x, rng):
        return x[: rng.integers(1, 100)]

    def decode(self, message, like):
        return like


class Median(dfl_dist.Algorithm):
    """The median by hand, in place."""

    def round(self, fed, state):
        x = state.clients["x"]
        fed.train(x)
        for step in range(fed.config.Q):
            for row, _, _, (models,) in fed.exchange(x, step=step):
                x[row] = models.quantile(0.5, dim=0)
        fed.log("share_of_attackers", torch.tensor([client in fed.attacker_ids for client in fed.clients]))


class BrokenAttackers(dfl_dist.Algorithm):
    def round(self, fed, state):
        for model, client in zip(state.clients["x"], fed.clients, strict=True):
            if client in fed.attacker_ids:
                model.fill_(torch.nan)
        super().round(fed, state)


class OwnBuffers(dfl_dist.Algorithm):
    shares_buffers = False

    def __init__(self, mixes: bool):
        self.mixes = mixes

    def round(self, fed, state):
        super().round(fed, state)
        if self.mixes:
            fed.gossip(fed.buffers)


class InParts(dfl_dist.Algorithm):
    """Gossips the models and the buffers in two parts each, as `how` says."""

    shares_buffers = False

    def __init__(self, how: str):
        self.how = how

    def round(self, fed, state):
        x, halves = fed.train(state.clients["x"]), (slice(3), slice(3, None))
        buffers = [dfl_dist.Message(fed.buffers[:, half], is_buffers=True) for half in halves]
        models = [dfl_dist.Message(x[:, half], initial=fed.initial[half]) for half in halves]
        sent = {
            "declared": [*models, *buffers],
            "split": [*fed.split(x).values(), fed.buffers],
            "bare models": [x[:, :3]],
            "bare buffers": [fed.buffers.detach()],
            "short initial": [dfl_dist.Message(x, initial=fed.initial[:3])],
        }
        fed.gossip(*sent[self.how])


class Halved:
    """Works coordinate by coordinate, so that parts give the whole's result. It decodes into `like`."""

    def encode(self, x, rng):
        return x / 2

    def decode(self, message, like):
        return like.add_(message)


class HalvedWithCare(Halved):
    def decode(self, message, like):
        return message
