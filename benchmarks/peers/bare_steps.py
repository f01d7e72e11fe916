"""The steps of a FedAvg round in bare PyTorch: one model passes over all clients' batches, and nothing is copied
or averaged.   usage: python -m benchmarks.peers.bare_steps JOB RESULT [TUNING ...]"""

import sys
import time

import torch
from torch.nn import functional

from benchmarks.peers.job import PeerInputs, report


def main(folder: str, result: str, *tuning: str) -> None:
    torch.manual_seed(0)
    job = PeerInputs(folder, tuned_layout="layout" in tuning)
    keys, model, seconds = job.keys, job.model, []
    batches = [
        batch
        for x, y in job.shuffled_clients()
        for batch in zip(x.split(keys["batch_size"]), y.split(keys["batch_size"]), strict=True)
    ]
    sgd = torch.optim.SGD(model.parameters(), keys["lr"], fused="fused" in tuning)
    forward = torch.compile(model, dynamic=False) if "compile" in tuning else model
    for _ in range(keys["rounds"]):
        start = time.perf_counter()
        for x, y in batches * keys["local_epochs"]:
            sgd.zero_grad()
            functional.cross_entropy(forward(x), y).backward()
            sgd.step()
        seconds.append(time.perf_counter() - start)
    report(result, seconds, job.accuracy(model))


if __name__ == "__main__":
    main(*sys.argv[1:])
