"""Makes a user's module ready to be federated: one precision, real shapes, and no wrapper that spreads it."""

import logging
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from dfl_dist.errors import InputError, brief
from dfl_dist.models.calling import enter_training, try_scores
from dfl_dist.models.copying import alias_of, copy_module, reachable, tensors_of
from dfl_dist.models.frozen import compute_in_bf16, frozen_matrices, share_frozen
from dfl_dist.randomness import seeded

log = logging.getLogger(__name__)
_SPREADING = {"DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"}


def own_copy(given: object) -> nn.Module:
    """A copy of the module that the caller gave, which stays as it was."""
    if not isinstance(given, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, but is a {type(given).__name__}.")
    _refuse_wrappers(given)
    return _copy(given, sharing=False)


def adopt(
    module: nn.Module, original: nn.Module, x: Tensor, dtype: torch.dtype, bf16_base: bool = False
) -> None:
    """Bring a module of ours to the CPU and the run's precision, and give lazy layers their shapes.

    `original` is the module as the user made it, and x is a batch of inputs. With `bf16_base`, the frozen
    matrices are held in bf16.
    """
    _refuse_wrappers(module)
    module.cpu()
    for part in module.modules():
        if isinstance(part, nn.DataParallel):
            part.device_ids = []  # it then calls its module, on the rank's one device
    types = {
        t.dtype.to_real() for t in tensors_of(module).values() if t.is_floating_point() or t.is_complex()
    }
    if bf16_base and _can_hold_in_bf16(module, x, dtype):
        _hold_in_bf16(module, dtype)
    elif types - {dtype} and not _takes(_convert(_copy(module), dtype), x) and _takes(_copy(module), x):
        kept = " and ".join(sorted(str(each).removeprefix("torch.") for each in types))
        log.warning("the model cannot compute in the run's precision, so it keeps its own %s", kept)
    else:
        _convert(module, dtype)
    if _lazy_names(module):
        modes = [(part, part.training) for part in module.modules()]
        try_scores(module.eval(), x)
        for part, mode in modes:
            part.training = mode
    if names := _lazy_names(module):
        raise InputError(
            f"model: the lazy {names[0]} has no shape, since evaluation does not use it. "
            "Give that layer its size, or call the model once before."
        )
    if not any(weight.requires_grad for weight in module.parameters()):
        raise InputError("model has no trainable parameter. Set requires_grad on at least one.")
    _refuse_aliases(original, x, dtype)
    share_frozen(module, x)


def settle_buffers(module: nn.Module, in_eval_mode: Collection[str], x: Tensor) -> Tensor:
    """Keep what one call gives to buffers that have no shape or no finite value yet. Returns that call's scores."""
    trial, before = enter_training(_copy(module), in_eval_mode), dict(module.named_buffers())
    with seeded(0):
        scores = try_scores(trial, x)
    layers, tried = dict(module.named_modules()), dict(trial.named_modules())
    for name, buffer in trial.named_buffers():
        old, (owner, _, attribute) = before.get(name), name.rpartition(".")
        if old is None:
            persistent = attribute not in tried[owner]._non_persistent_buffers_set
            layers[owner].register_buffer(attribute, buffer.detach(), persistent)
        elif old.shape != buffer.shape or not (old.is_sparse or old.isfinite().all()):
            old.data = buffer.detach()
    return scores.detach()


def _copy(
    module: nn.Module, replacing: Mapping[int, Tensor] | None = None, sharing: bool = True
) -> nn.Module:
    try:
        return copy_module(module, replacing, sharing)
    except Exception as error:
        raise InputError(
            f"model: it cannot be copied ({brief(error)}). Keep what stands in the way outside the module."
        ) from error


def _convert(module: nn.Module, dtype: torch.dtype, in_bf16: Collection[int] = ()) -> nn.Module:
    """`module.to(dtype)` would drop the imaginary parts of complex tensors."""

    def convert(tensor: Tensor) -> Tensor:
        if id(tensor) in in_bf16:
            return tensor.bfloat16()
        if tensor.is_complex():
            return tensor.to(dtype.to_complex())
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return module._apply(convert)


def _hold_in_bf16(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    return compute_in_bf16(_convert(module, dtype, set(map(id, frozen_matrices(module)))))


def _can_hold_in_bf16(module: nn.Module, x: Tensor, dtype: torch.dtype) -> bool:
    if not (aliases := {id(weight): alias_of(weight) for weight in frozen_matrices(module)}):
        return False
    if not (can := _takes(_hold_in_bf16(_copy(module, aliases), dtype), x)):
        log.info("the frozen weights are not held in bf16, because the model then fails")
    return can


def _takes(module: nn.Module, x: Tensor) -> bool:
    try:
        with seeded(0):
            try_scores(module, x)
    except InputError:
        return False
    return True


def _lazy_names(module: nn.Module) -> list[str]:
    return [name for name, tensor in tensors_of(module).items() if nn.parameter.is_lazy(tensor)]


def _refuse_wrappers(module: nn.Module) -> None:
    for part in module.modules():
        if names := {kind.__name__ for kind in type(part).__mro__} & _SPREADING:
            raise InputError(
                f"model: {min(names)} averages over the ranks by itself, and the ranks hold different clients. "
                "Give the module without that wrapper."
            )
    if any(tensor.is_meta for tensor in tensors_of(module).values()):
        raise InputError("model: some of its tensors are on the meta device, and have no values. Load them.")


def _refuse_aliases(module: nn.Module, x: Tensor, dtype: torch.dtype) -> None:
    """A second tensor on a weight's memory follows the weight in a plain loop, and would not follow a client's."""
    held = [value for value in reachable(module) if isinstance(value, Tensor) and _has_memory(value)]
    owners: dict[int, tuple[str, Tensor]] = {}
    for name, weight in module.named_parameters():
        if weight.requires_grad and _has_memory(weight):
            owners.setdefault(weight.data_ptr(), (name, weight))
    aliases = [t for t in held if t.data_ptr() in owners and owners[t.data_ptr()][1] is not t]
    for alias in aliases:
        spoilt = torch.full_like(alias, torch.nan, dtype=None if alias.is_complex() else dtype)
        spoilt = nn.Parameter(spoilt) if isinstance(alias, nn.Parameter) else spoilt
        with seeded(0):
            scores = try_scores(_convert(_copy(module, {id(alias): spoilt}).cpu(), dtype).train(), x)
        if scores.isnan().any():
            raise InputError(
                f"model: it computes with a second tensor on the memory of {owners[alias.data_ptr()][0]}. Tie "
                "weights as `a.weight = b.weight`, take views inside forward, and keep copies with .clone()."
            )


def _has_memory(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and tensor.numel() > 0
