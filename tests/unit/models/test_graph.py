"""A model's graph equals the module on any batch, and whatever could make it differ leaves the model without one."""

import random

import numpy as np
import pytest
import torch
from odd_models import ODD
from torch import nn
from torch.nn import functional as F

from dfl_dist.data.inputs import Bundle
from dfl_dist.models.copying import tensors_of
from dfl_dist.models.graph import Unknown, trace
from dfl_dist.models.plainness import IGNORING_PADDING, ignores_padding


class Net(nn.Module):
    """It takes 4×4×4 samples, so that no mistake of an axis shows in a shape."""

    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.square, self.conv = wiring, nn.Linear(4, 4), nn.Conv2d(4, 4, 3, padding=1)
        self.token, self.norm = nn.Parameter(torch.randn(1, 1, 4, 4)), nn.BatchNorm2d(4)
        self.history, self.plain = [], torch.ones(4)

    def forward(self, x):
        return self.wiring(self, self.conv(x))


def attention(m, x):
    count, *_ = x.shape
    query, key, value = x[:, :3].reshape(count, 2, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
    return F.scaled_dot_product_attention(query, key, value) + (query @ key.transpose(-1, -2)) @ value


SEPARABLE = [
    lambda m, x: x.view(len(x), -1),
    lambda m, x: x.view(-1, np.prod(x.size()[1:])),
    lambda m, x: x.reshape((x.size(0), 8, x.shape[-1], 2)).amax(dim=(1, -1)),
    lambda m, x: torch.flatten(input=x, start_dim=1).softmax(-1) if x.dim() == 4 else x,
    lambda m, x: 1 / (2 + x.tanh()) - (1 - x) ** 2 * m.token,
    lambda m, x: torch.cat([m.token.expand(x.shape[0], -1, -1, -1), x], dim=1)[:, 0],
    lambda m, x: torch.stack(x.chunk(2, 1), -1)[..., 0].max(1).values,
    lambda m, x: F.layer_norm(m.square(x), (4,)) @ m.square.weight.T + torch.arange(4, device=x.device),
    lambda m, x: F.interpolate(F.pad(x, (1, 1)), scale_factor=2).permute(0, 2, 3, 1).contiguous().double(),
    lambda m, x: F.max_pool2d(F.relu(x, inplace=True), 2).add_(1).masked_fill(x[..., :2, :2] > 0, 0),
    lambda m, x: m.square(F.adaptive_avg_pool2d(x, 1).squeeze()).relu(),
    attention,
]


def changed_through_a_view(m, x):
    x.flatten(1).relu_()
    return x


def catching(m, x):
    try:
        return x / x.max().item()
    except Exception:
        return x


def counting(m, x):
    m.history.append(1)
    return x


UNKNOWN = [
    *(lambda m, x, f=f: f(x, 0) + x for f in (torch.softmax, torch.mean, torch.cumsum, torch.logsumexp)),
    lambda m, x: x - x.mean(),
    lambda m, x: x.softmax(-4),
    lambda m, x: x / x.sum((0, 1)),
    lambda m, x: x.flip(0),
    lambda m, x: torch.where(x[:, 0, 0, 0] < 100)[0],
    lambda m, x: x[:2],
    lambda m, x: x[[1, 0]],
    lambda m, x: x[..., :2, :, :, :],
    lambda m, x: x[:, :2].transpose(0, 1),
    lambda m, x: x[:, :2].permute(1, 0, 2, 3),
    lambda m, x: x[:, :2].permute(1, 0, 2, 3).relu(),
    lambda m, x: x.view(2, -1),
    lambda m, x: x.view(-1, 32)[:2],
    lambda m, x: x.view(len(x), len(x), -1),
    lambda m, x: x[:, 0, 0, :2] + x[:, 0, 0, 0],
    lambda m, x: x[:, 0, 0, :2] @ x[:, 0, 0],
    lambda m, x: x[:, 0, 0] * m.square.weight[:2],
    lambda m, x: F.layer_norm(x, x.shape),
    lambda m, x: F.adaptive_avg_pool2d(x, 1).squeeze().softmax(1),
    lambda m, x: x / len(x),
    lambda m, x: x / x.numel(),
    lambda m, x: x if len(x) < 100 else -x,
    lambda m, x: x if x.size(0) != 7 else -x,
    lambda m, x: x if int(x.shape[0]) else -x,
    lambda m, x: x if x.max() < 100 else -x,
    lambda m, x: x if random.random() < 0.999 else -x,
    lambda m, x: x if np.random.rand() < 0.999 else -x,
    lambda m, x: x if m.training else x + torch.randn_like(x),
    lambda m, x: x * m.plain,
    lambda m, x: x + torch.no_grad()(m.token.mul_)(2),
    lambda m, x: x + m.norm.running_mean.add_(1),
    changed_through_a_view,
    catching,
    counting,
]


def traced(module, shape):
    before = {name: tensor.clone() for name, tensor in tensors_of(module).items()}
    try:
        return trace(module, torch.randn(2, *shape).double())
    finally:
        torch.testing.assert_close(tensors_of(module), before, rtol=0, atol=0)


@pytest.mark.parametrize("wiring", SEPARABLE)
def test_a_graph_gives_each_sample_what_the_module_gives_it_alone(wiring):
    module, x = Net(wiring).double(), torch.randn(5, 4, 4, 4).double()
    alone = torch.stack([module(sample[None]).flatten() for sample in x])
    for graph in traced(module, (4, 4, 4)):
        assert not graph.unbatchable
        for each in graph, graph.pooling_first():
            images = x.contiguous(memory_format=torch.channels_last)
            torch.testing.assert_close(each(images, tensors_of(module)).flatten(1), alone, rtol=0, atol=1e-12)


@pytest.mark.parametrize("wiring", UNKNOWN)
def test_what_may_depend_on_the_batch_or_on_hidden_state_has_no_graph(wiring):
    module = Net(wiring).double()
    module(torch.randn(2, 4, 4, 4).double())  # the fault is not that it fails
    with pytest.raises(Unknown, match=r"^(?!the model cannot be traced)"):
        traced(module, (4, 4, 4))


def test_a_forward_that_counts_outside_its_module_has_no_graph():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            return super().forward(x) * (1 if Counting.calls < 50 else 2)

    with pytest.raises(Unknown, match="assigns to an attribute"):
        traced(Counting(4, 4).double(), (4,))


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "efficientnet", "regnet", "convnext"])
def test_torchvisions_convolutional_networks_have_graphs(name):
    module, x = ODD[name](), torch.randn(3, 3, 8, 8).double()
    for graph, training in zip(traced(module, (3, 8, 8)), (True, False), strict=True):
        torch.testing.assert_close(
            graph(x, tensors_of(module)), module.train(training)(x), rtol=0, atol=1e-12
        )


@pytest.mark.parametrize("kind", sorted(IGNORING_PADDING))
def test_the_listed_models_of_transformers_ignore_padding(kind):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"intermediate_size": 8, "vocab_size": 9, "pad_token_id": 1, "pooler_hidden_size": 16}
    config = transformers.AutoConfig.for_model(kind, **sizes, bos_token_id=2, eos_token_id=3)
    module = transformers.AutoModel.from_config(config).eval()
    x = Bundle(
        {"input_ids": torch.tensor([[4, 5, 6, 1, 1]]), "attention_mask": torch.tensor([[1, 1, 1, 0, 0]])}
    )
    padded, cut = (module(**each.parts)[0][:, :3] for each in (x, x.map(lambda part: part[:, :3])))
    assert ignores_padding(module)
    torch.testing.assert_close(padded, cut, rtol=0, atol=1e-5)


def test_another_model_of_transformers_keeps_its_padding():
    import transformers

    config = transformers.ConvBertConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=9
    )
    assert not ignores_padding(transformers.ConvBertModel(config))
