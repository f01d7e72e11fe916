"""Checkpoints: named tensors keyed by client, in safetensors files under a manifest with checksums.

checkpoints/round-000012/
    manifest.json               written last; the folder gets its name only then
    shared.safetensors          <part>/<tensor>[/<parameter>]
    clients-0-49.safetensors    <client>/<part>/<tensor>[/<parameter>]

Large constants are stored once for all checkpoints, by `store.frozen`.
"""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import torch as safetensors
from torch import Tensor

from dfl_dist.store import folder, migration
from dfl_dist.store.manifest import Damaged, read_manifest

SHARED = "shared.safetensors"
_AS_PAIRS = ":complex"


def list_checkpoints(out: Path) -> list["Checkpoint"]:
    """The newest first."""
    return [Checkpoint(out, round) for round in folder.checkpoint_paths(out)]


class Checkpoint:
    """One stored checkpoint, whose files are checked as they are read."""

    def __init__(self, out: Path, round: int) -> None:
        self.path, self.round = folder.checkpoint_path(out, round), round

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return read_manifest(self.path.parents[1], self.round)

    def read(self, name: str) -> dict[str, Tensor]:
        try:
            data = (self.path / name).read_bytes()
        except OSError as error:
            raise Damaged(f"{name} cannot be read: {error.strerror}") from None
        if hashlib.sha256(data).hexdigest() != self.manifest["files"][name]["sha256"]:
            raise Damaged(f"{name} fails its checksum")
        return migration.checkpoint_tensors(decode(data), self.manifest)

    def files_of(self, clients: range) -> dict[str, range]:
        """The files that hold some of these clients, and which."""
        spans = {name: file["clients"] for name, file in self.manifest["files"].items() if name != SHARED}
        overlaps = {
            name: range(max(a, clients.start), min(b + 1, clients.stop)) for name, (a, b) in spans.items()
        }
        return {name: overlap for name, overlap in overlaps.items() if overlap}


def encode(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """A safetensors file. That format lacks complex128, so such a tensor is stored as pairs of real numbers."""
    pairs = {n + _AS_PAIRS: torch.view_as_real(t) for n, t in tensors.items() if t.dtype == torch.complex128}
    return safetensors.save(
        {n: t for n, t in tensors.items() if n + _AS_PAIRS not in pairs} | pairs, metadata
    )


def decode(data: bytes) -> dict[str, Tensor]:
    return {
        name.removesuffix(_AS_PAIRS): torch.view_as_complex(tensor) if name.endswith(_AS_PAIRS) else tensor
        for name, tensor in safetensors.load(data).items()
    }


def can_be_saved(tensor: Tensor) -> bool:
    try:
        safetensors.load(safetensors.save({"": torch.empty(1, dtype=tensor.dtype)}))
    except Exception:
        return False
    return tensor.layout == torch.strided


def write_tensors(path: Path, views: Mapping[str, Tensor]) -> dict[str, Any]:
    """Write one file of a draft, and return its entry for the manifest."""
    copies = {
        name: view.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, view in views.items()
    }
    data = encode(copies)
    folder.write_durably(path, data)
    return {"sha256": hashlib.sha256(data).hexdigest()}
