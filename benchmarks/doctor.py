"""The doctor's estimate of a round, beside real rounds of the same job. The two are measured in turn.

python -m benchmarks.doctor, or torchrun --standalone --nproc_per_node=2 -m benchmarks.doctor
"""

import argparse
import logging
import statistics
import tempfile

import numpy as np
import torch

import dfl_dist
from dfl_dist.comm.join import join
from dfl_dist.doctor.estimate import Rehearsal
from dfl_dist.local.arithmetic import keep_freed_memory, tensor_float
from dfl_dist.local.threads import Threads
from dfl_dist.training.preparation.plan import plan_run
from dfl_dist.training.preparation.rank import set_up_rank

# The first two are too long to be played whole, so their steps are sampled. The third is mostly mixing.
JOBS = {
    "DFedSAM-MGS, 100 MLPs, native": {"engine": "native", "local_epochs": 20},
    "SCAFFOLD, 20 of 40 CNNs, eager": {
        **{"algorithm": "scaffold", "model": "cnn", "engine": "eager", "clients": 40},
        **{"participation": 0.5, "local_epochs": 2},
    },
    "D-PSGD, 500 MLPs, Q=8, auto": {"algorithm": "dpsgd", "clients": 500, "Q": 8, "partition": "iid"},
}


def images():
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(6100, 28, 28), dtype=np.uint8), rng.integers(10, size=6100)
    return {"x_train": x[100:], "y_train": y[100:], "x_test": x[:100], "y_test": y[:100]}


def estimated(config, data, world):
    with torch.no_grad(), tensor_float(False), Threads().managing_torch() as threads:
        keep_freed_memory()
        plan = plan_run(config, dataset=data)
        return Rehearsal(plan, set_up_rank(plan, world, threads)).time().figures["round_seconds"]


def measured(config, data, world):
    with tempfile.TemporaryDirectory() as folder:
        result = dfl_dist.train(config.replace(out=world.gather(folder)[0]), dataset=data)
    return statistics.mean(line["seconds"] for line in result.metrics[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    turns, data, world = parser.parse_args().turns, images(), join("auto", 600)
    logging.getLogger("dfl_dist").setLevel(logging.WARNING)
    for name, keys in JOBS.items():
        config = dfl_dist.Config(**keys, rounds=3, lr=0.01, eval_every=0, eval_clients=1, keep="model")
        pairs = [(estimated(config, data, world), measured(config, data, world)) for _ in range(turns)]
        ratio = statistics.median(estimate / real for estimate, real in pairs)
        each = ", ".join(f"{estimate:.2f} s / {real:.2f} s" for estimate, real in pairs)
        if world.is_first:
            print(f"{name}: estimate / real = {ratio:.2f} (median of {each})", flush=True)


if __name__ == "__main__":
    main()
