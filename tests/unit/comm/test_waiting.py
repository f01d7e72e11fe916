"""Waiting under NCCL, with stand-ins that behave as torch's WorkNCCL does."""

import time
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nccl_rules import Recorder
from scipy.sparse import csr_array

from dfl_dist.comm import mixer
from dfl_dist.comm import world as world_module
from dfl_dist.comm.join import _reaching_peers
from dfl_dist.comm.mixer import Mixer
from dfl_dist.comm.placement import Placement
from dfl_dist.comm.waiting import PeerLost, Transfer, on_the_wire
from dfl_dist.comm.world import World


class Work:
    """Completes at its third poll, or never. A wait without a timeout returns at once in either case."""

    def __init__(self, events, lost=False):
        self.events, self.lost, self.polls, self.start = events, lost, 0, time.monotonic()
        events.append("start")

    def is_completed(self):
        self.polls += 1
        return not self.lost and self.polls >= 3

    def wait(self, timeout=None):
        if timeout and self.lost:
            assert time.monotonic() - self.start >= timeout.total_seconds(), (
                "this would block, deaf to signals"
            )
            raise RuntimeError("[Rank 0] Watchdog caught collective operation timeout\nException raised from")
        self.events.append("complete" if self.is_completed() else "left unfinished")


class Nccl(Recorder):
    """Loses the peer at operation number `lost_at`."""

    def __init__(self, lost_at=None):
        super().__init__(0, 3)
        self.events, self.lost_at, self.timeouts = [], lost_at, []

    def _handle(self, handles):
        return Work(self.events, lost=self.events.count("start") == self.lost_at)

    def all_gather(self, tensors, tensor, async_op=False):
        for other in tensors:
            other.copy_(tensor)
        return super().all_gather(tensors, tensor, async_op)

    def new_group(self, ranks, timeout=None):
        self.timeouts.append(timeout)
        return super().new_group(ranks, timeout)


def mix(world, transport, mgs):
    line = csr_array(np.array([[2, 1, 0], [1, 1, 1], [0, 1, 2]]) / 3)
    Mixer(world, Placement((0, 1, 2, 3)), transport, mgs).mix([torch.ones(1, 600)], [line])


USES = {
    "sum": lambda world: world.all_reduce_sum([1.0]),
    "gather": lambda world: world.gather("text"),
    "broadcast": lambda world: world.take_from_first([torch.ones(2)]),
    "p2p": lambda world: mix(world, "p2p", "stepwise"),
    "sharded": lambda world: mix(world, "p2p", "sharded"),
    "subgroup": lambda world: mix(world, "subgroup", "stepwise"),
}


@pytest.fixture
def on_nccl(monkeypatch):
    monkeypatch.setitem(mixer.CHUNK_BYTES, "cpu", 1)

    def start(lost_at=None, timeout=0.01):
        monkeypatch.setattr(world_module, "dist", nccl := Nccl(lost_at))
        return World(torch.device("cpu"), 0, 3, timeout, nccl=True), nccl

    return start


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_peer_that_is_lost_at_any_operation_is_an_error(on_nccl, use):
    world, nccl = on_nccl(timeout=60)
    use(world)
    operations = nccl.events.count("start")
    assert operations >= 2 and nccl.events == ["start", "complete"] * operations
    for lost_at in range(operations):
        world, nccl = on_nccl(lost_at)
        with pytest.raises(PeerLost, match=r"rank 0 lost contact.*operation timeout\).*raise `timeout`"):
            use(world)
        assert world.broken and nccl.events.count("start") == lost_at + 1


def test_arithmetic_is_queued_before_the_host_waits(on_nccl, monkeypatch):
    world, nccl = on_nccl(timeout=60)
    apply = mixer.Route._apply
    monkeypatch.setattr(mixer.Route, "_apply", lambda *args: nccl.events.append("mix") or apply(*args))
    mix(world, "p2p", "stepwise")
    assert " ".join(nccl.events).count("start mix") == 3  # each of the three chunks' transfers


def test_the_watchdog_gives_up_later_than_we_do(on_nccl):
    world, nccl = on_nccl(timeout=100)
    world.form_groups([(0, 1)])
    assert nccl.timeouts == [timedelta(seconds=160)]


def test_an_error_of_nccl_does_not_wait_for_the_timeout():
    def fail(timeout):
        raise RuntimeError("NCCL error: remote process exited or there was a network error")

    with pytest.raises(PeerLost, match=r"remote process exited.*if it has saved one"):
        Transfer([SimpleNamespace(is_completed=lambda: True, wait=fail)], 1, nccl_timeout=1e6).wait()


def nccl_error(last):
    """As torch words it, with the C++ stack that some of its errors carry."""
    return RuntimeError(
        "NCCL error in: NCCLUtils.hpp:317, unhandled system error (run with NCCL_DEBUG=INFO for details)\n"
        f"ncclSystemError: System call (e.g. socket, malloc) failed. \nLast error:\n{last}\n"
        "Exception raised from create at NCCLUtils.hpp:317 (most recent call first):\nframe #0: c10::Error"
    )


@pytest.mark.parametrize(
    ("last", "cure"),
    [
        ("Error while creating shared memory segment /dev/shm/nccl-EoOvZr (size 7340384)", "--shm-size"),
        (
            "socketStartConnect: Connect to 10.0.0.2<45763> failed : Software caused connection abort",
            "IFNAME",
        ),
        ("Bootstrap : no socket interface found", "IFNAME"),
        (
            "ncclSocketInit: connecting to address with family 59936 is neither AF_INET(2) nor AF_INET6",
            "IFNAME",
        ),
        ("Cuda failure 2 'out of memory'", "no memory left"),
        ("Call to ibv_reg_mr failed with error Cannot allocate memory", "ulimit -l"),
        ("socketProgress: Connection closed by remote peer node1<57557>", "raise `timeout`"),
        ("", "raise `timeout`"),
    ],
)
def test_nccls_last_error_is_shown_with_its_cure_when_joining_and_later(last, cure, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    for place in (on_the_wire(1), _reaching_peers("nccl", "If in doubt, raise `timeout`.")):
        with pytest.raises(PeerLost) as raised, place:
            raise nccl_error(last)
        said = str(raised.value)
        assert f"{last or 'details)'})" in said and cure in said and "frame" not in said and "\n" not in said
        assert ("raise `timeout`" in said) == ("timeout" in cure)
