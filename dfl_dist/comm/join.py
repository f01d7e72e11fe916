"""Finding this rank's device and its peers, under torchrun, Slurm or a script's own process group."""

import atexit
import json
import logging
import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, as by torch.compile, it would hold on to the group for ever

from dfl_dist.comm.gpus import bound_by_slurm, unusable_gpus
from dfl_dist.comm.interface import confine
from dfl_dist.comm.launcher import launcher
from dfl_dist.comm.waiting import PeerLost, diagnose
from dfl_dist.comm.world import World, first_report, group_timeout
from dfl_dist.errors import InputError, RunError, report_here

log = logging.getLogger(__name__)

_joined: dict[Any, World] = {}  # by process group: later runs in this process reuse it, and its subgroups
_REFUSAL_PATIENCE = 60.0  # seconds that a rank with bad input waits to tell its peers


def join(device_key: str, timeout: float, confined: bool = False) -> World:
    """The world that this process was launched into. If it is `confined`, it listens on one interface alone."""
    unusable = None if device_key == "cpu" else unusable_gpus()
    try:
        device = _pick_device(device_key, unusable)
    except InputError as error:
        refuse_together(error)
    world = _world_on(device, timeout, unusable, confined)
    world.unusable_gpus = unusable
    return world


def _world_on(device: torch.device, timeout: float, unusable: str | None, confined: bool) -> World:
    if not dist.is_initialized():
        if _is_alone():
            return World(device)
        world = _initialise(device, timeout, unusable, confined)
        _joined[dist.group.WORLD] = world
        atexit.register(_leave, world, ours=True)
    elif dist.group.WORLD not in _joined:
        _joined[dist.group.WORLD] = World(
            device, dist.get_rank(), dist.get_world_size(), timeout, nccl=_is_nccl(device)
        )
        atexit.register(_leave, _joined[dist.group.WORLD], ours=False)
    world = _joined[dist.group.WORLD]
    if world.broken:
        raise report_here(
            RunError("the ranks lost touch in an earlier run of this process. Start them again.")
        )
    backend = "nccl" if device.type == "cuda" else "gloo"
    if world.size > 1 and backend not in dist.get_backend_config():
        raise InputError(
            f"device={device.type} needs a {backend} process group, but this process has joined one of "
            f"{dist.get_backend()}. Change `device`, or leave the process group to dfl_dist."
        )
    if world.size > 1 and world.device != device:
        raise InputError(
            f"device: an earlier run of this process joined its peers on {world.device}, so this one cannot use "
            f"{device}. Give all its runs the same `device`."
        )
    return world if world.size > 1 else World(device)


def _is_nccl(device: torch.device) -> bool:
    return device.type == "cuda" and "nccl" in dist.get_backend_config()


def refuse_together(error: InputError) -> NoReturn:
    """Raise an error that was found before joining on every rank, so that none waits and one says why."""
    if dist.is_initialized() or _is_alone():
        raise error
    with suppress(PeerLost):
        _meet(_REFUSAL_PATIENCE, {"refusal": str(error)})
    raise report_here(error) if os.environ.get("LOCAL_RANK") == "0" else error


def _is_alone() -> bool:
    return os.environ.get("WORLD_SIZE", "1") == "1"


def pick_device(key: str) -> torch.device:
    return _pick_device(key, None if key == "cpu" else unusable_gpus())


def _pick_device(key: str, unusable: str | None) -> torch.device:
    if key == "cpu" or unusable or not torch.cuda.is_available():
        if key == "cuda":
            raise InputError(f"device=cuda, but {unusable or 'torch sees no GPU here. Use device=cpu.'}")
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        # Slurm may show each task only its own GPU, whatever its local rank.
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def _initialise(device: torch.device, timeout: float, unusable: str | None, confined: bool) -> World:
    on_gpu = device.type == "cuda"
    hello = {
        "launcher": launcher(),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "gpu": str(torch.cuda.get_device_properties(device).uuid) if on_gpu else None,
        "visible_gpus": torch.cuda.device_count() if on_gpu else 0,
        "unusable": unusable,
    }
    # After a restart, another host may need a whole timeout to notice that its ranks are alone.
    patience = timeout if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0" else 2 * timeout
    store, rank, peers = _meet(patience, hello, confined)
    _compare_devices(peers)
    if warning := bound_by_slurm(peers):
        log.warning("%s", warning)
    backend = "nccl" if on_gpu else "gloo"
    cure = (
        f"Check that {backend.upper()}_SOCKET_IFNAME names an interface on which the hosts reach each other."
    )
    with _reaching_peers(backend, f"{cure} NCCL_DEBUG=WARN shows other causes." if on_gpu else cure):
        dist.init_process_group(
            backend,
            store=store,
            rank=rank,
            world_size=len(peers),
            timeout=group_timeout(timeout, nccl=on_gpu),
            device_id=device if on_gpu else None,
        )
    siblings = [peer["pid"] for peer in peers if peer["launcher"] == peers[rank]["launcher"]]
    return World(device, rank, len(peers), timeout, siblings, _is_nccl(device))


def _meet(
    timeout: float, hello: dict[str, Any], confined: bool = False
) -> tuple[Any, int, list[dict[str, Any]]]:
    """A store for this attempt alone, this rank's number, and every rank's `hello`.

    torchrun's store outlives a restart, with dead ranks' addresses in it, and hosts count restarts differently.
    So rank 0 invents a prefix, and gives it to each rank under a name that this rank has just invented.
    """
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        problem = f"WORLD_SIZE is set, but {missing[0]} is not. Launch with torchrun, or unset it."
        raise report_here(InputError(hello.get("refusal", problem)))
    cure = "Check the address and the port, and that every rank starts. If one starts late, raise `timeout`."
    with _reaching_peers(f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}", cure):
        patience = timedelta(seconds=timeout)
        lobby, rank, size = (
            confine(patience) if confined else next(dist.rendezvous("env://", timeout=patience))
        )
        lobby.set_timeout(patience)
        deadline, name = time.monotonic() + timeout, secrets.token_hex(8)
        if rank == 0:
            store, absent = dist.PrefixStore(name, lobby), list(range(1, size))
            while absent := [peer for peer in absent if not store.check([f"hello/{peer}"])]:
                for knock in (f"knock/{peer}" for peer in absent):
                    if lobby.check([knock]):
                        lobby.set(f"answer/{lobby.get(knock).decode()}", name)
                _pause(deadline, f"rank {absent[0]} has not come")
            peers = [hello, *(json.loads(store.get(f"hello/{peer}")) for peer in range(1, size))]
            store.set("peers", json.dumps(peers))
            # It may host the store, so it leaves last.
            store.wait([f"heard/{peer}" for peer in range(1, size)])
        else:
            lobby.set(f"knock/{rank}", name)
            while not lobby.check([f"answer/{name}"]):
                _pause(deadline, "rank 0 has not come")
            store = dist.PrefixStore(lobby.get(f"answer/{name}").decode(), lobby)
            store.set(f"hello/{rank}", json.dumps(hello))
            while not store.check(["peers"]):
                _pause(deadline, "not all ranks have come")
            peers = json.loads(store.get("peers"))
            store.set(f"heard/{rank}", "")
    if any(refusals := [peer.get("refusal") for peer in peers]):
        raise InputError("".join(first_report(refusals)))
    return store, rank, peers


def _pause(deadline: float, complaint: str) -> None:
    """The store's own waiting is deaf to Ctrl-C, and cannot say who is missing."""
    if time.monotonic() > deadline:
        raise TimeoutError(complaint)
    time.sleep(0.02)


@contextmanager
def _reaching_peers(way: str, cure: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, OSError) as error:
        cause, known_cure = diagnose(error)
        raise PeerLost(
            f"rank {os.environ['RANK']} could not reach its peers through {way} ({cause}). {known_cure or cure}"
        ) from error


def _compare_devices(peers: list[dict[str, Any]]) -> None:
    """Before the backend starts, since it would hang or crash on a mismatch."""
    gpus = [peer["gpu"] for peer in peers]
    if any(gpus) and not all(gpus):
        if unusable := peers[gpus.index(None)]["unusable"]:
            raise InputError(f"device: on rank {gpus.index(None)}, {unusable}")
        raise InputError(f"device: rank {gpus.index(None)} has no GPU, but others do. Use device=cpu on all.")
    if any(gpus) and len(set(gpus)) < len(gpus):
        raise InputError(
            f"device: {len(gpus)} ranks share {len(set(gpus))} GPUs, and NCCL needs one for each rank. "
            "Lower --nproc_per_node or Slurm's tasks (a rank hosts any number of clients), or use device=cpu."
        )


def _leave(world: World, ours: bool) -> None:
    """Let go of every group, which ends its threads. One that outlives the interpreter aborts the process."""
    if world.broken:  # an operation may still be waiting for a lost peer
        time.sleep(0.1)  # lets the threads drop their last tensors, for which they need the interpreter
        return
    _joined.clear()
    world.groups.clear()
    if ours and dist.is_initialized():
        dist.destroy_process_group()
