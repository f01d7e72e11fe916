"""Adds peft's low-rank adapters to the layers for which they are right, and merges them again."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from torch import nn

from dfl_dist.errors import InputError, brief, some

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_PLAIN_PRODUCTS = (
    "Linear.forward",
    "Conv1D.forward",
    "FalconLinear.forward",
)  # Conv1D is GPT-2's linear layer


def _import_peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise InputError(
            f"finetune: LoRA needs peft ({brief(error)}). Run: pip install 'dfl_dist[pretrained]'"
        ) from None
    return peft


def adapted_layers(tensors: Collection[str]) -> list[str]:
    """The layers with adapters, from the names of a model's tensors."""
    return list(dict.fromkeys(name.partition(".lora_B.")[0] for name in tensors if ".lora_B." in name))


def choose_layers(model: nn.Module, candidates: Collection[str], read_again: Collection[str]) -> list[str]:
    """Of the layers that can take an adapter, those that peft picks for this architecture, or else all."""
    usual = _import_peft().utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    from transformers.pytorch_utils import Conv1D

    kinds, shared = (nn.Linear, Conv1D, *_CONVOLUTIONS), _shared_weights(model)
    parts = {
        name: part for name, part in model.named_modules() if name in candidates and isinstance(part, kinds)
    }
    if not parts:
        raise InputError(
            "finetune: LoRA finds no linear or convolutional layer before the head. Use all or head."
        )
    layers = [
        name
        for name, part in parts.items()
        if _is_plain(part) and not (id(part.weight) in shared or name in read_again or _is_fused(model, name))
    ]
    ends = tuple(
        f".{end}" for end in usual.get(getattr(getattr(model, "config", None), "model_type", ""), ())
    )
    return [name for name in layers if name.endswith(ends)] or layers


def add_adapters(model: nn.Module, layers: list[str], rank: int, trains_a: bool) -> None:
    """Freezes all but the adapters, whose A is drawn from the global generator."""
    peft = _import_peft()
    if not layers:
        model.requires_grad_(False)
        return
    parts: list[Any] = [model.get_submodule(name) for name in layers]
    if rank > (widest := max(min(part.weight.shape[0], part.weight[0].numel()) for part in parts)):
        raise InputError(
            f"lora_rank={rank} is more than any layer's own rank, of at most {widest}. Lower it."
        )
    transposed = any(type(part).__name__ == "Conv1D" for part in parts)
    try:
        config = peft.LoraConfig(r=rank, target_modules=layers, fan_in_fan_out=transposed)
        config.exclude_modules = _lookalikes(model, layers) or None
        peft.inject_adapter_in_model(config, model)
    except Exception as error:
        raise InputError(
            f"finetune: peft cannot adapt this model ({brief(error)}). Use head, or patterns."
        ) from error
    for part in model.modules():
        if isinstance(part, peft.tuners.lora.LoraLayer):
            part.lora_A.requires_grad_(trains_a)
        # In eval mode, torch's fused kernels for these two read the base's weights and would skip the adapters.
        elif isinstance(part, nn.TransformerEncoderLayer):
            part.activation_relu_or_gelu = 0
        elif isinstance(part, nn.TransformerEncoder):
            part.use_nested_tensor = False


def merge_adapters(model: nn.Module) -> None:
    """Add each adapter to its layer's weight, and remove it."""
    layers: dict[str, Any] = {name: model.get_submodule(name) for name in adapted_layers(model.state_dict())}
    shared = _shared_weights(model)
    if unfit := [n for n, a in layers.items() if not _is_plain(a.base_layer) or id(a.weight) in shared]:
        raise InputError(
            f"merging the adapter on {some(unfit)} would change the model's scores. Use dfl_dist.load_model, "
            "or train again with --overwrite."
        )
    for name, layer in layers.items():
        layer.merge()
        model.set_submodule(name, layer.base_layer)
    vars(model).pop("peft_config", None)


def _is_plain(layer: Any) -> bool:
    """Whether the layer is the product with its weight and no more, so that an adapter adds BA to that weight."""
    if type(layer) in _CONVOLUTIONS:  # peft would build the factors from a subclass too
        is_product = layer.groups == 1
    else:
        forward = type(layer).forward
        is_known = getattr(forward, "__module__", "").startswith(("torch.", "transformers."))
        is_product = is_known and getattr(forward, "__qualname__", "") in _PLAIN_PRODUCTS
    if not is_product or "forward" in vars(layer) or layer._forward_hooks or layer._forward_pre_hooks:
        return False
    is_attentions = isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)  # it is never called
    return "weight" in layer._parameters and not is_attentions  # a parametrization computes its weight


def _is_fused(model: nn.Module, name: str) -> bool:
    """Mamba's kernels read these layers' weights, so peft rejects them."""
    parent, _, own = name.rpartition(".")
    return own in ("out_proj", "conv1d") and hasattr(model.get_submodule(parent), "A_log")


def _shared_weights(model: nn.Module) -> set[int]:
    """The weights that two layers hold, or whose layer is in two places. An adapter would serve only one of them."""
    places = (child for part in model.modules() for child in part._modules.values() if child is not None)
    counts = Counter(id(weight) for part in (model, *places) for weight in part.parameters(recurse=False))
    return {weight for weight, count in counts.items() if count > 1}


def _lookalikes(model: nn.Module, targets: list[str]) -> str:
    """peft takes a target for the end of a name, so that `0` would also mean `body.0`. This matches such others."""
    ends = tuple(f".{name}" for name in targets)
    others = [name for name, _ in model.named_modules() if name.endswith(ends) and name not in targets]
    return "|".join(name.replace(".", r"\.") for name in others)
