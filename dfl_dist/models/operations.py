"""The torch functions that are known, and the calls of them that treat each sample of a batch by itself.

The samples lie along axis 0 of every tensor that depends on them. A rule accepts a call only if that stays so.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


def _dim_of_pieces(pieces: Any, dim: Any = 0) -> Any:
    return dim


def _dim(dim: Any = None, *_: Any, **__: Any) -> Any:
    return dim


DROPOUTS = _names("dropout dropout1d dropout2d dropout3d")
CASTS = _names("to type_as float double long contiguous")
ON_EACH_ENTRY = (
    CASTS
    | DROPOUTS
    | _names(
        "add sub rsub mul div rdiv truediv neg pow square sqrt rsqrt exp log log1p abs sin cos erf clamp clip "
        "maximum minimum where masked_fill eq ne lt le gt ge invert clone detach relu relu6 leaky_relu elu selu "
        "gelu silu mish softplus hardtanh hardswish hardsigmoid tanh sigmoid log_sigmoid"
    )
)
CONVOLUTIONS = _names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
# They take the samples first, and then only weights and settings. By the axes that the samples need.
_LAYERS = {
    "embedding": 1,
    **dict.fromkeys(("linear", "prelu", "layer_norm", "rms_norm", "group_norm", "batch_norm"), 2),
    **{name: int(name[-2]) + 2 for name in CONVOLUTIONS},
    **{
        f"{kind}_pool{axes}d": axes + 1
        for kind in ("max", "avg", "adaptive_max", "adaptive_avg")
        for axes in (1, 2, 3)
    },
    "interpolate": 3,
}
# The axes that each works along, from its arguments after the first.
_AXES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_names("softmax log_softmax sum mean std var amax amin max min logsumexp cumsum"), _dim),
    **dict.fromkeys(_names("cat concat stack unbind squeeze unsqueeze unflatten"), _dim),
    **dict.fromkeys(_names("chunk split"), _dim_of_pieces),
    "transpose": lambda dim0, dim1: (dim0, dim1),
    "movedim": lambda source, destination: (source, destination),
    "normalize": lambda p=2, dim=1, **_: dim,
}
RESIZING = _names("view reshape expand")
_PRODUCTS = _names("matmul bmm scaled_dot_product_attention")
_FOR_CONSTANTS = _names("t T arange zeros ones full tril triu")
KNOWN = frozenset(
    {
        *ON_EACH_ENTRY,
        *_LAYERS,
        *_AXES,
        *RESIZING,
        *_PRODUCTS,
        *_FOR_CONSTANTS,
        "getitem",
        "permute",
        "pad",
        "flatten",
    }
)


def keeps_samples_apart(name: str, args: Any, kwargs: Any, of_samples: list[Tensor], result: Tensor) -> bool:
    """Whether row i of the result comes from row i alone of each tensor in `of_samples`, at any batch size.

    Batch statistics are the one exception, which `shares_batch` tells.
    """
    x, axes = of_samples[0], of_samples[0].dim()
    others = [t for t in (*args, *kwargs.values()) if isinstance(t, Tensor) and not _is_in(t, of_samples)]
    if name in ON_EACH_ENTRY or name in _PRODUCTS:
        aligned = all(t.dim() == result.dim() for t in of_samples)
        broadcast = name in CASTS or all(t.dim() < result.dim() or t.shape[:1] == (1,) for t in others)
        is_stack_of_matrices = axes > 2 and aligned and broadcast
        if name in _PRODUCTS:
            by_weights = (
                name == "matmul" and len(of_samples) == 1 and args[0] is x and axes > 1 and args[1].dim() <= 2
            )
            return by_weights or is_stack_of_matrices
        return aligned and broadcast and (name != "where" or len(args) > 1)  # alone, it lists places
    if name in ("cat", "concat", "stack"):
        if not all(_is_in(t, of_samples) for t in args[0]):
            return False
    elif args[0] is not x or len(of_samples) > 1:
        return False
    if name in _LAYERS:
        return axes >= _LAYERS[name] and (name not in ("layer_norm", "rms_norm") or len(args[1]) < axes)
    if name in _AXES:
        along = _AXES[name](*args[1:], **kwargs)
        if along is None and name.endswith("softmax") and axes == 2:  # torch then takes axis 1
            return True
        along = along if isinstance(along, tuple | list) and along else [along]
        axes += name in ("unsqueeze", "stack")
        return all(type(axis) is int and axis % axes for axis in along)
    if name == "getitem":
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        taken = [each for each in index if each is not None and each is not ...]
        is_plain = all(type(each) in (int, slice) for each in taken)
        return is_plain and (index[0] == slice(None) or (index[0] is ... and len(taken) < axes))
    if name == "pad":
        return len(args[1]) < 2 * axes
    if name == "permute":
        return listed(args, kwargs)[0] % axes == 0
    # A reshape keeps the order of the values, so it is enough that the result has a row for each sample.
    return name in ("flatten", "view", "reshape") or (name == "expand" and result.dim() == axes)


def shares_batch(name: str, args: Any, kwargs: Any) -> str | None:
    """Why this call must get one client's own batch, with no padding."""
    if name == "batch_norm" and kwargs["training"]:
        return "the model keeps statistics of its batches"
    if draws_random(name, args, kwargs):
        return "the model draws random numbers"
    # vmap joins all clients' embeddings into one table, where the option would hold for the first alone.
    if name == "embedding" and (
        kwargs["padding_idx"] is not None or kwargs["scale_grad_by_freq"] or kwargs["sparse"]
    ):
        return "the model has an embedding with padding_idx, scale_grad_by_freq or sparse gradients"
    return None


def draws_random(name: str, args: Any, kwargs: Any) -> bool:
    if name == "scaled_dot_product_attention":
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    return name in DROPOUTS and bool(kwargs["training"] and kwargs["p"])


def listed(args: Any, kwargs: Any) -> list[Any]:
    """The sizes or axes of a call such as `x.view(2, 3)`, `x.view((2, 3))` or `x.reshape(shape=(2, 3))`."""
    values = [*args[1:], *kwargs.values()]
    return list(values[0]) if isinstance(values[0], tuple | list) else values


def _is_in(tensor: Tensor, tensors: list[Tensor]) -> bool:
    return any(tensor is each for each in tensors)
