"""Compares a point's need of memory with the place where it will run: this machine, or a Slurm job."""

from __future__ import annotations

import re
import socket
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from dfl_dist.cluster.profile import Profile
from dfl_dist.machine import MemoryLimit, memory_limits

if TYPE_CHECKING:
    from dfl_dist.training.preparation.plan import Plan


def require_memory_for(plan: Plan, ranks: int, profile: Profile | None) -> int:
    """Refuse a point that cannot fit. Returns the bytes that all its ranks need on their hosts."""
    import torch

    from dfl_dist.training.preparation.memory import estimate, gpu_limit, require_fit, total

    has_gpu = _asks_for_gpus(profile) if profile else torch.cuda.device_count() > 0
    gpu = plan.config.device == "cuda" or (plan.config.device == "auto" and has_gpu)
    needs = estimate(plan, ranks, gpu=gpu)
    on_host = [[need for need in of_rank if not need.on_gpu] for of_rank in needs]
    demands = []
    if profile is None:
        place = f"on host {socket.gethostname()}"
        for limit in memory_limits():
            if limit.pool:  # what is in use now may be free when the point starts
                demands.append((place, replace(limit, free=limit.total), list(chain(*on_host))))
            else:  # a rank inherits the limit, and will have loaded what this process has
                demands += [(place, limit, [need for need in own if not need.loaded]) for own in on_host]
        if gpu and has_gpu:
            largest = max(map(gpu_limit, range(torch.cuda.device_count())), key=lambda limit: limit.total)
            demands += [("on one GPU", largest, [need for need in own if need.on_gpu]) for own in needs]
    elif size := node_bytes(profile):
        limit, tasks = (
            MemoryLimit(str(profile.file), size, size, "node"),
            profile.parameters["tasks_per_node"],
        )
        demands = [("on a node", limit, list(chain(*on_host[i : i + tasks]))) for i in range(0, ranks, tasks)]
    require_fit(demands)
    return total(chain(*on_host))


def node_bytes(profile: Profile) -> int | None:
    """The memory that a profile asks for on each node. None if it leaves that to Slurm, or asks for all."""
    options = _options(profile)
    if options.get("mem_gb"):
        return round(options["mem_gb"] * 2**30)
    cpus, gpus = options.get("cpus_per_task", 0), str(options.get("gpus_per_node", 0)).rpartition(":")[2]
    counts = {
        "mem": 1,
        # Slurm may hand out whole cores of two CPUs.
        "mem_per_cpu": -(-int(cpus) // 2) * 2 * options["tasks_per_node"],
        "mem_per_gpu": int(gpus) if gpus.isdecimal() else 0,
    }
    for name, count in counts.items():
        if size := re.fullmatch(r"(\d+)([KMGT]?)B?", str(options.get(name)).strip().upper()):
            return count * int(size[1]) * 1024 ** (1 + "KMGT".index(size[2] or "M")) or None
    return None


def _asks_for_gpus(profile: Profile) -> bool:
    options = _options(profile)
    counted = any(value for name, value in options.items() if name.startswith("gpus"))
    return counted or "gpu" in str(options.get("gres"))


def _options(profile: Profile) -> dict[str, Any]:
    """submitit's parameters and sbatch's further options, under one spelling."""
    given = profile.parameters | profile.parameters["slurm_additional_parameters"]
    return {str(name).removeprefix("slurm_").replace("-", "_"): value for name, value in given.items()}
