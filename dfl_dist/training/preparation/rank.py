"""Builds what one rank holds from the problem that every rank has loaded."""

from dfl_dist.comm.mixer import Mixer
from dfl_dist.comm.placement import Placement
from dfl_dist.comm.world import World
from dfl_dist.config.resolved import select
from dfl_dist.data.batches import DeviceSamples, InputScaler
from dfl_dist.federation.rank_state import RankState
from dfl_dist.federation.stopwatch import Stopwatch
from dfl_dist.local.arithmetic import tensor_float
from dfl_dist.local.choose import EngineChoice
from dfl_dist.local.engine import Workload
from dfl_dist.local.network import Network
from dfl_dist.local.step import StepSettings
from dfl_dist.local.threads import Threads
from dfl_dist.messages.messenger import Messenger
from dfl_dist.training.preparation.frozen_outputs import store_outputs
from dfl_dist.training.preparation.memory import check_memory, optimizer_keepers
from dfl_dist.training.problem import Problem
from dfl_dist.training.saving.provenance import take_first_ranks_weights


def set_up_rank(problem: Problem, world: World, threads: Threads | None = None) -> RankState:
    """The result keeps no reference to the problem, so the other ranks' samples can be freed."""
    config, device, threads = problem.config, world.device, threads or Threads()
    placement = Placement.balanced(problem.sampling.samples_seen(problem.sample_counts), world.size)
    block = placement.block(world.rank)
    check_memory(problem, world, threads.count)
    take_first_ranks_weights(problem.model, world)
    network = Network(problem.model, problem.loss(device), problem.traits, device, problem.dtype)
    samples = DeviceSamples.take(problem.dataset.train, problem.trained[block], device)
    problem.messages.flip_labels(samples.y, samples.counts, block, problem.task)
    inputs, settings = (
        InputScaler(problem.dataset, device, problem.dtype),
        select(config.public, StepSettings),
    )
    work = Workload(network, samples, inputs, settings, problem.sampling, block.start, threads)
    with tensor_float(config.precision == "tf32"):  # a CUDA graph keeps the setting of its recording
        work, held_out_inputs, length = store_outputs(problem, work, world)
        engines = EngineChoice(config.engine, work, world, length)
    buffers = {kind: row.repeat(len(samples.counts), 1) for kind, row in network.initial_buffers.items()}
    mixer = Mixer(world, placement, config.transport, config.mgs, threads.run)
    stopwatch = Stopwatch(device, exact=config.profile)
    graph, counts = problem.topology, problem.sample_counts
    keepers = network.initial.expand(optimizer_keepers(problem, block), -1)
    return RankState(
        config,
        world,
        block,
        counts,
        work.network,
        buffers,
        work,
        engines,
        graph,
        mixer,
        Messenger(problem.messages, mixer),
        stopwatch,
        settings.build_optimizer().init(keepers) if config.keep_optimizer_state else {},
        problem.algorithm.pools_samples,
        config.buffers == "average" and problem.algorithm.shares_buffers,
        held_out_inputs,
    )
