"""One gossip step under each rule, against an epoch of SAM on eager: time, peak memory, and ten times the clients.

The clients have the mlp for 28×28 images, 600 samples and 10 neighbours. One rank does all. Linux only.
"""

import argparse
import logging
import multiprocessing
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from dfl_dist import Config
from dfl_dist.comm.world import World
from dfl_dist.federation.round import Round
from dfl_dist.federation.verbs import Federation
from dfl_dist.local.arithmetic import keep_freed_memory
from dfl_dist.local.threads import Threads
from dfl_dist.training.preparation.plan import plan_run
from dfl_dist.training.preparation.rank import set_up_rank

EPOCH = "an epoch of SAM on `eager`"
RULES = {
    "plain gossip": {},
    "`quantize`, 8 bits": {"compressor": "quantize"},
    "`trimmed-mean`": {"aggregator": "trimmed-mean"},
    "`clipped`": {"aggregator": "clipped", "clip_radius": 1},
    "`topk`, on `exponential`": {"compressor": "topk", "gossip_lr": 0.1, "topology": "exponential"},
}


def measure(name: str, clients: int, repeats: int) -> tuple[float, float]:
    """Runs in a fresh process. Returns the least seconds, and the peak memory over that of the clients' state."""
    logging.getLogger("dfl_dist").setLevel(logging.ERROR)
    count = clients * (600 if name == EPOCH else 1)
    images = np.random.default_rng(0).integers(256, size=(count, 28, 28), dtype=np.uint8)
    labels = np.arange(count) % 10
    data = {"x_train": images, "y_train": labels, "x_test": images[:10], "y_test": labels[:10]}
    keys = {
        "algorithm": "dfedsam",
        "clients": clients,
        "partition": "iid",
        "engine": "eager",
        "device": "cpu",
    }
    plan = plan_run(Config(**keys, local_epochs=1, **RULES.get(name, {})), dataset=data)
    with Threads().managing_torch() as threads, torch.no_grad():
        rank = set_up_rank(plan, World(torch.device("cpu")), threads)
        keep_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
        before, seconds = psutil.Process().memory_info().rss, []
        x = torch.randn(clients, len(rank.network.initial)).mul_(0.01)
        for round in range(1, repeats + 1):
            fed, start = Federation(Round(rank, round, x)), time.perf_counter()
            (fed.train if name == EPOCH else fed.gossip)(x)
            seconds.append(time.perf_counter() - start)
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return min(seconds), (peak - before) / (x.nbytes * (1 + plan.messages.models_kept))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    few, many = options.clients, 10 * options.clients
    print(
        f"| Step | {few:,} clients, s | Peak / state | {many:,} clients, s | Peak / state | Ratio of times |"
    )
    print("|---|---|---|---|---|---|")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dfl_dist.training.preparation.rank", "sklearn.metrics"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        print(f"| {EPOCH} | {pool.apply(measure, (EPOCH, few, 2))[0]:.2f} | | | | |", flush=True)
        for name in RULES:
            short, small = pool.apply(measure, (name, few, options.repeats))
            long, large = pool.apply(measure, (name, many, min(options.repeats, 2)))
            print(
                f"| {name} | {short:.2f} | {small:.1f} | {long:.2f} | {large:.1f} | {long / short:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
