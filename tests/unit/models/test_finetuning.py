"""The `finetune` key on plain modules: what trains, what LoRA adapts, and what is refused."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from dfl_dist.errors import InputError
from dfl_dist.models import build_model
from dfl_dist.models.calling import eval_mode_parts
from dfl_dist.models.finetuning import apply_finetune
from dfl_dist.models.lora import merge_adapters


class HeadFirst(nn.Module):
    """It makes its head first, and ends in a temperature and a layer that it never calls."""

    def __init__(self):
        super().__init__()
        self.temperature, self.out = nn.Parameter(torch.ones(())), nn.Linear(6, 3)
        self.body = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Linear(6, 6))
        self.read, self.spare = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        return self.out(functional.linear(self.body(x), self.read.weight)) / self.temperature


def trained(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


def adapted(model):
    return {name.partition(".lora_B")[0] for name in trained(model) if "lora_B" in name}


def tuned(finetune, model=None, rank=2, **options):
    return apply_finetune(model or HeadFirst(), finetune, rank, **{"x": torch.randn(2, 4).double()} | options)


def test_all_leaves_the_users_own_choice():
    model = HeadFirst()
    model.body.requires_grad_(False)
    before = trained(model)
    assert trained(tuned("all", model)) == before and model.training


def test_the_head_is_the_last_layer_that_is_used():
    model = tuned("head", HeadFirst().requires_grad_(False))
    assert trained(model) == {"out.weight", "out.bias", "temperature"}
    assert {"body", "body.1"} <= set(eval_mode_parts(model))
    assert trained(tuned("head", head=["spare"])) == {"spare.weight", "spare.bias"}


@pytest.mark.parametrize("finetune", ["body.2, sp*.bias,head", ["body.2", "sp*.bias", "head"]])
def test_patterns_name_parameters_or_modules(finetune):
    assert trained(tuned(finetune)) - trained(tuned("head")) == {"body.2.weight", "body.2.bias", "spare.bias"}


@pytest.mark.parametrize(
    ("finetune", "options", "message"),
    [
        ("out,bias", {}, r"bias matches no parameter.* Did you mean \*bias\*"),
        ("lroa", {}, "Did you mean lora"),
        ("out,", {}, "empty name"),
        ([], {}, "empty name"),
        ("lora,out", {}, "lora stands alone"),
        ("head", {"head": []}, "no head"),
        ("lora", {"rank": 10**9}, "at most 6"),
        ("lora", {"model": nn.Linear(4, 3)}, "no linear or convolutional layer"),
    ],
)
def test_refusals(finetune, options, message):
    with pytest.raises(InputError, match=message):
        tuned(finetune, **options)


def test_lora_adapts_the_layers_that_are_called_and_trains_the_head():
    model = tuned("lora")
    factors = {f"body.{i}.lora_{factor}.default.weight" for i in (0, 2) for factor in "AB"}
    assert trained(model) == factors | trained(tuned("head"))
    assert trained(tuned("lora-b")) == {name for name in trained(model) if "lora_A" not in name}
    with pytest.raises(InputError, match="adapters already"):
        tuned("lora", model)


def test_lora_leaves_a_head_whose_name_ends_like_a_target():
    model = tuned("lora", nn.Sequential(nn.Linear(4, 6), nn.Sequential(nn.LazyLinear(3))))
    assert adapted(model) == {"0"} and {"1.0.weight", "1.0.bias"} < trained(model)


class Indirect(nn.Module):
    def __init__(self, reach):
        super().__init__()
        self.body, self.out = nn.Linear(4, 6), nn.Linear(6, 3)
        self.first = reach(self)

    def forward(self, x):
        return self.out(self.first[0](x).tanh())


def compiled_in_place(model):
    model.body.compile(backend="eager")
    return [lambda x: model.body(x)]


def compiled_layer(model):
    model.body = torch.compile(model.body, backend="eager")
    return [lambda x: model.body(x)]


@pytest.mark.parametrize("reach", [lambda model: [model.body], compiled_layer])
def test_an_adapter_that_forward_would_skip_is_refused(reach):
    with pytest.raises(InputError, match="would skip LoRA's adapter on body"):
        tuned("lora", Indirect(reach))


def test_an_adapter_trains_on_a_layer_that_is_compiled_in_place():
    model = tuned("lora", Indirect(compiled_in_place))
    model(torch.randn(2, 4)).sum().backward()
    assert model.body.lora_B.default.weight.grad.any()


def test_a_head_that_is_the_embedding_stays_frozen_under_lora():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5, bias=False))
    model[2].weight = model[0].weight
    assert all("lora_" in name for name in trained(tuned("lora", model, x=torch.ones(2, 3).long())))


class Standardised(nn.Conv1d):
    def forward(self, x):
        return self._conv_forward(x, self.weight / self.weight.norm(), self.bias)


class Unpadded(nn.Conv1d):
    """peft would build its factors with arguments that it does not take."""

    def __init__(self, channels):
        super().__init__(channels, channels, 1)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Named(nn.Linear):
    pass


class ReadTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)

    def forward(self, x):
        return self.inner(x) @ self.inner.weight


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda module, x, y: y.tanh())
    return layer


def tied():
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    layers[1].weight = layers[0].weight
    return layers


UNFIT = {
    "a convolution's own forward": lambda: Standardised(4, 4, 1),
    "a convolution's own arguments": lambda: Unpadded(4),
    "groups": lambda: nn.Conv1d(4, 4, 1, groups=2),
    "a linear layer's own forward": lambda: Doubling(4, 4),
    "a parametrization": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "a hook": hooked,
    "a tied weight": tied,
    "a layer in two places": lambda: nn.Sequential(*[nn.Linear(4, 4)] * 2),
    "a weight that is also read": ReadTwice,
}


@pytest.mark.parametrize("kind", UNFIT)
def test_lora_leaves_frozen_what_it_could_not_merge(kind):
    model, x = (
        nn.Sequential(nn.Conv1d(4, 4, 1), UNFIT[kind](), Named(4, 4), nn.Linear(4, 3)),
        torch.randn(2, 4, 4),
    )
    tuned("lora", model, x=x)
    assert adapted(model) == {"0", "2"} and not any(name.startswith("1.") for name in trained(model))
    with torch.no_grad():
        for name in trained(model):
            model.get_parameter(name).normal_()
        scores = model(x)
        merge_adapters(model)
        torch.testing.assert_close(model(x), scores, rtol=1e-4, atol=1e-4)
    assert not adapted(model)


def test_the_head_trains_alone_where_no_layer_can_be_adapted():
    model = tuned("lora", nn.Sequential(Standardised(4, 4, 1), nn.Linear(4, 3)), x=torch.randn(2, 4, 4))
    assert trained(model) == {"1.weight", "1.bias"}


def test_stored_adapters_keep_their_layers_but_are_not_merged_wrongly():
    model = nn.Sequential(Doubling(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))
    tuned("lora", model, adapted=["0"])
    assert adapted(model) == {"0"}
    with pytest.raises(InputError, match="adapter on 0 would change"):
        merge_adapters(model)


def test_adapters_count_in_eval_mode_in_torchs_encoder():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True), 1)
    x = torch.randn(2, 3, 4)
    model = tuned("lora", nn.Sequential(encoder, nn.Linear(4, 3)), x=x)
    assert adapted(model) == {"0.layers.0.linear1", "0.layers.0.linear2"}
    with torch.no_grad():
        for name in trained(model):
            model.get_parameter(name).normal_()
        torch.testing.assert_close(model(x), model.eval()(x))


@pytest.mark.parametrize("name", ["mlp", "cnn", "lenet", "vgg11", "resnet18", "transformer"])
def test_lora_starts_from_the_built_in_models_own_function(name):
    x = torch.ones(2, 5).long() if name == "transformer" else torch.randn(2, 3, 8, 8)
    model = build_model(name, {}, 0, x.shape[1:], 3)
    before, last = model(x), {name for name, _ in list(model.named_parameters())[-2:]}
    tuned("lora", model, x=x)
    assert adapted(model) and {name for name in trained(model) if "lora_" not in name} == last
    assert torch.equal(model(x), before)
