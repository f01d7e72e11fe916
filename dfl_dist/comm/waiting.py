"""Waiting for peers, so that a lost one becomes an error and never a hang."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from dfl_dist.errors import RunError

# NCCL's watchdog aborts the process, so its timeout is this many seconds longer than ours.
WATCHDOG_GRACE = 60.0
_SPIN_SECONDS, _PAUSE_SECONDS = 0.02, 0.001
# What to do, by the words of NCCL's own last error. The first that matches is the cure.
_NCCL_CURES = {
    "/dev/shm|shared memory segment": "NCCL needs more shared memory. Enlarge /dev/shm, as Docker's --shm-size=1g "
    "or --ipc=host does, or set NCCL_SHM_DISABLE=1, which is slower.",
    "out of memory|CUDA calloc": "The GPU has no memory left for NCCL's buffers. Use more ranks, or fewer clients.",
    "driver version is insufficient": "Update the GPU's driver, or install a torch for an older CUDA.",
    "ibv_|NET/IB": "InfiniBand has failed. Check that `ulimit -l` is unlimited, or set NCCL_IB_DISABLE=1 to use TCP.",
    "interface found|AF_INET|No route to host|Network is unreachable|connect.* failed": "Check that "
    "NCCL_SOCKET_IFNAME names an interface on which the hosts reach each other, and that no firewall is between them.",
}


class PeerLost(RunError):
    """A rank has died, is cut off, or has been silent for too long."""

    private = True  # the ranks can no longer agree on who reports it


def diagnose(error: Exception) -> tuple[str, str | None]:
    """The cause of a backend's error on one line, and its usual cure if there is one.

    Under NCCL, torch's first line has only the kind of error. The cause follows "Last error:", and may be empty.
    """
    head, _, last = str(error).partition("\nException raised from")[0].partition("Last error:")
    kind = head.partition("\n")[0].rpartition("] ")[2].split(". This is typically")[0]
    if not (last := " ".join(last.split())):
        return kind, None
    cures = (cure for words, cure in _NCCL_CURES.items() if re.search(words, last, re.IGNORECASE))
    return f"{kind}: {last}", next(cures, None)


@contextmanager
def on_the_wire(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause, cure = diagnose(error)
        # A slow rank sees only that its peer has left, so without a known cause it may have been a timeout.
        problem = (
            f"rank {rank} could not communicate with its peers ({cause}). {cure}"
            if cure
            else f"rank {rank} lost contact with a peer, which has died, is cut off, or was silent for longer than "
            f"`timeout` ({cause}). If no rank has failed, one was too slow: raise `timeout`."
        )
        raise PeerLost(
            f"{problem} A run that is started again goes on from its last checkpoint, if it has saved one."
        ) from error


class Transfer:
    """Operations under way. NCCL may give one handle for a whole batch."""

    def __init__(self, handles: Iterable[Any] = (), rank: int = 0, nccl_timeout: float | None = None) -> None:
        """Gloo's handles need no timeout, since they block for their group's."""
        self._handles, self._rank, self._timeout = list(handles), rank, nccl_timeout
        self._start = time.monotonic()

    def wait(self) -> None:
        with on_the_wire(self._rank):
            while self._handles:
                if self._timeout is None:
                    self._handles.pop(0).wait()
                else:
                    self._wait_on_host(self._handles.pop(0), self._timeout)

    def _wait_on_host(self, handle: Any, timeout: float) -> None:
        """NCCL's plain wait only orders streams, and the next read of the GPU would block without a limit.

        Kernels that were queued meanwhile run on, so mixing still overlaps its transfers. We poll, because
        torch's timed wait hears no signal, and sleeps a millisecond however short the transfer is.
        """
        while not handle.is_completed() and (waited := time.monotonic() - self._start) < timeout:
            if waited > _SPIN_SECONDS:
                time.sleep(_PAUSE_SECONDS)
        # It counts from the operation's start, so it ends at once. On failure it aborts the kernel, and raises.
        handle.wait(timedelta(seconds=max(timeout, _PAUSE_SECONDS)))  # under a millisecond would mean none
