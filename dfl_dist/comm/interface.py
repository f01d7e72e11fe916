"""Keeps a site's sockets on the one network interface that leads to rank 0, such as that of a VPN."""

import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist


def confine(timeout: timedelta) -> tuple[Any, int, int]:
    """What `dist.rendezvous` gives. torch's own store would listen on every interface of rank 0's host."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    family, *_, place = socket.getaddrinfo(address, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(place)  # it only picks the route, and sends nothing
        own = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
    if rank or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return next(dist.rendezvous("env://", timeout=timeout))
    listener = socket.create_server((str(place[0]), port), family=family).detach()
    return (
        dist.TCPStore(address, port, size, True, timeout, wait_for_workers=False, master_listen_fd=listener),
        0,
        size,
    )
