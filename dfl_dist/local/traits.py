"""What is known of a model: how it is federated, and which engines may train it.

A fast path follows only from a graph of known operations, or from a declaration. The model is also called
on a few samples, but only to refuse one whose clients could not be kept apart.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dfl_dist.data.padding import has_positions, mask_of
from dfl_dist.errors import InputError, brief, some
from dfl_dist.models.calling import try_scores
from dfl_dist.models.copying import NEVER_WRITTEN, copy_module, tensors_of
from dfl_dist.models.graph import Graph, Unknown, trace
from dfl_dist.models.operations import CONVOLUTIONS
from dfl_dist.models.plainness import attributes_of, ignores_padding, is_of_libraries
from dfl_dist.randomness import seeded
from dfl_dist.tasks.losses import Loss, is_separable
from dfl_dist.tasks.outputs import backward_nodes

log = logging.getLogger(__name__)

PROBE_SAMPLES = 6
TRACED_SAMPLES = 2


@dataclass(frozen=True)
class Traits:
    """The properties of a model and its loss that decide how it is federated, and which engines can train it."""

    graphs: tuple[Graph, Graph] | str  # of training and of evaluation, or why there are none
    has_separable_loss: bool  # each sample's loss is known to depend on that sample alone
    in_eval_mode: frozenset[str]  # the parts that stay in eval mode
    own_buffers: tuple[str, ...]  # the tensors, besides its weights, that each client holds for itself
    changes_buffers: bool  # whether training's changes to them are kept
    multiplications: int  # in one sample's forward pass, roughly
    activations: int  # values that its layers put out for one sample
    score_axes: int  # of a batch's scores
    has_unused_weights: bool  # in the first call
    ignores_padding: bool  # whether a batch may be cut to its longest sequence

    @property
    def draws_random(self) -> bool:
        """Whether a step may draw random numbers, so that it must be seeded."""
        if isinstance(self.graphs, str) or not self.has_separable_loss:
            return True
        return any(graph.draws_random for graph in self.graphs)

    @property
    def unbatchable(self) -> str | None:
        """Why samples of several clients, or padding, must not share a call."""
        if isinstance(self.graphs, str):
            return self.graphs
        reason = self.graphs[0].unbatchable or self.graphs[1].unbatchable
        if not (reason or self.has_separable_loss):
            return "the loss is not known to take each sample by itself"
        return reason

    @property
    def convolves(self) -> bool:
        calls = [] if isinstance(self.graphs, str) else self.graphs[0].calls
        return any(call.meta["name"] in CONVOLUTIONS for call in calls)


def examine(
    module: nn.Module,
    loss: Loss,
    batch: tuple[Tensor, Tensor],
    in_eval_mode: frozenset[str],
    original: nn.Module,
) -> Traits:
    """Refuses a model that cannot be federated. The module is in the modes of training, and a copy of `original`."""
    (x, labels), mask = batch, mask_of(batch[0])
    # A loss that may count positions must see them all.
    trims = mask is not None and (is_separable(loss) or not has_positions(labels, mask.shape[1]))
    trims = trims and ignores_padding(module)
    graphs = "the model takes batches of many lengths" if trims else _graphs(module, x[:TRACED_SAMPLES])
    originals, module = [module, original], _with_perturbed_weights(module)
    trial = copy_module(module)
    with seeded(0), _counting(trial) as counts:
        scores = try_scores(trial, x)
        losses = try_loss(loss, scores, labels)
    _check_parameters(trial, [module, *originals], losses)
    _try_backward(losses)
    has_unused_weights = losses.requires_grad and any(
        w.requires_grad and w.grad is None for w in trial.parameters()
    )
    changed = _changed_tensors(trial, module)
    if has_users_code := not is_of_libraries(module):
        _refuse_hidden_state(trial, module, x, scores)
    own_buffers = _own_buffers(module, changed, has_users_code and isinstance(graphs, str), in_eval_mode)
    return Traits(
        graphs,
        is_separable(loss),
        in_eval_mode,
        own_buffers,
        changes_buffers=bool(own_buffers),
        multiplications=max(counts[0] // len(x), sum(p.numel() for p in module.parameters())),
        activations=max(counts[1] // len(x), x[0].numel()),
        score_axes=scores.dim(),
        has_unused_weights=has_unused_weights,
        ignores_padding=trims and not changed,
    )


def traits_of_rest(whole: Traits, graphs: tuple[Graph, Graph]) -> Traits:
    """The traits of what follows a frozen first part."""
    multiplications = activations = 0
    for call in graphs[0].calls:
        outputs = torch.Size(call.meta.get("shape", ())[1:]).numel()
        shapes = [node.meta["shape"] for node in call.all_input_nodes if "tensor" in node.meta]
        multiplications += outputs * (torch.Size(shapes[0][1:]).numel() if shapes else 1)
        activations += outputs
    return replace(
        whole, graphs=graphs, multiplications=multiplications, activations=activations, ignores_padding=False
    )


def _graphs(module: nn.Module, x: Tensor) -> tuple[Graph, Graph] | str:
    try:  # on a copy, whose attributes the call may change
        return trace(copy_module(module, {id(tensor): tensor for tensor in tensors_of(module).values()}), x)
    except Unknown as reason:
        return str(reason)


def _with_perturbed_weights(module: nn.Module) -> nn.Module:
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
            f"{some(labels.unique().tolist())} ({brief(error)}). Make the outputs and the loss fit each other."
        ) from error
    if not scores.requires_grad or (losses.any() and not losses.requires_grad):  # a batch may have no term
        raise InputError("loss has no gradient: it does not depend on a trainable parameter of the model.")
    return losses


def _try_backward(losses: Tensor) -> None:
    try:
        if losses.requires_grad:
            losses.mean().backward()
    except Exception as error:
        raise InputError(
            f"model: its backward pass fails ({brief(error)}), as it would in a plain loop."
        ) from error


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
    leaves = (getattr(node, "variable", None) for node in backward_nodes(losses))
    strays = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and id(leaf) not in own]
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
    module: nn.Module, changed: Collection[str], may_change: bool, in_eval_mode: Collection[str]
) -> tuple[str, ...]:
    """Unknown code may change a buffer at any time. One with infinities is a mask, which has no average."""
    stored = module.state_dict(keep_vars=True) if may_change else {}
    buffers = {name: b for name, b in module.named_buffers() if changed or name in stored}
    others = {name for name, b in buffers.items() if not b.is_sparse and b.isfinite().all()}
    others = {name for name in others if name.rpartition(".")[0] not in in_eval_mode}
    return tuple(name for name in tensors_of(module) if name in changed or name in others)


def _refuse_hidden_state(trial: nn.Module, module: nn.Module, x: Tensor, scores: Tensor) -> None:
    """Give the trial its first tensors back, and see whether it then computes as a model that was never called."""

    def from_start(model: nn.Module, training: bool) -> Tensor:
        for name, tensor in tensors_of(model).items():
            tensor.data = first[name].detach() if tensor in NEVER_WRITTEN else first[name].detach().clone()
        with seeded(0), torch.set_grad_enabled(training):
            return try_scores(model if training else model.eval(), x)

    first, before, between = tensors_of(module), attributes_of(module), attributes_of(trial)
    again, after = from_start(trial, training=True), attributes_of(trial)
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
    if counters := [name for name in moved if isinstance(after[name], int | float)]:
        log.warning(
            "the model counts its calls in %s. If its outputs depend on that: %s", counters[0], remedy
        )
