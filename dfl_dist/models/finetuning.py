"""The `finetune` key: which of a model's parameters train."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from dfl_dist.errors import InputError, did_you_mean, some
from dfl_dist.models.calling import try_scores
from dfl_dist.models.copying import copy_module
from dfl_dist.models.lora import adapted_layers, add_adapters, choose_layers
from dfl_dist.models.tracing import ModelWatcher
from dfl_dist.randomness import seeded

_LORA = ("lora", "lora-b")
_WORDS = ("all", "head", *_LORA)


def apply_finetune(
    model: nn.Module,
    finetune: str | Sequence[str],
    lora_rank: int,
    head: Collection[str] | None = None,
    x: Any = None,
    adapted: Sequence[str] = (),
) -> nn.Module:
    """Freeze what does not train, and add LoRA's adapters from the global generator. The model is changed in place.

    `head` names the head's modules. Without it, the head is the last layer that the model applies to the batch x.
    `adapted` names the layers on which a stored run has its adapters.
    """
    choices = choices_of(finetune)
    if choices == ["all"]:
        return model
    if len(choices) > 1 and (alone := set(choices) & {"all", *_LORA}):
        raise InputError(f"finetune: {min(alone)} stands alone. Only head can be listed with patterns.")
    uses = _Uses(model.cpu(), x)
    of_head = uses.last_layer() if head is None else [n for part in head for n in _matching(model, part)]
    if choices[0] in _LORA:
        if adapted_layers(model.state_dict()):
            raise InputError(
                "finetune: the model has peft's adapters already. With finetune=all, those train."
            )
        layers = [name for name in adapted if name in uses.calls]  # another model is refused later
        layers = layers or choose_layers(
            model, uses.calls.keys() - {"", *_layers(of_head)}, uses.read_again()
        )
        in_full = _trained_beside_adapters(model, of_head)
        add_adapters(model, layers, lora_rank, trains_a=choices[0] == "lora")
        for weight in in_full:
            weight.requires_grad = True
        _refuse_bypassed(layers, _Uses(model, x).calls)
        return model.train()
    if "head" in choices and not of_head:
        raise InputError(
            "finetune: the model has no head of its own to train. Use lora, or patterns of names."
        )
    _train_only(
        model, [n for each in choices for n in (of_head if each == "head" else _matching(model, each))]
    )
    return model.eval()  # so that the frozen parts stay in eval mode


def warning_of_no_adapters(model: nn.Module, finetune: str | Sequence[str]) -> str | None:
    if choices_of(finetune)[0] not in _LORA or adapted_layers(dict(model.named_parameters())):
        return None
    return "finetune: an adapter would be wrong on each of this model's layers, so only its head trains"


def choices_of(finetune: str | Sequence[str]) -> list[str]:
    """The key's words or patterns, which a flag separates by commas."""
    choices = [each.strip() for each in (finetune.split(",") if isinstance(finetune, str) else finetune)]
    if not (choices and all(choices)):
        raise InputError(
            f"finetune has an empty name. Give {', '.join(_WORDS)}, or patterns of parameter names."
        )
    return choices


def freezes_first_part(finetune: str | Sequence[str]) -> bool:
    """Whether the key may leave the model's first layers with nothing to train."""
    return choices_of(finetune)[0] not in ("all", *_LORA)


def holds_base_in_bf16(finetune: str | Sequence[str], precision: str) -> bool:
    return precision == "bf16" and choices_of(finetune) != ["all"]


def describe_finetune(model: nn.Module, finetune: str | Sequence[str], lora_rank: int) -> str | None:
    """What trains, and its share of the model. None if the key is at its default and nothing is frozen."""
    weights, choices = dict(model.named_parameters()), choices_of(finetune)
    trained = [name for name, weight in weights.items() if weight.requires_grad]
    if choices == ["all"] and len(trained) == len(weights):
        return None
    factors = [name for name in trained if ".lora_" in name and choices[0] in _LORA]
    parts = []
    if adapted := len({name.partition(".lora_")[0] for name in factors}):
        kind = "the B factors of adapters" if choices == ["lora-b"] else "adapters"
        parts.append(f"{kind} of rank {lora_rank} on {adapted} {'layers' if adapted > 1 else 'layer'}")
    if layers := _layers([name for name in trained if name not in factors]):
        parts.append(f"the {'layers' if len(layers) > 1 else 'layer'} {some(layers)}")
    count, total = (sum(weights[name].numel() for name in names) for names in (trained, weights))
    frozen = sum(w.nbytes for w in weights.values() if not (w.requires_grad or w.is_sparse))
    return (
        f"{count:,} of {total:,} parameters ({100 * count / total:.3g}%), in {', and '.join(parts)}. "
        f"The frozen ones take {frozen / 1e6:,.1f} MB on each rank"
    )


def _matching(model: nn.Module, pattern: str) -> list[str]:
    """The parameters that a pattern names, by their own name or by that of a module around them."""
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    if found := [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]:
        return found
    inner = any(fnmatchcase(name, f"*{pattern}*") for name in names)
    hint = (
        f" Did you mean *{pattern}*?" if inner else did_you_mean(pattern, [*_WORDS, *names, *_layers(names)])
    )
    raise InputError(
        f"finetune: {pattern} matches no parameter. The model's last are {some(names[::-1])}.{hint}"
    )


def _layers(names: Collection[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))


def _train_only(model: nn.Module, names: Collection[str]) -> None:
    weights = dict(model.named_parameters(remove_duplicate=False))
    chosen = {id(weights[name]) for name in names}
    for weight in weights.values():
        weight.requires_grad = id(weight) in chosen and (weight.is_floating_point() or weight.is_complex())


def _trained_beside_adapters(model: nn.Module, of_head: list[str]) -> list[nn.Parameter]:
    """A head that is the embedding too belongs to the base. A lazy layer has no values to keep."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    tied = {id(weight) for name, weight in weights.items() if name not in of_head}
    return [w for n, w in weights.items() if (n in of_head and id(w) not in tied) or nn.parameter.is_lazy(w)]


def _refuse_bypassed(adapted: list[str], called: Collection[str]) -> None:
    """peft puts a new module in a layer's place, so any other reference to the layer skips the adapter."""
    # The copy that is watched compiles anew, which hides that torch.compile still holds the old layer.
    if bypassed := [name for name in adapted if name not in called or name.endswith("._orig_mod")]:
        raise InputError(
            f"finetune: the model would skip LoRA's adapter on {some(bypassed)}, since it calls the layer through "
            "a plain list, a closure or torch.compile(layer). Hold layers in an nn.ModuleList, and compile one "
            "with layer.compile()."
        )


class _Uses(ModelWatcher):
    """Which layers a model calls for a batch, and in which order it computes with its parameters.

    If it cannot be tried, all layers count, in the order in which they were made.
    """

    def __init__(self, model: nn.Module, x: Any) -> None:
        super().__init__()
        self._weights = dict(model.named_parameters())
        self._order, self.calls = list(self._weights), Counter(name for name, _ in model.named_modules())
        if x is not None:
            with suppress(Exception):  # a model that cannot take x is refused later, with the reason
                self._watch(model, x)

    def _watch(self, model: nn.Module, x: Any) -> None:
        ready = [weight for weight in model.parameters() if not nn.parameter.is_lazy(weight)]
        trial, calls = copy_module(model, {id(weight): weight for weight in ready}).eval(), Counter[str]()
        self._names, self._seen = {id(weight): name for name, weight in trial.named_parameters()}, list[str]()
        for name, part in trial.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_pre_hook(lambda *_, name=name: calls.update([name]))
        dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
        x = tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, x)
        with seeded(0), torch.no_grad(), self:
            try_scores(trial, x)
        self._order, self.calls = self._seen or self._order, calls
        self._weights = dict(trial.named_parameters())

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if any(isinstance(value, Tensor) for value in tree_leaves(result)):
            self._seen += [self._names[id(v)] for v in tree_leaves((args, kwargs)) if id(v) in self._names]
        return result

    def read_again(self) -> set[str]:
        """The layers whose weight is used more often than they are called, as by a tied decoder."""
        uses = Counter(self._order)
        return {name for name, count in self.calls.items() if uses[f"{name}.weight"] > count}

    def last_layer(self) -> list[str]:
        """The parameters of the last layer with a matrix, and any that the model uses after it."""
        lazy_or_matrix = (
            nn.parameter.is_lazy(w) or w.dim() > 1 for w in map(self._weights.__getitem__, self._order)
        )
        last = max((place for place, is_one in enumerate(lazy_or_matrix) if is_one), default=0)
        later = self._order[last:]
        layer = later[0].rpartition(".")[0].partition(".parametrizations.")[0] if later else ""
        return [name for name in self._weights if name in later or (layer and name.startswith(f"{layer}."))]
