"""The versions, driver, devices and compiler of each rank."""

import platform
import subprocess
from importlib.metadata import version
from typing import Any

import torch
from rich.filesize import decimal

from dfl_dist import __version__
from dfl_dist.comm.gpus import ask_driver, listed_gpus
from dfl_dist.comm.world import World
from dfl_dist.doctor.findings import Finding
from dfl_dist.local.layers import Unsuitable
from dfl_dist.local.native.compiler import compiler_command
from dfl_dist.machine import memory_limits, usable_cpus


def versions() -> Finding:
    found = {"dfl_dist": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    found |= {name: version(name) for name in ("numpy", "scipy")}
    if torch.version.cuda:
        found["cuda"] = torch.version.cuda
    if torch.cuda.is_available():
        found["cudnn"] = str(torch.backends.cudnn.version())
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    found["system"] = platform.platform()
    return Finding("ok", ", ".join(f"{name} {number}" for name, number in found.items()), found)


def driver(world: World) -> Finding:
    if world.unusable_gpus:
        return Finding("failed", world.unusable_gpus)
    if gpus := listed_gpus(ask_driver()):
        return Finding("ok", f"NVIDIA {gpus[0][1]}", {"driver": gpus[0][1]})
    return Finding("skipped", "nvidia-smi is absent, or lists no GPU")


def devices(world: World) -> Finding:
    mine: dict[str, Any] = {
        "device": f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})",
        "memory_bytes": min(limit.total for limit in memory_limits()),
        "cpus": len(usable_cpus()),
        "threads": torch.get_num_threads(),
    }
    if world.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(world.device)
        mine |= {
            "device": gpu.name,
            "memory_bytes": gpu.total_memory,
            "visible_gpus": torch.cuda.device_count(),
        }
    ranks = world.gather(mine)
    kinds = [f"{r['device']} with {decimal(r['memory_bytes'])} and {r['threads']} thread(s)" for r in ranks]
    text = "; ".join(f"{kinds.count(kind)} rank(s) on {kind}" for kind in dict.fromkeys(kinds))
    return Finding("ok", text, {"ranks": ranks})


def compiler() -> Finding:
    try:
        answer = subprocess.run(
            [compiler_command()[0], "--version"], capture_output=True, text=True, errors="replace"
        )
    except Unsuitable as reason:
        return Finding("skipped", f"{reason}. Only the engines native and compiled need one")
    return Finding("ok", (answer.stdout or answer.stderr).partition("\n")[0])
