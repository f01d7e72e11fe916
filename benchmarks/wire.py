"""Models on the wire in one round of 100 clients, counted on real ranks.
usage: torchrun --standalone --nproc_per_node=8 -m benchmarks.wire"""

import torch

from dfl_dist import Config
from dfl_dist.comm.join import join
from dfl_dist.comm.mixer import Mixer
from dfl_dist.comm.placement import Placement
from dfl_dist.config.settings import select
from dfl_dist.topology import GraphSettings, Topology

CLIENTS = 100
GRAPHS = ["ring", "grid", "exponential", "random", "random-directed", "one-peer", "mixed-radix", "full"]
CASES = [("auto", 1), ("auto", 4), ("auto", 16), ("stepwise", 4), ("fused", 4)]


def main() -> None:
    world = join("cpu", timeout=300)
    placement = Placement.balanced(torch.ones(CLIENTS).numpy(), world.size)
    models = torch.zeros(CLIENTS, 64 * world.size)[placement.block(world.rank)]
    table = [["Graph", *(f"`{mgs}`, Q = {steps}" for mgs, steps in CASES)], ["---"] * (len(CASES) + 1)]
    for graph in GRAPHS:
        table.append([f"`{graph}`"])
        for mgs, steps in CASES:
            world.sent_bytes = 0
            matrices = Topology(
                select(Config(topology=graph, clients=CLIENTS, Q=steps), GraphSettings)
            ).matrices(1)
            Mixer(world, placement, mgs=mgs).mix([models], matrices)
            table[-1].append(f"{world.all_reduce_sum([world.sent_bytes])[0] / models[0].nbytes:,.0f}")
    if world.is_first:
        print("\n".join(f"| {' | '.join(row)} |" for row in table))


if __name__ == "__main__":
    main()
