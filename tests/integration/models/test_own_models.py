"""Users' models train as they do in a plain PyTorch loop, or are refused at the start with a remedy."""

import zlib

import numpy as np
import pytest
import torch
from comparison import arrays, assert_same_run, batch_norm, distance, pictures, refusal, run, seeded
from odd_models import ODD, Wired, plain
from torch import nn
from torch.ao.quantization import MovingAveragePerChannelMinMaxObserver
from torch.nn import functional

import dfl_dist

SIZES = (3, 10, 7)
DATA = arrays(lambda rng, count: rng.normal(size=(count, 3, 8, 8)), SIZES)
DATA["y_train"] = np.arange(sum(SIZES)) % 4
KEYS = {"algorithm": "dfedavg", "topology": "full", "rounds": 2, "local_epochs": 1, "batch_size": 4}
KEYS |= {"lr": 0.1, "lr_decay": 1.0, "momentum": 0.5, "weight_decay": 0.0, "seed": 5, "eval_every": 1}
KEYS |= {"partition": "natural", "precision": "fp64", "device": "cpu"}


def scores(outputs):
    if isinstance(outputs, dict):
        return outputs["logits"]
    return outputs[0] if isinstance(outputs, tuple) else getattr(outputs, "logits", outputs)


def floats(model):
    return [
        t
        for t in model.state_dict().values()
        if not t.is_sparse and (t.is_floating_point() or t.is_complex())
    ]


def plain_loop(build, prepare=nn.Module.train, averaged=floats, drop_last=False):
    """A module and a torch.optim.SGD for each client, and the plain mean after each round."""
    models = [seeded(build) for _ in SIZES]
    x, y = torch.from_numpy(DATA["x_train"]), torch.from_numpy(DATA["y_train"])
    for round in (1, 2):
        for client, model in enumerate(models):
            prepare(model)
            optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, momentum=0.5)
            own = np.flatnonzero(DATA["client_train"] == client)
            batches = torch.from_numpy(
                own[np.random.default_rng([5, zlib.crc32(b"batches"), client, round]).permutation(len(own))]
            ).split(4)
            for batch in [b for b in batches if len(b) == 4 or not drop_last or len(batches) == 1]:
                optimizer.zero_grad()
                functional.cross_entropy(scores(model(x[batch])), y[batch]).backward()
                optimizer.step()
        with torch.no_grad():
            for tensors in zip(*map(averaged, models), strict=True):
                mean = torch.stack(tensors).mean(0)
                for tensor in tensors:
                    tensor.copy_(mean)
    return models


def vector(tensors):
    dense = (t for t in tensors if not t.is_sparse and (t.is_floating_point() or t.is_complex()))
    return torch.cat([(torch.view_as_real(t) if t.is_complex() else t).flatten() for t in dense])


def gap(weights, model):
    wanted = {name: tensor for name, tensor in model.state_dict().items() if not tensor.is_sparse}
    assert weights.keys() == wanted.keys()
    ours, theirs = vector(weights[name] for name in wanted), vector(wanted.values())
    return float((ours - theirs).norm() / theirs.norm())


def train(model, out="run", **keys):
    return dfl_dist.train(dfl_dist.Config(**KEYS | keys, out=out), model=model, dataset=DATA)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ODD)
def test_a_model_trains_as_in_a_plain_loop(name):
    wanted, test = plain_loop(ODD[name], lambda model: model.train())[0], torch.from_numpy(DATA["x_test"])
    given = seeded(ODD[name])
    first = vector(given.state_dict().values()).clone()
    assert (vector(wanted.state_dict().values()) - first).norm() > 1e-3
    for engine in ("auto", "eager"):
        result = train(given, engine, engine=engine)
        assert gap(dfl_dist.load_weights(result.out), wanted.train()) < 1e-9, engine
        assert gap(dfl_dist.load_weights(result.out, 1), wanted) < 1e-9, engine
        assert torch.equal(vector(given.state_dict().values()), first) and given.training
        assert all(weight.grad is None for weight in given.parameters())
        if result.summary["resolved"]["engine"] == "eager":
            break
    with torch.no_grad():
        theirs = scores(wanted.eval()(test))
        torch.testing.assert_close(scores(result.model(test)), theirs, rtol=1e-8, atol=1e-9)
    loss = functional.cross_entropy(theirs, torch.from_numpy(DATA["y_test"]))
    assert result.metrics[-1]["test_loss"] == pytest.approx(float(loss), rel=1e-8)


@pytest.mark.parametrize("name", ["gives_a_mapping", "forward_in_a_closure"])
def test_a_chain_in_any_wrapping_keeps_its_fast_engine(name):
    assert train(seeded(ODD[name])).summary["resolved"]["engine"] == "fused"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["complex_valued", "scripted", "frozen_teacher_that_follows", "sparse_parts"]
)
def test_odd_tensors_survive_sam_three_ranks_and_a_resume(name):
    keys = KEYS | {"rho": 0.1, "topology": "ring", "rounds": 3}
    whole = run(keys, 3, Named(name), DATA)
    train(seeded(ODD[name]), **keys | {"rounds": 1})
    resumed = train(seeded(ODD[name]), **keys)
    ours, theirs = (
        vector(dict(sorted(dfl_dist.load_weights(r.out, 2).items())).values()) for r in (resumed, whole)
    )
    assert (ours - theirs).norm() < 1e-9 * theirs.norm()
    assert train(seeded(ODD[name]), **keys).metrics == resumed.metrics


class Named:
    """A builder that another process can be sent."""

    def __init__(self, name):
        self.name = name

    def __call__(self):
        return ODD[self.name]()


def test_lazy_layers_get_their_shapes_in_the_copy_alone():
    given = nn.Sequential(nn.Flatten(), nn.LazyBatchNorm1d(), nn.LazyLinear(4))
    result = train(given)
    assert result.model[2].weight.shape == (4, 192) and result.model[1].running_mean.any()
    assert nn.parameter.is_lazy(given[2].weight) and nn.parameter.is_lazy(given[1].running_mean)


def test_an_observer_of_quantisation_takes_its_shape_and_trains():
    def wiring(model, x):
        return model.b(model.observer(model.a(x).T).T)

    result = train(Wired(wiring, observer=MovingAveragePerChannelMinMaxObserver()))
    assert result.model.observer.min_val.shape == (8,) and result.model.observer.min_val.isfinite().all()


@pytest.mark.parametrize("kept", [torch.bfloat16, torch.float32])
def test_a_model_that_casts_for_itself_keeps_its_types(kept, caplog):
    def build():
        model = Wired(lambda m, x: m.b(m.a(x.to(kept)).double()))
        model.a.to(kept)
        return model

    result = train(seeded(build))
    assert "keeps its own" in caplog.text and result.model.a.weight.dtype == kept
    assert gap(dfl_dist.load_weights(result.out), plain_loop(build)[0]) < 2 * torch.finfo(kept).eps


def base_and_head():
    base = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.BatchNorm1d(8), nn.Dropout(0.5)).requires_grad_(
        False
    )
    base[2].running_mean.fill_(0.3)
    return nn.Sequential(base, nn.BatchNorm1d(8), nn.Linear(8, 4)).double().eval()


def test_a_frozen_part_stays_in_eval_mode_and_a_trainable_one_leaves_it():
    result = train(seeded(base_and_head))
    (wanted, *_) = plain_loop(base_and_head, lambda model: (model.train(), model[0].eval()))
    assert gap(dfl_dist.load_weights(result.out), wanted) < 1e-9 and wanted[1].running_mean.any()
    assert torch.equal(result.model[0][2].running_mean, seeded(base_and_head)[0][2].running_mean)
    assert result.metrics[-1]["client_bytes"] == 6 * 8 * (16 + 36 + 16)


def test_a_frozen_part_in_train_mode_and_dropout_in_a_trainable_one_train():
    modes = set()
    model = nn.Sequential(seeded(base_and_head)[0].train(), nn.Dropout(0.1).eval(), nn.Linear(8, 4))
    for layer in (model[0][3], model[1]):
        layer.register_forward_hook(lambda layer, x, y: modes.add((layer.training, len(y))))
    train(model)
    assert (True, 3) in modes and (False, 3) not in modes  # only the first client has a batch of 3


def normed():
    return nn.Sequential(nn.BatchNorm2d(3), *plain()).double()


def test_local_buffers_stay_with_their_client():
    result = train(seeded(normed), buffers="local")
    wanted = plain_loop(normed, averaged=nn.Module.parameters)
    assert max(gap(dfl_dist.load_weights(result.out, i), model) for i, model in enumerate(wanted)) < 1e-9
    assert result.metrics[-1]["client_bytes"] == 6 * 8 * sum(p.numel() for p in normed().parameters())


def test_under_a_server_each_client_is_evaluated_with_its_local_buffers():
    keys = {"algorithm": "fedavg", "participation": 1.0, "buffers": "local", "lr": 0.5}
    outcome, data, model = run(keys, 3, batch_norm), pictures(), batch_norm().double().eval()
    assert_same_run(outcome, run(keys, 1, batch_norm))
    x = torch.from_numpy(data["x_train"]).double()
    std, mean = torch.std_mean(x, dim=(0, 2, 3), correction=0, keepdim=True)
    accuracies = []
    for client in range(12):
        model.load_state_dict(dfl_dist.load_weights(outcome.out, client))
        answers = model((torch.from_numpy(data["x_test"]) - mean) / std).argmax(1)
        accuracies.append(np.mean(answers.numpy() == data["y_test"]))
    assert outcome.lines[-1]["client_accuracy_std"] == pytest.approx(np.std(accuracies)) != 0


def test_frozen_buffers_are_used_and_never_change():
    result = train(seeded(normed), buffers="frozen", batch_size=4)
    assert gap(dfl_dist.load_weights(result.out), plain_loop(normed, lambda m: m[0].eval())[0]) < 1e-9
    assert not train(seeded(ODD["reassigns_a_buffer"]), "other", buffers="frozen").model.centre.any()


def test_buffers_without_a_buffer_warns(caplog):
    train(plain(), buffers="local")
    assert "buffers=local has no effect" in caplog.text


@pytest.mark.parametrize("engine", ["eager", "fused", "batched", "native"])
def test_drop_last_leaves_out_a_short_batch_unless_it_is_the_only_one(engine):
    def build():
        return nn.Sequential(nn.Flatten(), nn.Linear(192, 4)).double()

    result = train(seeded(build), drop_last=True, engine=engine)
    assert gap(dfl_dist.load_weights(result.out), plain_loop(build, drop_last=True)[0]) < 1e-9
    assert result.metrics[-1]["gradient_evaluations"] == 3 + 8 + 4


def test_drop_last_cures_a_batch_of_one():
    def build():
        return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(60), nn.Linear(60, 3))

    keys, data = {"algorithm": "dfedavg", "rounds": 1}, pictures([4, 9, 6])
    assert "Set drop_last" in refusal(keys, build=build, data=data)
    run(keys | {"drop_last": True}, build=build, data=data)


def _remembering(model, x):
    model.memory = model.a(x).detach().mean(0) + getattr(model, "memory", 0)
    return model.b(model.a(x) + model.memory)


def _starting_from_data(model, x):
    if not model.ready:
        model.a.bias.data -= model.a(x).detach().mean(0)
        model.ready = True
    return model.both(x)


def _growing(model, x):
    if not hasattr(model, "late"):
        model.late = nn.Linear(4, 4).double()
    return model.late(model.both(x))


def _batch_in_a_buffer():
    def wiring(model, x):
        model.last = x.detach()
        return model.both(x)

    model = Wired(wiring)
    model.register_buffer("last", torch.zeros(1))
    return model


def _view_of_a_weight():
    model = Wired(lambda m, x: m.b(x @ m.transposed))
    model.transposed = model.a.weight.t()
    return model


def _tied_by_memory():
    model = Wired(lambda m, x: m.b(m.d(m.c(m.a(x)))), c=nn.Linear(8, 8), d=nn.Linear(8, 8)).double()
    model.d.weight.data = model.c.weight.data
    return model


def _outside_reference():
    class Net(nn.Linear):
        def forward(self, x):
            return functional.linear(x.flatten(1), net.weight, self.bias)

    net = Net(192, 4).double()
    return net


def _unusable_in_eval():
    return Wired(lambda m, x: m.both(x if m.training else x.T))


def _centred_in_evaluation(model, x):
    if model.training:
        model.centre *= 0.9
        model.centre += 0.1 * (x.mean(0) if torch.is_tensor(model.centre) else x.mean(0).numpy())
    return model.both(x - (x.mean(0) if model.training else torch.as_tensor(model.centre)))


REFUSED = [
    (lambda: Wired(_centred_in_evaluation, centre=torch.zeros(192).double()), "left in self.centre"),
    (lambda: Wired(_centred_in_evaluation, centre=np.zeros(192)), "left in self.centre"),
    (lambda: Wired(_remembering), "earlier calls left in self.memory.*register_buffer"),
    (lambda: Wired(_starting_from_data, ready=False), "earlier calls left in self.ready"),
    (lambda: Wired(_growing), "makes late.bias in forward"),
    (lambda: Wired(lambda m, x: (m.a(x), m.both(x))), "Put the scores first"),
    (_batch_in_a_buffer, "shape of last changes"),
    (_view_of_a_weight, "second tensor on the memory of a.weight"),
    (_tied_by_memory, "second tensor on the memory of c.weight"),
    (_outside_reference, "weight is reached from outside"),
    (_unusable_in_eval, "in eval mode"),
    (lambda: Wired(lambda m, x: m.both(x).sigmoid().mul_(2)), "backward pass fails"),
    (lambda: Wired(lambda m, x: {"out": m.both(x)}), "gave a dict.*under `logits`"),
    (lambda: plain().to("meta"), "meta device"),
    (lambda: Wired(Wired.both, spare=nn.LazyLinear(3)), "lazy spare.weight has no shape"),
    (lambda: type("DistributedDataParallel", (nn.Sequential,), {})(plain()), "without that wrapper"),
]


@pytest.mark.parametrize(("build", "message"), REFUSED)
def test_what_cannot_be_federated_is_refused_at_the_start(build, message, tmp_path):
    with pytest.raises(dfl_dist.InputError, match=message):
        train(build())
    assert not list(tmp_path.iterdir())


def _counting(model, x):
    model.calls += 1
    return model.both(x)


@pytest.mark.parametrize(
    ("build", "warning"),
    [
        (lambda: Wired(_counting, calls=0), "counts its calls in self.calls"),
        (lambda: Wired(lambda m, x: m.rest[0](m.both(x)), rest=[nn.Linear(4, 4).double()]), "nn.ModuleList"),
        (lambda: Wired(lambda m, x: m.both(x + np.random.default_rng().normal())), "global generator"),
    ],
)
def test_what_may_be_a_mistake_is_warned_of(build, warning, caplog):
    assert train(build()).summary["resolved"]["engine"] != "fused" and warning in caplog.text


def changing_rarely(peak):
    def wiring(model, x):
        if len(x) == 2 and model.training:
            model.peak.copy_(x.max())
        return model.both(x) * (1 + model.peak.clone())

    return Wired(wiring, peak=peak)


def test_a_buffer_that_changes_rarely_is_each_clients_own():
    def build():
        return changing_rarely(nn.Buffer(torch.zeros(()).double()))

    (wanted, *_) = plain_loop(build)
    assert wanted.peak > 0 and gap(dfl_dist.load_weights(train(seeded(build)).out), wanted) < 1e-9


@pytest.mark.parametrize(
    "peak", [nn.Buffer(torch.zeros(()), persistent=False), nn.Parameter(torch.zeros(()), False)]
)
def test_a_shared_tensor_that_changes_later_stops_the_run(peak):
    with pytest.raises(dfl_dist.InputError, match="peak has changed in training"):
        train(changing_rarely(peak))


def test_constant_buffers_of_an_unknown_model_are_neither_sent_nor_rounded():
    model = Wired(
        lambda m, x: m.both(x.flip(1)) * (m.mask == 0.7), mask=nn.Buffer(torch.full((4,), 0.7).double())
    )
    result = train(model, algorithm="fedavg", participation=1.0)
    assert (result.model.mask == model.mask).all()
    assert result.metrics[-1]["client_bytes"] == 3 * 8 * sum(p.numel() for p in model.parameters())


class Switched(nn.Module):
    """Its forward reads a flag from outside the module."""

    is_doubled = False

    def __init__(self):
        super().__init__()
        self.layers = plain()

    def forward(self, x):
        return 2 * self.layers(x) if Switched.is_doubled else self.layers(x)


BUILT = []


def kept(input_shape, num_classes, is_own: bool = False):
    BUILT.append(Switched() if is_own else nn.Sequential(nn.Dropout(0), *plain()))
    return BUILT[-1]


SWITCHES = {
    "a flag": (True, lambda model: setattr(Switched, "is_doubled", True)),
    "dropout": (False, lambda model: setattr(model[0], "p", 0.5)),
    "freezing": (False, lambda model: model[2].requires_grad_(False)),
    "a hook": (False, lambda model: model[2].register_forward_hook(lambda *call: 2 * call[2])),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_model_that_a_callback_changes_leaves_its_engine(name, monkeypatch):
    is_own, switch = SWITCHES[name]

    def trained(engine, callback=lambda line: line["round"] == 1 and switch(BUILT[-1]) and None):
        monkeypatch.setattr(Switched, "is_doubled", False)
        keys = KEYS | {"model": f"{__name__}:kept", "is_own": is_own, "engine": engine, "rounds": 3}
        result = dfl_dist.train(dfl_dist.Config(**keys, overwrite=True), dataset=DATA, callback=callback)
        return dfl_dist.load_weights(result.out), result.summary["resolved"]["engine"]

    (unchanged, fast), (ours, engine), (wanted, _) = trained("auto", None), trained("auto"), trained("eager")
    assert (fast, engine) == ("fused", "eager") and distance(ours, wanted) < 1e-12 < 1e-4 < distance(
        ours, unchanged
    )
    with pytest.raises(
        dfl_dist.InputError, match="engine=fused cannot run: the model's mode or flags have changed"
    ):
        trained("fused")


def always_dropping():
    return Wired(lambda m, x: m.both(functional.dropout(x)))


def test_dropout_that_stays_on_in_evaluation_gives_one_test_loss():
    one, three = (run(KEYS, ranks, always_dropping, DATA) for ranks in (1, 3))
    assert one.lines[-1]["test_loss"] == pytest.approx(three.lines[-1]["test_loss"], rel=1e-9)
    assert distance(dfl_dist.load_weights(one.out), dfl_dist.load_weights(three.out)) < 1e-9
