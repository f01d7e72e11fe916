"""A round of a ring of 40 clients on two ranks, whose link is so slow that gossip takes as long as training.

The ranks run in two network namespaces that this program makes and deletes. It needs Linux, root, `ip` and `tc`.
"""

import argparse
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout

import numpy as np
import torch
import torch.distributed as dist

import dfl_dist

ADDRESSES = ("192.0.2.1", "192.0.2.2")
CLIENTS, SAMPLES = 40, 600


class InTurn(dfl_dist.Algorithm):
    """The same round as dfedsam's, with the gossip after all training."""

    defaults = {"rho": 0.01}

    def round(self, fed: dfl_dist.Federation, state: dfl_dist.State) -> None:
        fed.gossip(fed.train(state.clients["x"]))


def shell(*words: str) -> None:
    subprocess.run(words, check=True)


@contextmanager
def two_hosts() -> Iterator[list[str]]:
    names = [f"dfl-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with ExitStack() as stack:
        for name in names:
            shell("ip", "netns", "add", name)
            stack.callback(shell, "ip", "netns", "delete", name)
        shell("ip", "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            shell("ip", "-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                shell("ip", "-n", name, "link", "set", device, "up")
        yield names


def on_a_rank(options: argparse.Namespace) -> None:
    images = np.random.default_rng(0).integers(256, size=(CLIENTS * SAMPLES, 28, 28), dtype=np.uint8)
    labels = np.arange(len(images)) % 10
    data = {"x_train": images, "y_train": labels, "x_test": images[:10], "y_test": labels[:10]}

    def a_round(algorithm: object) -> tuple[float, int]:
        """The median seconds, and the bytes that a rank sends."""
        config = dfl_dist.Config(
            **{"algorithm": algorithm, "clients": CLIENTS, "topology": "ring", "partition": "iid"},
            **{"rounds": options.rounds, "local_epochs": options.epochs, "engine": options.engine},
            **{"device": "cpu", "eval_every": 0, "eval_clients": 1, "keep": "model"},
            out=f"{options.folder}/run",
            overwrite=True,
        )
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
            lines = dfl_dist.train(config, dataset=data).metrics
        return statistics.median(line["seconds"] for line in lines[1:]), lines[-1]["wire_bytes"] // 2

    def slow_down(size: int, seconds: float) -> None:
        rate = f"{8 * size / seconds:.0f}bit"
        shell(
            "tc",
            "qdisc",
            "replace",
            "dev",
            "wire",
            "root",
            "tbf",
            "rate",
            rate,
            "burst",
            "16kb",
            "limit",
            "8mb",
        )

    def seconds_to_swap(size: int) -> float:
        sent, received, peer = torch.zeros(size // 4), torch.zeros(size // 4), 1 - dist.get_rank()
        dist.barrier()
        start = time.perf_counter()
        for handle in (dist.irecv(received, peer), dist.isend(sent, peer)):
            handle.wait()
        return time.perf_counter() - start

    (in_turn, size), (overlapped, _) = a_round(InTurn), a_round("dfedsam")
    rows, training = [("fast", seconds_to_swap(size), in_turn, overlapped)], min(in_turn, overlapped)
    slow_down(size, training)
    slow_down(size, training**2 / seconds_to_swap(size))  # headers and acknowledgements take their share
    rows.append(("slow", seconds_to_swap(size), a_round(InTurn)[0], a_round("dfedsam")[0]))
    if dist.get_rank() == 0:
        print(
            "| Link | The transfer alone, s | A round in turn, s | Overlapped, s | Ratio |\n|---|---|---|---|---|"
        )
        for link, transfer, in_turn, overlapped in rows:
            print(
                f"| {link} | {transfer:.2f} | {in_turn:.2f} | {overlapped:.2f} | {overlapped / in_turn:.2f} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="native")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--folder", help=argparse.SUPPRESS)  # a rank is given it
    if (options := parser.parse_args()).folder:
        return on_a_rank(options)
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29611"}
    shared |= {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
    with two_hosts() as names, tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.overlap", *sys.argv[1:], f"--folder={folder}"]
        ranks = [
            subprocess.Popen(
                ["ip", "netns", "exec", name, *command], env=os.environ | shared | {"RANK": str(rank)}
            )
            for rank, name in enumerate(names)
        ]
        sys.exit(max(abs(rank.wait()) for rank in ranks))


if __name__ == "__main__":
    main()
