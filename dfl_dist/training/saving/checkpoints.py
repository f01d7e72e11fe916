"""Saves a run's stateful parts as a checkpoint, and loads them back. `store.checkpoint` has the file format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dfl_dist.comm.world import World
from dfl_dist.errors import InputError
from dfl_dist.local.layout import Layout
from dfl_dist.store import folder
from dfl_dist.store.checkpoint import SHARED, Checkpoint, write_tensors
from dfl_dist.store.frozen import LARGE, checksum, keep_frozen, read_frozen
from dfl_dist.store.manifest import commit

_FILE_BYTES = 2**24  # bounds the memory that saving and loading need
_HEADER_BYTES = 256  # a tensor's share of the header, which safetensors limits to 100 MB


@dataclass
class Part:
    """What one part of a run remembers between rounds. A checkpoint knows no more of it than this."""

    clients: dict[str, Tensor] = field(
        default_factory=dict
    )  # a row for each of the rank's clients, or its first few
    shared: dict[str, Tensor] = field(default_factory=dict)  # rank 0's are saved
    values: dict[str, Any] = field(default_factory=dict)  # plain data
    # With a layout, a vector of the model's size is stored as its parameters, and all ranks' forms must agree.
    layout: Layout | None = None
    in_place: bool = False  # its tensors are filled on loading, and not made anew in the stored forms
    is_constant: bool = (
        False  # its shared tensors never change, so large ones are stored once. One part may be
    )

    def forms(self) -> dict[str, Any]:
        return {
            "clients": {name: form_of(rows, 1) for name, rows in self.clients.items()},
            "shared": {name: form_of(tensor) for name, tensor in self.shared.items()},
        }

    def views(self, prefix: str, row: int | None = None) -> dict[str, Tensor]:
        """The shared tensors, or one client's, under their names in a file."""
        tensors = (
            self.shared
            if row is None
            else {n: rows[row] for n, rows in self.clients.items() if row < len(rows)}
        )
        views: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            if self.layout and tensor.shape == (self.layout.size,):
                views |= {f"{prefix}/{name}/{key}": piece for key, piece in self.layout.split(tensor).items()}
            else:
                views[f"{prefix}/{name}"] = tensor
        return views

    def make_anew(self, stored: Mapping[str, Any], clients: int, device: torch.device) -> None:
        """New tensors in the stored forms, since the old ones may share memory, or be of other shapes."""
        for kind in ("clients", "shared"):
            tensors: dict[str, Tensor] = getattr(self, kind)
            places = {name: (tensor.shape[:1], tensor.device) for name, tensor in tensors.items()}
            tensors.clear()
            for name, form in stored.get(kind, {}).items():
                rows, place = places.get(name, ([clients], device))
                shape = [*rows, *form["shape"]] if kind == "clients" else form["shape"]
                tensors[name] = torch.empty(shape, dtype=getattr(torch, form["dtype"]), device=place)


def load_checkpoint(
    checkpoint: Checkpoint, parts: Mapping[str, Part], clients: range, device: torch.device
) -> None:
    """If this raises Damaged, the parts are partly old and partly new."""
    manifest, shared = checkpoint.manifest, checkpoint.read(SHARED)
    for name, part in parts.items():
        stored = manifest["parts"].get(name, {})
        part.values |= stored.get("values", {})
        if part.is_constant and "frozen" in manifest:
            if checksum(part.shared) != manifest["frozen"]["sha256"]:
                _fill(part.shared, read_frozen(checkpoint))
        elif part.in_place or part.layout:
            if not part.in_place:
                part.make_anew(stored, len(clients), device)
            _fill(part.views(name), shared)
        else:
            part.shared = {
                key.partition("/")[2]: t for key, t in shared.items() if key.startswith(f"{name}/")
            }
    for file, held in checkpoint.files_of(clients).items():
        stored = checkpoint.read(file)
        for client in held:
            _fill(_client_views(parts, client, clients), stored)


def save_checkpoint(
    out: Path, round: int, parts: Mapping[str, Part], clients: range, world: World, about: Mapping[str, Any]
) -> None:
    """Every rank writes its own clients, and rank 0 the shared tensors. One rename then makes it real."""
    final = folder.checkpoint_path(out, round)
    forms, draft = {name: part.forms() for name, part in parts.items() if part.layout}, folder.draft_of(final)
    if world.is_first:
        with folder.writing(final):
            draft.parent.mkdir(exist_ok=True)
            draft.mkdir()
    names, all_forms = zip(*world.gather([draft.name, forms]), strict=True)
    _require_alike(all_forms)
    draft, files = draft.with_name(names[0]), {}
    shared: dict[str, Tensor] = {}
    with folder.writing(final):
        for name, part in parts.items() if world.is_first else ():
            if part.is_constant and sum(tensor.nbytes for tensor in part.shared.values()) >= LARGE:
                about = {**about, "frozen": keep_frozen(out, part.shared)}
            else:
                shared |= part.views(name)
        if world.is_first:
            files[SHARED] = write_tensors(draft / SHARED, shared)
        files |= _write_clients(draft, parts, clients)
    files = {name: file for of_rank in world.gather(files) for name, file in of_rank.items()}
    if world.is_first:
        described = {name: forms.get(name, {}) | {"values": part.values} for name, part in parts.items()}
        commit(draft, final, {"round": round, **about, "parts": described, "files": files})


def form_of(tensor: Tensor, skipped_axes: int = 0) -> dict[str, Any]:
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape[skipped_axes:])}


def _require_alike(of_ranks: tuple[dict[str, Any], ...]) -> None:
    for part, kinds in of_ranks[0].items():
        for kind, forms in kinds.items():
            for name in sorted({name for theirs in of_ranks for name in theirs[part][kind]}):
                if any(theirs[part][kind].get(name) != forms.get(name) for theirs in of_ranks):
                    raise InputError(
                        f"algorithm: {part}.{kind}[{name!r}] cannot be saved, since its shape or type is not the "
                        "same for all clients. Make it in `init`, with one form for all."
                    )


def _write_clients(draft: Path, parts: Mapping[str, Part], clients: range) -> dict[str, Any]:
    sample, files = _client_views(parts, clients[0], clients), {}
    step = max(_FILE_BYTES // max(sum(view.nbytes + _HEADER_BYTES for view in sample.values()), 1), 1)
    for first in range(0, len(clients), step) if sample else ():
        held = clients[first : first + step]
        name = f"clients-{held[0]}-{held[-1]}.safetensors"
        views = {key: view for client in held for key, view in _client_views(parts, client, clients).items()}
        files[name] = write_tensors(draft / name, views) | {"clients": [held[0], held[-1]]}
    return files


def _client_views(parts: Mapping[str, Part], client: int, clients: range) -> dict[str, Tensor]:
    views = (part.views(f"{client}/{name}", client - clients.start) for name, part in parts.items())
    return {key: view for of_part in views for key, view in of_part.items()}


def _fill(views: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    for name, view in views.items():
        if name not in stored or stored[name].shape != view.shape:
            raise InputError(
                f"the checkpoint's {name} does not fit this run's model. Undo that, or use --overwrite."
            )
        view.copy_(stored[name])
