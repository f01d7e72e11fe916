"""Local training on `native`, on one core, as a share of that core's measured peak."""

import ctypes
import math
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks import contest
from dfl_dist import Config
from dfl_dist.comm.world import World
from dfl_dist.federation.round import Round
from dfl_dist.federation.verbs import Federation
from dfl_dist.local.arithmetic import keep_freed_memory
from dfl_dist.local.layers import Layers
from dfl_dist.local.layout import Layout
from dfl_dist.local.native.compiler import load_library
from dfl_dist.training.preparation.plan import plan_run
from dfl_dist.training.preparation.rank import set_up_rank


def peak_flops() -> float:
    library = load_library(Path(__file__).with_suffix(".cpp").read_text(encoding="utf-8"))
    library.spin.restype, start = ctypes.c_double, time.perf_counter()
    return library.spin(ctypes.c_int64(2 * 10**7), (ctypes.c_float * 2)(0.5, 1)) / (
        time.perf_counter() - start
    )


def textbook_flops(model: Layers, layout: Layout) -> int:
    """Of one sample's gradient: three products for each layer, and two for the first."""
    products = [
        math.prod(layer.shape) * math.prod(layout.shapes[layer.weight][1:])
        for layer in model.layers
        if layer.kind in ("linear", "conv", "depthwise")
    ]
    return 2 * (3 * sum(products) - products[0])


@torch.no_grad()
def main() -> None:
    parser = contest.parser(__doc__, rounds=12, job=True)
    parser.set_defaults(clients=2)
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    print(
        "| Model | Microseconds a sample | Textbook GFLOP/s | The core's peak | Share |\n" + "|---" * 5 + "|"
    )
    for options.model in ("mlp", "cnn", "lenet", "odd", "resnet20"):
        with tempfile.TemporaryDirectory() as folder:
            keys = contest.job_keys(options, Path(folder), **contest.FEDAVG, engine="native")
            rank = set_up_rank(plan_run(Config(**keys)), World(torch.device("cpu")))
        x, peaks, seconds = rank.network.initial.repeat(options.clients, 1), [], []
        for round in range(1, options.rounds + 1):
            peaks.append(peak_flops())
            start = time.perf_counter()
            Federation(Round(rank, round)).train(x)
            seconds.append((time.perf_counter() - start) / len(rank.work.samples.y))
        flops = textbook_flops(rank.work.layers(), rank.network.layout) / median(seconds)
        figures = f"{median(seconds) * 1e6:.1f} | {flops / 1e9:.0f} | {median(peaks) / 1e9:.0f}"
        print(f"| `{options.model}` | {figures} | {flops / median(peaks):.0%} |", flush=True)


if __name__ == "__main__":
    main()
