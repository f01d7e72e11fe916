"""What doctor.json may say, since it is attached to public bug reports."""

import os
import re
import socket
from pathlib import Path
from typing import Any

from dfl_dist.config import Config
from dfl_dist.config.keys import Keys
from dfl_dist.config.names import for_display

HARMLESS_VARIABLES = (
    *(
        "CUDA_VISIBLE_DEVICES",
        "OMP_NUM_THREADS",
        "MKL_NUM_THREADS",
        "GLOO_SOCKET_IFNAME",
        "NCCL_SOCKET_IFNAME",
    ),
    *("NCCL_DEBUG", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE", "TORCH_NCCL_BLOCKING_WAIT"),
    *(
        "SLURM_JOB_NUM_NODES",
        "SLURM_NTASKS",
        "SLURM_CPUS_PER_TASK",
        "SLURM_GPUS_ON_NODE",
        "SLURM_GPUS_PER_TASK",
    ),
)
_PRIVATE_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|PROXY|USER|LOGNAME|MASTER_ADDR")
_FOLDERS = re.compile(r"""(?:<hidden>|(?<!\w)[~.]*)/(?:[^\s/'"]+/)+|(?<![\w/])(?:[\w.-]+/){2,}""")
_ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b|\[[0-9a-f]*:[0-9a-f:]+\]")
_IN_URLS = re.compile(r"(?<=://)\S+(?=@)|(?<=\S\?)[\w%&=]\S*")  # a login, or a query
_SHORTEST = 4  # a shorter value would match ordinary words and numbers


def harmless_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in HARMLESS_VARIABLES if name in os.environ}


def harmless_keys(config: Config) -> dict[str, Any]:
    """The keys that differ from their defaults. A path keeps its last name, and a user's own text is left out."""
    keys = {}
    for name, value in for_display(config.in_full()).items():
        if name not in Keys.model_fields:
            keys[name] = value if isinstance(value, int | float | None) else "<hidden>"
        elif value != Keys.model_fields[name].default and name not in ("out", "data_dir"):
            keys[name] = Path(_IN_URLS.sub("<hidden>", value)).name if isinstance(value, str) else value
    return keys


def redact(text: str, config: Config) -> str:
    """Take folders, addresses, names and secrets out of a message, which may quote another program's."""
    own = [str(v) for v in config.part_keys().values() if not isinstance(v, int | float | None)]
    secrets = [value for name, value in os.environ.items() if _PRIVATE_VARIABLE.search(name.upper())]
    named = [Path(value) for value in vars(config).values() if isinstance(value, str) and os.sep in value]
    folders = [Path.cwd(), Path.home(), *(path.parent for path in named)]
    hidden = [*map(str, folders), *own, *secrets, socket.gethostname()]
    for value in sorted((value for value in hidden if len(value) >= _SHORTEST), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "<hidden>", text)
    return _ADDRESS.sub("<address>", _FOLDERS.sub("<hidden>/", _IN_URLS.sub("<hidden>", text)))
