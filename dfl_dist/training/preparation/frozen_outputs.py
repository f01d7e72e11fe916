"""Computes the outputs of a model's frozen first part once for each sample, so that the rest trains on those."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dfl_dist.comm.world import World
from dfl_dist.data.batches import InputScaler
from dfl_dist.data.federated import HeldOut
from dfl_dist.data.inputs import Inputs
from dfl_dist.data.padding import trimmed
from dfl_dist.federation.rank_state import RankState
from dfl_dist.local.choose import RunLength
from dfl_dist.local.engine import SCORED_VALUES, Workload
from dfl_dist.machine import memory_limits
from dfl_dist.models.graph import code_of
from dfl_dist.models.plainness import Watch
from dfl_dist.models.splitting import find_split, first_part_outputs
from dfl_dist.store.frozen import checksum
from dfl_dist.tasks.classes import Classification
from dfl_dist.training.preparation.frozen_part import FirstPart
from dfl_dist.training.preparation.memory import gpu_limit
from dfl_dist.training.preparation.plan import Plan

log = logging.getLogger(__name__)

_MEMORY_SHARE = 0.25  # of the host's free memory for all ranks together, or of a rank's GPU
_FEWEST_TOGETHER = 16  # samples in one call


def store_outputs(plan: Plan, work: Workload, world: World) -> tuple[Workload, dict[str, Tensor], RunLength]:
    """The workload of the model's rest, the inputs of each held-out set for it, and the length of such a run.

    Where no outputs are stored, these are the given workload, no inputs and the plan's length. Every rank
    calls this, and all decide alike.
    """
    part, network, length = plan.model.frozen_part, work.network, plan.length
    if part is None:
        return work, {}, length
    sets = plan.data.held_out(world.device, world.site.size)
    reason = part if isinstance(part, str) else _why_not_stored(plan, part, work, sets, world)
    if (reason := world.first_of_all(reason)) or isinstance(part, str):
        log.info("the outputs of the model's frozen part are not stored: %s", reason)
        return work, {}, length
    x, held = _all_outputs(part, work, sets, world)
    tracing = partial(find_split, network.module, work.traced_inputs(), network.traits.own_buffers)
    code = partial(code_of, lambda: [tracing()])
    work = replace(
        work,
        network=network.continuing(part.split.rest(network.module), part.traits),
        samples=replace(work.samples, x=x),
        inputs=InputScaler.plain(network.device, network.dtype),
        frozen_part=Watch(network.module, code, code()),
    )
    left = length.multiplications * part.traits.multiplications / plan.model.traits.multiplications
    return work, held, replace(length, multiplications=left)


@contextmanager
def keeping_outputs_current(plan: Plan, rank: RankState) -> Iterator[None]:
    """Compute the stored outputs anew if the frozen tensors change, as a checkpoint's may replace a module's."""
    part, network, world = plan.model.frozen_part, rank.network, rank.world
    if not (rank.held_out_inputs and isinstance(part, FirstPart)):
        yield
        return
    before = checksum(network.constants())
    yield
    if not any(world.gather(checksum(network.constants()) != before)):
        return
    work = replace(
        rank.work,
        network=network.continuing(network.whole, plan.model.traits),
        samples=plan.data.load(rank.block, world.device),
        inputs=InputScaler(plan.data.dataset, world.device, plan.model.dtype),
    )
    x, held = _all_outputs(part, work, plan.data.held_out(world.device, world.site.size), world)
    rank.work.samples.x.copy_(x)
    for name, outputs in held.items():
        rank.held_out_inputs[name].copy_(outputs)


def _all_outputs(
    part: FirstPart, work: Workload, sets: dict[str, HeldOut], world: World
) -> tuple[Tensor, dict[str, Tensor]]:
    """The outputs for the rank's training samples, and for each held-out set."""
    log.info("computing the outputs of the model's frozen part, once for each sample")
    with _computing(work):
        x = _outputs(part, work, work.samples.x, work.samples.y)
        shares = {name: _outputs(part, work, each.x, each.y, world.site) for name, each in sets.items()}
    return x, {name: world.site.sum_tensor(share) for name, share in shares.items()}


def _why_not_stored(
    plan: Plan, part: FirstPart, work: Workload, sets: dict[str, HeldOut], world: World
) -> str | None:
    # A classifier's evaluation passes over all training samples anyway.
    is_short = plan.length.gradient_evaluations <= plan.data.sizes.sum()
    if is_short and not isinstance(plan.model.task, Classification):
        return "the run takes no more than one pass over the samples"
    samples = len(work.samples.y) + sum(len(each.y) for each in sets.values())
    size = samples * math.prod(part.split.shape) * work.network.dtype.itemsize
    if world.device.type == "cuda":
        free = float(gpu_limit(world.device).free)
    else:
        free = min(limit.free / (world.size if limit.pool else 1) for limit in memory_limits())
    if size > _MEMORY_SHARE * free:
        return (
            f"they would take {size / 1e9:,.2f} GB on a rank, which is over {_MEMORY_SHARE:.0%} of its memory"
        )
    return None


@contextmanager
def _computing(work: Workload) -> Iterator[None]:
    """On all the rank's threads, however few the rest will need."""
    threads = torch.get_num_threads()
    torch.set_num_threads(work.threads.count)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _outputs(part: FirstPart, work: Workload, x: Inputs, y: Tensor, sharing: World | None = None) -> Tensor:
    """Each sample's outputs. Ranks that are `sharing` the samples each fill in some rows, and leave zeros."""
    network, shape = work.network, part.split.shape
    stored = network.initial.new_zeros(len(y), *shape)
    together = max(SCORED_VALUES[network.device.type] // network.traits.activations, _FEWEST_TOGETHER)
    count = max(len(y) // together, 1)
    for number in range(sharing.rank, count, sharing.size) if sharing else range(count):
        span = slice(len(y) * number // count, len(y) * (number + 1) // count)
        chunk = x[span]
        if network.traits.ignores_padding and len(shape) == 1:
            chunk, _ = trimmed(chunk, y[span])
        outputs = first_part_outputs(network.module, work.inputs(chunk), network.traits.own_buffers)
        stored[span] = outputs.reshape(len(chunk), *shape)
    return stored
