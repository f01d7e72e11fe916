"""Compares each route of gossip with the plain product with W, and measures the links."""

import math

import numpy as np
import torch
from rich.filesize import decimal
from scipy.sparse import csr_array

from dfl_dist.comm.edges import deliver, plan_edges
from dfl_dist.comm.mixer import CHUNK_BYTES, Mixer
from dfl_dist.comm.placement import Placement
from dfl_dist.comm.world import World
from dfl_dist.doctor.findings import Finding
from dfl_dist.federation.stopwatch import Stopwatch

ROUTES = [("p2p", "stepwise"), ("p2p", "fused"), ("p2p", "sharded"), ("subgroup", "stepwise")]
ROUTES += [("subgroup", "fused"), ("auto", "auto")]
_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-12}
_PATTERN = 257  # columns that repeat. It is prime, so a chunk in the wrong place does not match
_REPEATS = 5


def check_route(world: World, transport: str, mgs: str) -> Finding:
    rng = np.random.default_rng(0)
    placement = Placement.balanced(np.ones(max(3 * world.size + 1, 16)), world.size)
    matrices, own = _matrices(placement.clients, rng), placement.block(world.rank)
    expected = first = rng.normal(size=(placement.clients, _PATTERN))
    for matrix in matrices:
        expected = matrix @ expected
    mixer, sparse = Mixer(world, placement, transport, mgs), [csr_array(matrix) for matrix in matrices]
    errors = {}
    for dtype in _TOLERANCE:
        # Several chunks, so that one is computed while another is on the wire.
        row_bytes = 3 * CHUNK_BYTES[world.device.type] * world.size // placement.clients
        repeats = row_bytes // (_PATTERN * dtype.itemsize) + 1
        rows = torch.tensor(first[own], dtype=dtype, device=world.device).repeat(1, repeats)
        mixer.mix([rows], sparse)
        wanted = torch.tensor(expected[own, None], dtype=dtype, device=world.device)
        error = (
            rows.view(len(rows), repeats, _PATTERN).sub_(wanted).abs_().max().nan_to_num(math.inf, math.inf)
        )
        (errors[dtype],) = world.all_reduce_max([float(error)])
    worst = max(errors.values())
    figures = {"error": worst if math.isfinite(worst) else None}
    if all(error <= _TOLERANCE[dtype] for dtype, error in errors.items()):
        alone = ", with nothing to send on one rank" if world.size == 1 else ""
        return Finding("ok", f"within {worst:.0e} of the product with W{alone}", figures)
    cure = "Set transport and mgs to a route that passes, and report this with doctor.json"
    return Finding(
        "failed", f"wrong numbers: it differs from the product with W by {worst:.1e}. {cure}", figures
    )


def check_exchange(world: World) -> Finding:
    """Single messages, as compressors and robust rules send them. Their bytes must arrive unchanged."""
    rng = np.random.default_rng(0)
    placement = Placement.balanced(np.ones(max(3 * world.size + 1, 16)), world.size)
    messages = rng.integers(-(2**15), 2**15, (placement.clients, _PATTERN), np.int16)
    wrong = False
    for matrix in _matrices(placement.clients, rng):
        plan = plan_edges(csr_array(matrix), placement, world.rank)
        inbox = deliver(world, plan, lambda clients: torch.tensor(messages[clients], device=world.device))
        wrong |= not np.array_equal(
            inbox.cpu().numpy(), messages[matrix[placement.block(world.rank)].any(axis=0)]
        )
    if world.all_reduce_max([wrong])[0]:
        return Finding(
            "failed",
            "messages arrive changed. Use no compressor, aggregator or attack, and report this with doctor.json",
        )
    return Finding(
        "ok",
        "every message arrives unchanged" + (", with nothing to send on one rank" if world.size == 1 else ""),
    )


def _matrices(clients: int, rng: np.random.Generator) -> list[np.ndarray]:
    """A dense graph with a clique, and then a ring twice. They are directed, and do not commute."""
    ring = sum(np.roll(np.eye(clients), shift, axis=1) for shift in (-1, 0, 1)) * rng.random(
        (clients, clients)
    )
    dense = rng.random((clients, clients)) * (rng.random((clients, clients)) < 0.6) + np.eye(clients)
    dense[::3] = dense[0]
    ring, dense = (matrix / matrix.sum(axis=1, keepdims=True) for matrix in (ring, dense))
    return [dense, ring, ring]


def measure_links(world: World) -> Finding:
    """Every rank sends to the next at once, as in gossip."""
    if world.size == 1:
        return Finding("skipped", "there is one rank. Launch the doctor as you launch your runs")
    clock = Stopwatch(world.device, exact=True).now
    sent = torch.zeros(CHUNK_BYTES[world.device.type], dtype=torch.uint8, device=world.device)
    received, transfers, reductions = torch.empty_like(sent), [], []
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    with world.communicating():
        for _ in range(_REPEATS):
            start = clock()
            world.exchange({after: sent}, {before: received}).wait()
            transfers += world.all_reduce_max([clock() - start])
            start = clock()
            world.all_reduce_sum([0])
            reductions.append(clock() - start)
    speed, latency = sent.nbytes / float(np.median(transfers)), float(np.median(reductions))
    text = f"{decimal(int(speed))}/s on the slowest link of a ring, and {1e3 * latency:.2f} ms for a sum"
    return Finding("ok", text, {"bytes_per_second": speed, "latency_seconds": latency})
