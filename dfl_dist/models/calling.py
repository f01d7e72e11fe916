"""How any module is called: where its scores are, and which of its parts stay in eval mode while it trains."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from dfl_dist.data.inputs import Bundle, Inputs
from dfl_dist.errors import InputError, brief


def arguments(x: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A batch as a model's arguments by position and by name."""
    parts = x.parts if isinstance(x, Bundle) else (x,)
    return ((), parts) if isinstance(parts, dict) else (parts, {})


def call_model(module: nn.Module, x: Inputs) -> Any:
    by_position, by_name = arguments(x)
    return module(*by_position, **by_name)


def scores_of(outputs: Any) -> Any:
    """The scores among a model's outputs: they are alone, under `logits`, or first in a tuple."""
    if isinstance(outputs, Tensor):
        return outputs
    if isinstance(outputs, Mapping):
        return outputs.get("logits", outputs)
    if hasattr(outputs, "logits"):
        return outputs.logits
    return outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs


def with_sample_axis(scores: Any, samples: int, axes: int = 1) -> Any:
    """Puts back the axis that `squeeze()` takes from a batch of one. `axes` is the number that other batches have."""
    is_squeezed = samples == 1 and isinstance(scores, Tensor) and (scores.dim() < axes or len(scores) != 1)
    return scores[None] if is_squeezed else scores


def try_scores(module: nn.Module, x: Inputs) -> Tensor:
    """The scores of one batch, with every way to fail explained."""
    try:
        scores = with_sample_axis(scores_of(call_model(module, x.clone())), len(x))
    except Exception as error:
        if isinstance(x, Bundle):
            fault = f"be called with {_described(x)}"
        else:
            fault = f"take a batch of shape {tuple(x.shape)} and type {x.dtype}"
            fault += "" if module.training else " in eval mode"
        raise InputError(f"model cannot {fault} ({brief(error)}). {_cure(error, x)}") from error
    if not (isinstance(scores, Tensor) and scores.shape[:1] == x.shape[:1]):
        got = tuple(scores.shape) if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
        raise InputError(
            f"model must return a tensor with a row of scores for each of the {len(x)} samples, but gave {got}. "
            "The scores may also come first in a tuple, or under `logits`."
        )
    return scores


def _cure(error: Exception, x: Inputs) -> str:
    if isinstance(error, IndexError) and "index out of range in self" in str(error):  # an embedding's words
        return (
            "A token is beyond its vocabulary, or a sequence is too long. Use the model's own tokenizer, with "
            "its limit on the length."
        )
    if isinstance(x, Bundle) and isinstance(error, TypeError):
        return "Give forward an argument for each of a sample's inputs, or leave some out of the data."
    return "Make it fit the data's input_shape" + ", or set image_size to what it takes" * (x.ndim == 4) + "."


def _described(x: Bundle) -> str:
    shapes = [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in x.tensors]
    return ", ".join(map("=".join, zip(x.names, shapes, strict=True)) if x.names else shapes)


def scores_come_later(module: nn.Module, x: Inputs, classes: int) -> bool:
    """Whether a later item of the model's tuple has a column for each class, where the first has not."""
    outputs = call_model(module, x.clone())
    fits = (
        [getattr(item, "shape", ())[1:] == (classes,) for item in outputs]
        if isinstance(outputs, tuple | list)
        else []
    )
    return any(fits) and not fits[0]


def eval_mode_parts(module: nn.Module, name: str = "", parent_rests: bool = False) -> Iterator[str]:
    """The parts that are frozen and in eval mode, by name. A part without parameters follows its parent."""
    weights = list(module.parameters())
    rests = not (module.training or any(w.requires_grad for w in weights)) if weights else parent_rests
    if rests:
        yield name
    for child_name, child in module.named_children():
        yield from eval_mode_parts(child, f"{name}.{child_name}".removeprefix("."), rests)


def norms_with_statistics(module: nn.Module) -> set[str]:
    """The layers, such as BatchNorm, that have running statistics to use in eval mode."""
    return {name for name, part in module.named_modules() if getattr(part, "track_running_stats", False)}


def enter_training(module: nn.Module, in_eval_mode: Collection[str]) -> nn.Module:
    module.train()  # its own, since a model may override it
    for name, part in module.named_modules() if in_eval_mode else ():
        if name in in_eval_mode:
            part.training = False
    return module
