"""Users' own models, data and losses, with their keys."""

import networkx
import numpy as np
import pytest
import torch
from comparison import (
    EDGE_FILE,
    EDGES,
    KEYS,
    arrays,
    assert_matches,
    assert_same_run,
    dense,
    distance,
    expected,
    pictures,
    refusal,
    run,
    seeded,
)
from torch import nn
from torch.nn import functional

import dfl_dist

HARD = {
    "algorithm": "dfedsam",
    "topology": "ring",
    "local_epochs": 1,
    "rounds": 2,
    "rho": 0.2,
    "clip_norm": 0.9,
}


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(60, 12), nn.Linear(12, 12), nn.Linear(12, 3)

    def forward(self, x):
        return self.last(self.between(self.first(x.flatten(1)).tanh()))

    def between(self, hidden):
        return self.middle(hidden).tanh()


class Frozen(Base):
    def __init__(self):
        super().__init__()
        self.first.requires_grad_(False)


class FrozenBias(Base):
    def __init__(self):
        super().__init__()
        self.middle.bias.requires_grad_(False)


class Unused(Base):
    def between(self, hidden):
        return hidden


class Tied(Base):
    def __init__(self):
        super().__init__()
        self.twin = nn.Linear(12, 12)
        self.twin.weight = self.middle.weight

    def between(self, hidden):
        return self.twin(self.middle(hidden).tanh())


class CalledTwice(Base):
    def between(self, hidden):
        return self.middle(self.middle(hidden).tanh())


class TwoNames(CalledTwice):
    def __init__(self):
        super().__init__()
        self.alias = self.middle


class Residual(Base):
    def between(self, hidden):
        return hidden + self.middle(hidden)


class InPlace(Base):
    def forward(self, x):
        return self.last(self.middle(self.first(x.mul_(0.5).flatten(1)).relu_()).tanh_())


class ScalarParameter(Base):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.register_buffer("offset", torch.linspace(0, 1, 12))

    def between(self, hidden):
        return self.middle(hidden + self.offset) * self.temperature


class Branching(Base):
    def between(self, hidden):
        return self.middle(hidden) if hidden.sum().item() > 0 else hidden


class MixesSamples(Base):
    def between(self, hidden):
        return self.middle(hidden - hidden.mean(dim=0) / 2)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.last = nn.Embedding(7, 4), nn.Linear(4, 3)

    def forward(self, tokens):
        return self.last(self.embedding(tokens).mean(dim=1))


class Recurrent(Tokens):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, batch_first=True)

    def forward(self, tokens):
        return self.last(self.lstm(self.embedding(tokens))[0][:, -1])


class Attention(Tokens):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)

    def forward(self, tokens):
        return self.last(self.block(self.embedding(tokens)).mean(dim=1))


def spectral_norm():
    return nn.Sequential(nn.Flatten(), nn.utils.parametrizations.spectral_norm(nn.Linear(60, 3)))


def weight_norm():
    return nn.Sequential(nn.Flatten(), nn.utils.parametrizations.weight_norm(nn.Linear(60, 3)))


@pytest.mark.parametrize(
    ("build", "engine", "ranks"),
    [
        (Base, "fused", 2),
        (Frozen, "batched", 3),
        (FrozenBias, "batched", 1),
        (Unused, "batched", 2),
        (Tied, "batched", 3),
        (CalledTwice, "batched", 1),
        (TwoNames, "batched", 1),
        (Residual, "batched", 1),
        (InPlace, "batched", 2),
        (ScalarParameter, "batched", 1),
        (Branching, "eager", 3),
        (MixesSamples, "eager", 1),
        (Tokens, "batched", 2),
        (Recurrent, None, 1),
        (Attention, None, 1),
        (spectral_norm, "eager", 1),
        (weight_norm, None, 1),
    ],
)
def test_an_ordinary_model_trains_rightly_with_auto(build, engine, ranks):
    """`engine` must train it. `batched` is named, since auto takes it only for more clients on a rank."""
    reads_tokens = isinstance(build, type) and issubclass(build, Tokens)
    data = arrays(lambda rng, count: rng.integers(7, size=(count, 5))) if reads_tokens else pictures()
    loop = expected(HARD, build, data)
    outcome = run(HARD | {"engine": "batched" if engine == "batched" else "auto"}, ranks, build, data)
    assert engine in (None, outcome.summary["resolved"]["engine"])
    assert_matches(outcome, loop)
    build().load_state_dict(dfl_dist.load_weights(outcome.out))


class Padded(Tokens):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4, padding_idx=0)


def test_a_padding_row_never_trains():
    """Only a late client has padding, so no check of the first clients can see it."""
    data = arrays(lambda rng, count: rng.integers(1, 7, size=(count, 5)))
    data["x_train"][data["client_train"] == 9, 3:] = 0
    outcome = run(HARD, build=Padded, data=data)
    assert not dfl_dist.load_weights(outcome.out)["embedding.weight"][0].any()
    assert_matches(outcome, expected(HARD, Padded, data))


@pytest.mark.parametrize("build", [Frozen, Tied, ScalarParameter])
@pytest.mark.parametrize("algorithm", ["scaffold", "dispfl"])
def test_unusual_parameters_under_corrections_and_masks(algorithm, build):
    keys = (
        HARD
        | {"algorithm": algorithm, "momentum": 0.5}
        | ({"participation": 0.5} if algorithm == "scaffold" else {})
    )
    assert_matches(run(keys, build=build), expected(keys, build))


def test_an_engine_that_cannot_take_the_model_says_why():
    assert "engine=batched cannot run: the model" in refusal(HARD | {"engine": "batched"}, build=Branching)


def own_model(input_shape, num_classes, width: int = 4):
    return nn.Sequential(nn.Flatten(), nn.Linear(60, width), nn.Tanh(), nn.Linear(width, num_classes))


def own_data(sites: int):
    return pictures(range(2, 2 + sites))


def own_loss(outputs, labels, smoothing=0.0):
    return functional.cross_entropy(outputs, labels, reduction="none", label_smoothing=smoothing)


def test_own_keys_reach_the_model_the_data_and_the_loss():
    keys = HARD | {"model": f"{__name__}:own_model", "dataset": f"{__name__}:own_data"}
    keys |= {"loss": f"{__name__}:own_loss", "width": "7", "sites": "5", "smoothing": "0.3"}
    outcome = run(keys, 3, build=None)
    assert [outcome.summary["resolved"][name] for name in ("width", "sites", "smoothing")] == [7, 5, 0.3]

    def build():
        torch.manual_seed(KEYS["seed"])
        return own_model(None, 3, width=7)

    loop = expected(HARD, build, own_data(5), loss=lambda outputs, labels: own_loss(outputs, labels, 0.3))
    assert_matches(outcome, loop)


class TakesRho(dfl_dist.Algorithm):
    def __init__(self, rho: float = 1.0):
        self.rho = rho


class TakesWidth(dfl_dist.Algorithm):
    def __init__(self, width: int = 1):
        self.width = width


class UnknownDefault(dfl_dist.Algorithm):
    defaults = {"lr": 1.0}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"algorithm": f"{__name__}:TakesRho", "rho": 1}, "--algorithm.rho for the algorithm"),
        (
            {"algorithm": f"{__name__}:TakesWidth", "model": f"{__name__}:own_model", "width": 2},
            "several meanings",
        ),
        ({"algorithm": f"{__name__}:UnknownDefault"}, "but not lr"),
        ({"algorithm": f"{__name__}:Base"}, "subclass of dfl_dist.Algorithm"),
        ({"dataset": f"{__name__}:own_data"}, "needs the key sites"),
        ({"model": f"{__name__}:own_model", "width": "wide"}, "width must be a valid integer"),
        ({"width": 3}, "there is no key width"),
    ],
)
def test_a_bad_own_key_is_refused(keys, message):
    assert message in refusal(keys, build=None)


@pytest.mark.parametrize(
    ("algorithm", "key", "value"),
    [("dfedavg", "participation", 0.5), ("fedavg", "Q", 3), ("dispfl", "Q", 2), ("kgt", "density", 0.5)],
)
def test_a_key_that_cannot_apply_is_named_and_changes_nothing(algorithm, key, value, caplog):
    keys = HARD | {"algorithm": algorithm}
    assert_matches(run(keys | {key: value}), expected(keys))
    assert f"{key}={value} has no effect on {algorithm}" in caplog.text


def test_a_module_a_graph_and_a_callback_from_python():
    model, lines = seeded(dense), []
    config = dfl_dist.Config(**KEYS | {key: value for key, value in HARD.items() if key != "topology"})
    graph = networkx.Graph(EDGES)
    result = dfl_dist.train(config, model=model, dataset=pictures(), topology=graph, callback=lines.append)
    loop = expected(HARD | {"topology": EDGE_FILE})
    assert distance(result.model.state_dict(), loop.state_dict()) < 1e-9
    assert distance(model.state_dict(), seeded(dense).state_dict()) == 0
    assert lines == result.metrics and len(lines) == 2


def test_the_balanced_loss_weights_classes_over_all_clients():
    counts = torch.from_numpy(np.bincount(pictures()["y_train"])).double()
    weights = counts.sum() / (3 * counts)
    loop = expected(HARD, loss=lambda outputs, labels: own_loss(outputs, labels) * weights[labels])
    assert_matches(run(HARD | {"loss": "balanced"}, 3), loop)


def draws_with_numpy():
    model = Base()
    model.first.register_forward_hook(lambda layer, _, out: out * np.random.rand() if layer.training else out)
    return model


def test_a_model_that_draws_from_numpy_gives_one_result_on_any_ranks():
    assert_same_run(run(HARD, 3, draws_with_numpy), run(HARD, 1, draws_with_numpy))
