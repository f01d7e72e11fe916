"""LoRA runs against a plain peft loop, and the memory of the frozen base."""

import copy
import zlib
from functools import cache
from unittest.mock import patch

import comparison
import labelled_runs
import numpy as np
import pytest
import torch
from gpu_runs import assert_like_cpu
from sampling import FULL
from standing_ranks import on_ranks
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import dfl_dist
from dfl_dist.comm.world import World
from dfl_dist.training.preparation import memory
from dfl_dist.training.preparation.plan import plan_run

SIZES = 5, 9, 4, 7
KEYS = comparison.KEYS | {"algorithm": "dfedavg", "topology": "ring", "local_epochs": 1, "lr_decay": 1}
KEYS |= {"optimizer": "adamw", "lr": 0.01, "finetune": "lora", "lora_rank": 2}
WIDE = 600  # a square layer of this width is a large base


def bert():
    import transformers

    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 8}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(
        **sizes, **dropout, num_hidden_layers=2, num_attention_heads=2, num_labels=3, initializer_range=0.3
    )
    return transformers.BertForSequenceClassification(config).eval()


def texts():
    def sample(rng, count):
        mask = np.arange(8) < rng.integers(2, 8, (count, 1))
        return {"input_ids": rng.integers(1, 11, (count, 8)) * mask, "attention_mask": mask.astype(np.int64)}

    return comparison.arrays(sample, SIZES)


@cache
def plain_peft_loop(trains_a):
    """Each client's trainable tensors after three rounds on a ring."""
    import peft

    data, base = texts(), comparison.seeded(bert)
    torch.manual_seed(KEYS["seed"])
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="SEQ_CLS")).double().train()
    weights = {
        name: weight
        for name, weight in model.named_parameters()
        if weight.requires_grad and (trains_a or "lora_A" not in name)
    }
    clients = [{name: weight.detach().clone() for name, weight in weights.items()} for _ in SIZES]
    for round in 1, 2, 3:
        for client, own in enumerate(clients):
            model.load_state_dict(own, strict=False)
            optimizer = torch.optim.AdamW(weights.values(), lr=KEYS["lr"], weight_decay=KEYS["weight_decay"])
            rng = np.random.default_rng([KEYS["seed"], zlib.crc32(b"batches"), client, round])
            rows = np.flatnonzero(data["client_train"] == client)[rng.permutation(SIZES[client])]
            for batch in np.split(rows, range(4, len(rows), 4)):
                scores = model(**{name: torch.from_numpy(x[batch]) for name, x in data["x_train"].items()})
                optimizer.zero_grad()
                functional.cross_entropy(scores.logits, torch.from_numpy(data["y_train"][batch])).backward()
                optimizer.step()
            own.update({name: weight.detach().clone() for name, weight in weights.items()})
        clients = [
            {n: sum(clients[(i + k) % 4][n] for k in (-1, 0, 1)) / 3 for n in weights} for i in range(4)
        ]
    plain = {n: n.removeprefix("base_model.model.").replace(".modules_to_save.default", "") for n in weights}
    return [{plain[name]: tensor for name, tensor in own.items()} for own in clients]


@pytest.mark.parametrize(("finetune", "ranks"), [("lora", [2, 1]), ("lora-b", [1]), *[("lora", [3])] * FULL])
def test_lora_equals_a_plain_peft_loop(finetune, ranks):
    """With two numbers of ranks, the second resumes after one round."""
    for rounds, size in zip([1, 3][-len(ranks) :], ranks, strict=True):
        run = comparison.run(KEYS | {"finetune": finetune, "rounds": rounds}, size, bert, texts(), out="run")
    for client, wanted in enumerate(plain_peft_loop(trains_a=finetune == "lora")):
        found = dfl_dist.load_weights(run.out, client)
        torch.testing.assert_close({name: found[name] for name in wanted}, wanted, rtol=0, atol=1e-9)
    log = " ".join((run.out / "train.log").read_text().split())
    trained = 4 * 2 * 8 * (2 if finetune == "lora" else 1) + 27
    assert (
        f"trains {trained} of " in log and "adapters of rank 2 on 4 layers, and the layer classifier" in log
    )
    assert ("resuming after round 1" in log) == (len(ranks) > 1)


def wide():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(60, WIDE), nn.Linear(WIDE, WIDE), nn.Tanh(), nn.Linear(WIDE, 3)
    )


def wide_in_bf16(input_shape, num_classes):
    return wide().bfloat16()


class LargeAllocations(TorchDispatchMode):
    """Counts the new tensors of the size of the base's largest layer."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_large = isinstance(result, torch.Tensor) and result.numel() == WIDE**2
        self.count += is_large and not (function.is_view or function._schema.is_mutable)
        return result


@pytest.mark.parametrize(
    "keys", [{"finetune": "lora"}, {"finetune": "head", "best_metric": "val_loss", "val_fraction": 0.3}]
)
def test_a_run_makes_one_copy_of_the_callers_base(keys):
    model, config = wide(), dfl_dist.Config(**KEYS | keys | {"precision": "fp32", "rounds": 1}, keep="model")
    before = copy.deepcopy(model.state_dict())
    with LargeAllocations() as allocations:
        result = dfl_dist.train(config, model=model, dataset=comparison.pictures(SIZES))
    assert allocations.count == 1
    for weight in result.model.parameters():
        weight.data.zero_()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class Teacher(nn.Module):
    """Its frozen layer is a moving average, which trial calls must not advance."""

    def __init__(self):
        super().__init__()
        self.student = nn.Linear(60, 3)
        self.average = nn.Parameter(torch.zeros(WIDE, WIDE), requires_grad=False)

    def forward(self, x):
        if self.training:
            self.average.data[0].add_(1)
        return self.student(x.flatten(1))


def test_a_frozen_weight_that_the_model_writes_to_is_not_shared():
    config = dfl_dist.Config(**KEYS | {"finetune": "all"})
    plan = plan_run(config, model=Teacher(), dataset=comparison.pictures(SIZES))
    assert plan.model.traits.own_buffers == ("average",) and not plan.model.module.average.any()


class Drifting(nn.Sequential):
    """It writes to its base only after the start's trials."""

    calls = 0

    def forward(self, x):
        Drifting.calls += 1
        if Drifting.calls == 0:
            self[2].weight.data[0, 0] += 1
        return super().forward(x)


def test_a_later_change_of_the_base_ends_the_run():
    def change_next(line):
        Drifting.calls = -1

    keys = KEYS | {"engine": "eager"}
    message = comparison.refusal(keys, build=lambda: Drifting(*wide()), callback=change_next)
    assert "2.base_layer.weight has changed in training" in message


def sent_at_start(alike):
    torch.manual_seed(0)
    model, sent, take = wide(), [], World.take_from_first

    def counting(world, tensors):
        tensors = list(tensors)
        sent.extend(tensor.numel() for tensor in tensors)
        take(world, tensors)

    if not alike:
        model[2].weight.data[-1, -1] += torch.distributed.get_rank()
    config = dfl_dist.Config(**KEYS | {"finetune": "head", "rounds": 1}, out=f"run-{alike}")
    with patch.object(World, "take_from_first", counting):
        result = dfl_dist.train(config, model=model, dataset=comparison.pictures(SIZES))
    return sent, dfl_dist.load_weights(result.out)


def test_only_tensors_that_differ_between_ranks_are_sent():
    (none, weights), (some, others) = (on_ranks(3, sent_at_start, alike) for alike in (True, False))
    assert (none, some) == ([], [WIDE**2])
    torch.testing.assert_close(weights, others, rtol=0, atol=0)


@pytest.mark.parametrize("finetune", ["lora", "lora-b", "head"])
def test_a_base_stays_in_bf16(finetune):
    keys = KEYS | {"finetune": finetune, "model": "test_lora:wide_in_bf16"}
    full, half = (
        dfl_dist.train(dfl_dist.Config(**keys | {"precision": each}), dataset=comparison.pictures(SIZES))
        for each in ("fp32", "bf16")
    )
    types = {(w.requires_grad, w.dtype) for w in half.model.parameters() if w.dim() == 2}
    assert types == {(False, torch.bfloat16), (True, torch.float32)}
    for name in "train_loss", "test_loss":
        assert half.metrics[-1][name] == pytest.approx(full.metrics[-1][name], rel=0.05)
    evaluated = dfl_dist.load_model(half.out)(comparison.pictures(SIZES)["x_test"]).float()
    loss = functional.cross_entropy(evaluated, torch.from_numpy(comparison.pictures(SIZES)["y_test"]))
    assert loss.item() == pytest.approx(half.metrics[-1]["test_loss"], rel=1e-3)
    assert ("computed once" in (half.out / "train.log").read_text()) == (finetune == "head")


def test_the_memory_check_counts_the_base_once_on_each_gpu():
    config = dfl_dist.Config(**KEYS | {"finetune": "head"})
    plan = plan_run(config, model=wide(), dataset=comparison.pictures(SIZES))
    for needs in memory.estimate(plan, ranks=2, gpu=True):
        assert 1 < memory.total(need for need in needs if need.on_gpu) / (8 * 661 * WIDE) < 1.3


def test_lora_on_the_pretended_gpu():
    assert_like_cpu(finetune="lora", lora_rank=2, devices=("cuda", "cpu", "cuda"))


def test_the_summary_says_if_no_layer_could_be_adapted():
    def warns(layer):
        model = nn.Sequential(layer, nn.Linear(3, 3))
        summary = labelled_runs.train(model, finetune="lora", lora_rank=2, overwrite=True).summary
        return any("only its head trains" in text for text in summary["warnings"])

    assert warns(nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))) and not warns(nn.Linear(3, 3))
