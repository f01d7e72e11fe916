"""What a model does besides mapping samples to outputs, found by trying it. Engines rely on the answers."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from dfl_dist.errors import InputError, brief, some
from dfl_dist.local.batching import follows_batch_size, why_vmap_differs
from dfl_dist.local.trimming import ignores_padding
from dfl_dist.models.calling import enter_training, try_scores
from dfl_dist.models.copying import NEVER_WRITTEN, copy_module, plain_attributes, tensors_of
from dfl_dist.models.tracing import Calls
from dfl_dist.randomness import generator_states, seeded
from dfl_dist.tasks.losses import Loss

log = logging.getLogger(__name__)

PROBE_SAMPLES = 6
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@dataclass(frozen=True)
class Traits:
    """The properties of a model that decide how it is federated, and which engines can train it."""

    in_eval_mode: frozenset[str]  # the parts that stay in eval mode
    own_buffers: tuple[str, ...]  # the tensors, besides its weights, that each client holds for itself
    changes_buffers: bool  # whether training's changes to them are kept
    draws_random: bool
    has_hooks: bool
    unbatchable: str | None  # why samples of several clients, or padding, must not share a call
    may_be_chain: bool  # nothing but vmap objects, which a chain of layers does not need
    convolves: bool
    multiplications: int  # in one sample's forward pass, roughly
    activations: int  # values that its layers put out for one sample
    ignores_padding: bool = False  # whether a batch may be cut to its longest sequence


def probe(
    module: nn.Module,
    loss: Loss,
    batch: tuple[Tensor, Tensor],
    sizes: set[int],
    in_eval_mode: frozenset[str] = frozenset(),
    original: nn.Module | None = None,
) -> Traits:
    """Try a copy of the module on a few real samples, and refuse a model that cannot be federated.

    The module is in the modes of training. `sizes` are those of the run's smallest and largest batch, and
    `original` is the caller's module, of which this is a copy.
    """
    originals, module = [module, module if original is None else original], with_perturbed_weights(module)
    (x, labels), trial = batch, copy_module(module)
    has_hooks = _has_hooks(trial)
    versions = [weight._version for weight in trial.parameters()]
    with seeded(0), _counting(trial) as counts:
        before = generator_states()
        with Calls() as calls:
            scores = try_scores(trial, x)
        losses = try_loss(loss, scores, labels)
        draws_random = before != generator_states()
    _check_parameters(trial, [module, *originals], losses)
    _try_backward(losses)
    changed = _changed_tensors(trial, module)
    touches_weights = versions != [weight._version for weight in trial.parameters()]
    remembered, repeats = _try_again(trial, module, x, scores)
    reasons = {
        "the model draws random numbers": draws_random or not repeats,
        "the model keeps statistics of its batches": changed,
        "the model has hooks, which only torch can call": has_hooks or "register_hook" in calls.names,
        "the model changes its own weights": touches_weights or "data" in calls.names,
        "the model changes its own attributes when it is called": remembered,
    }
    reason = next((reason for reason, holds in reasons.items() if holds), None)
    enter_training(trial, in_eval_mode)
    if not reason and follows_batch_size(trial, x, sizes):
        reason = "what the model does depends on the size of its batch"
    unbatchable = reason or why_vmap_differs(trial, loss, x, labels, losses.detach())
    return Traits(
        in_eval_mode,
        own_buffers=_own_buffers(module, changed, in_eval_mode),
        changes_buffers=bool(changed),
        draws_random=draws_random or not repeats,
        has_hooks=has_hooks,
        unbatchable=unbatchable,
        may_be_chain=not reason,
        convolves=any(isinstance(layer, nn.modules.conv._ConvNd) for layer in module.modules()),
        multiplications=max(counts[0] // len(x), sum(p.numel() for p in module.parameters())),
        activations=max(counts[1] // len(x), x[0].numel()),
        ignores_padding=not changed and ignores_padding(module, loss, x, labels),
    )


def with_perturbed_weights(module: nn.Module) -> nn.Module:
    """A copy with slightly other weights. First ones hide much, where they are zero or equal to a teacher's."""
    trial = copy_module(module)
    with seeded(0), torch.no_grad():
        for weight in trial.parameters():
            if weight.requires_grad:
                weight.add_(
                    torch.rand_like(weight),
                    alpha=0.1 / weight[:1].numel() if weight.dim() and weight.numel() else 0.1,
                )
    return trial


def try_loss(loss: Loss, scores: Tensor, labels: Tensor) -> Tensor:
    """The losses of one batch, with every way to fail explained."""
    try:
        losses = loss(scores.clone(), labels)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"loss fails on the model's outputs of shape {tuple(scores.shape)}, for the targets "
            f"{some(labels.unique().tolist())} ({brief(error)}). The model needs one output for each class or target."
        ) from error
    if not losses.requires_grad:
        raise InputError("loss has no gradient: it does not depend on a trainable parameter of the model.")
    return losses


def _try_backward(losses: Tensor) -> None:
    try:
        losses.mean().backward()
    except Exception as error:
        raise InputError(
            f"model: its backward pass fails ({brief(error)}), as it would in a plain loop."
        ) from error


def _has_hooks(module: nn.Module) -> bool:
    on_weights = (w._backward_hooks or w._post_accumulate_grad_hooks for w in module.parameters())
    return any(on_weights) or any(getattr(part, kind) for part in module.modules() for kind in _HOOKS)


@contextmanager
def _counting(module: nn.Module) -> Iterator[list[int]]:
    """Counts the multiplications and the outputs of the module's layers."""
    counts = [0, 0]

    def count(layer: nn.Module, _: object, output: object) -> None:
        output = output[0] if isinstance(output, tuple) else output  # as a recurrent layer gives it
        if isinstance(output, Tensor):
            weight = vars(layer).get("weight", layer._parameters.get("weight"))
            is_product = (
                isinstance(weight, Tensor) and weight.dim() > 1 and not isinstance(layer, nn.Embedding)
            )
            counts[0] += output.numel() * (weight.shape[1:].numel() if is_product else 1)  # type: ignore[union-attr]
            counts[1] += output.numel()

    layers = [part for part in module.modules() if not list(part.children())]
    hooks = [
        part.register_forward_hook(count) for part in layers if not isinstance(part, torch.jit.ScriptModule)
    ]
    yield counts
    for hook in hooks:
        hook.remove()


def _check_parameters(trial: nn.Module, originals: list[nn.Module], losses: Tensor) -> None:
    """The loss must depend on the copy's own parameters, and forward must not make new ones."""
    if new := dict(trial.named_parameters()).keys() - dict(originals[0].named_parameters()).keys():
        raise InputError(f"model: it makes {min(new)} in forward. Make it in __init__, or use a lazy layer.")
    own = set(map(id, trial.parameters()))
    foreign = {id(weight): name for each in originals for name, weight in each.named_parameters()}
    strays = [leaf for leaf in _leaves(losses) if isinstance(leaf, nn.Parameter) and id(leaf) not in own]
    if names := [foreign[id(leaf)] for leaf in strays if id(leaf) in foreign]:
        raise InputError(
            f"model: {names[0]} is reached from outside the module, as by a global name, so the clients cannot "
            "each have their own. Reach it through `self`."
        )
    if strays:
        log.warning(
            "the model uses a parameter of shape %s that is not among its parameters(), so it is neither "
            "trained nor stored. Keep layers in an nn.ModuleList, and make them in __init__",
            tuple(strays[0].shape),
        )


def _leaves(losses: Tensor) -> Iterator[Tensor]:
    seen, waiting = set(), [losses.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting.extend(following for following, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable


def _changed_tensors(trial: nn.Module, module: nn.Module) -> set[str]:
    """The buffers and the frozen parameters that the trial's call has changed."""
    before, changed = tensors_of(module), set()
    for name, tensor in tensors_of(trial).items():
        if name not in before or before[name].shape != tensor.shape:
            raise InputError(
                f"model: the shape of {name} changes from call to call, so clients cannot average it. "
                "Give it one shape, whatever the batch's size."
            )
        first = before[name]
        if not (
            first.requires_grad
            or first.is_sparse
            or first in NEVER_WRITTEN
            or torch.equal(first.nan_to_num(), tensor.nan_to_num())
        ):
            changed.add(name)
    return changed


def _own_buffers(
    module: nn.Module, changed: Collection[str], in_eval_mode: Collection[str]
) -> tuple[str, ...]:
    """Where some change, the others may do so later. One with infinities is a mask, which has no average."""
    buffers = dict(module.named_buffers()) if changed else {}
    others = {name for name, b in buffers.items() if not b.is_sparse and b.isfinite().all()}
    others = {name for name in others if name.rpartition(".")[0] not in in_eval_mode}
    return tuple(name for name in tensors_of(module) if name in changed or name in others)


def _try_again(trial: nn.Module, module: nn.Module, x: Tensor, scores: Tensor) -> tuple[bool, bool]:
    """Give the trial its first tensors back, and see whether it then computes as a model that was never called.

    Returns whether it keeps a count in Python, and whether its scores are the same.
    """

    def from_start(model: nn.Module, training: bool) -> Tensor:
        for name, tensor in tensors_of(model).items():
            tensor.data = first[name].detach() if tensor in NEVER_WRITTEN else first[name].detach().clone()
        with seeded(0), torch.set_grad_enabled(training):
            return try_scores(model if training else model.eval(), x)

    first, before, between = tensors_of(module), marked_attributes(module), marked_attributes(trial)
    again, after = from_start(trial, training=True), marked_attributes(trial)
    pairs = (again, scores), (from_start(trial, False), from_start(copy_module(module), False))
    repeats = all(torch.allclose(*pair, rtol=1e-4, atol=1e-6, equal_nan=True) for pair in pairs)
    remedy = (
        "Keep it in a buffer, by register_buffer, so that each client has its own and checkpoints hold it"
    )
    moved = [name for name in after if after[name] != between.get(name)]
    flags = [n for n, value in between.items() if isinstance(value, int | float) and value != before.get(n)]
    if not repeats and (names := flags or moved):
        raise InputError(f"model: its outputs depend on what earlier calls left in {names[0]}. {remedy}.")
    if not repeats:
        log.warning(
            "the model gives other outputs for the same inputs and seed, so the result depends on the ranks and "
            "on resuming. Keep its state in buffers, and draw from the global generator of torch or NumPy"
        )
    counters = [name for name in moved if isinstance(after[name], int | float)]
    if counters:
        log.warning(
            "the model counts its calls in %s. If its outputs depend on that: %s", counters[0], remedy
        )
    return bool(counters), repeats


def marked_attributes(module: nn.Module) -> dict[str, object]:
    """Each part's plain attributes: numbers by their value, and anything else by what tells a change."""

    def mark(value: object) -> object:
        if isinstance(value, Tensor):
            return id(value), value._version
        if isinstance(value, np.ndarray):
            return value.tobytes()
        if isinstance(value, list | tuple | dict):
            return tuple(map(mark, value.values() if isinstance(value, dict) else value))
        return value if isinstance(value, int | float) and value == value else None

    parts = module.named_modules()
    found = {
        f"{at}.{name}": mark(value) for at, part in parts for name, value in plain_attributes(part).items()
    }
    return {f"self.{name.removeprefix('.')}": value for name, value in found.items()}
