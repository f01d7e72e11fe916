"""A model's large frozen tensors, which a run stores once for all its checkpoints.

They are in checkpoints/frozen.safetensors until the run finishes, and then in model.safetensors alone. A manifest's
entry `frozen` has their names and the checksum of their content.
"""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from dfl_dist.store import folder
from dfl_dist.store.checkpoint import Checkpoint, decode, encode
from dfl_dist.store.manifest import Damaged, newest_manifest

LARGE = 2**20  # bytes; less than this stays in each checkpoint


def checksum(tensors: Mapping[str, Tensor], prefix: bytes = b"") -> str:
    """Of the content, since two files of one model may order their headers differently."""
    digest = hashlib.sha256(prefix)
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def keep_frozen(out: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Write them, unless the run's last checkpoint has done so. Returns the manifest's entry."""
    entry = (newest_manifest(out) or {}).get("frozen")
    if entry and (out / folder.FROZEN).is_file():
        return entry
    copies = {
        name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()
    }
    folder.write_atomically(out / folder.FROZEN, encode(copies))
    return {"names": list(copies), "sha256": checksum(copies)}


def read_frozen(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The frozen tensors that a checkpoint does not hold itself."""
    if not (entry := checkpoint.manifest.get("frozen")):
        return {}
    out, names = checkpoint.path.parents[1], checkpoint.manifest["state_dict"]
    for file in (folder.FROZEN, folder.MODEL):
        with suppress(OSError, SafetensorError, KeyError):
            stored = {names.get(key, key): t for key, t in decode((out / file).read_bytes()).items()}
            if checksum(tensors := {name: stored[name] for name in entry["names"]}) == entry["sha256"]:
                return tensors
    raise Damaged(f"its frozen tensors are whole neither in {folder.FROZEN} nor in {folder.MODEL}")
