"""Reads from autograd's record whether a model's outputs are probabilities. That holds for any code, and any values."""

from typing import Any

from torch import Tensor

# Operations that leave a probability one.
_PASSING_ON = (
    *("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Select", "Slice"),
    *("Clamp", "Clone", "ToCopy", "Mean", "Cat", "Stack"),
)


def ends_in(scores: Tensor, *functions: str) -> bool:
    """Whether the last thing that was computed for these scores is one of the functions, such as "Sigmoid"."""
    return all(_name(source) in functions for source in _sources(scores.grad_fn))


def is_read_as_probabilities(scores: Tensor, losses: Tensor) -> bool:
    """Whether the loss is torch's binary cross-entropy of these very scores."""
    sources = _sources(scores.grad_fn)
    return any(
        _name(node) == "BinaryCrossEntropy" and _sources(node.next_functions[0][0]) == sources
        for node in backward_nodes(losses)
    )


def backward_nodes(tensor: Tensor) -> list[Any]:
    """Every node of autograd's record that the tensor comes from."""
    found: dict[Any, None] = {}
    waiting = [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found[node] = None
            waiting.extend(following for following, _ in node.next_functions)
    return list(found)


def _sources(node: Any) -> list[Any]:
    if _name(node) not in _PASSING_ON:
        return [node]
    return [source for earlier, _ in node.next_functions if earlier for source in _sources(earlier)]


def _name(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]
