"""Real Gloo processes, forked from a server that has torch loaded, so that eight start in a second."""

import multiprocessing
import os
import socket
import sys
import traceback

from dfl_dist.cluster import local

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["preloaded"])
local._PRELOAD.append("preloaded")  # a process has one fork server, and a sweep may be the first to start it


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _enter(rank, size, port, environment, folder, pipe, function, args):
    import pickle

    import torch

    os.environ.clear()
    os.environ.update(environment, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.chdir(folder)
    torch.set_num_threads(1)
    try:
        outcome = True, function(*args)
    except BaseException:
        outcome = False, traceback.format_exc()
    sys.stdout.flush()
    pipe.send_bytes(pickle.dumps(outcome))  # plain pickle: torch's own would share memory with a dead process
    pipe.recv_bytes()  # no rank leaves while another may still need it


class Ranks:
    """`function(*args)` under way in `size` processes. Leaving the `with` block ends them."""

    def __init__(self, size, function, *args):
        port = free_port()
        self.processes, self._pipes = [], []
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe()
            arguments = rank, size, port, dict(os.environ), os.getcwd(), theirs, function, args
            self.processes.append(CONTEXT.Process(target=_enter, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def result(self, rank, timeout=300):
        assert self._pipes[rank].poll(timeout), f"rank {rank} gave no answer in {timeout} s"
        succeeded, value = self._pipes[rank].recv()
        assert succeeded, f"rank {rank} failed:\n{value}"
        return value

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def run_ranks(size, function, *args):
    """Each rank's return value. `function` must stand at the top level of a module."""
    with Ranks(size, function, *args) as ranks:
        return [ranks.result(rank) for rank in range(size)]
