"""Saves a rank's live state as a checkpoint, and loads it back. `store.checkpoint` has the file format."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dfl_dist.errors import InputError
from dfl_dist.federation.rank_state import RankState
from dfl_dist.federation.state import State
from dfl_dist.local.layout import Layout
from dfl_dist.store import folder
from dfl_dist.store.checkpoint import SHARED, Checkpoint, commit, write_tensors
from dfl_dist.store.frozen import LARGE, checksum, keep_frozen, read_frozen

BEST = "best/"  # the prefix of the best round's tensors
_FILE_BYTES = 2**24  # bounds the memory that saving and loading need
_HEADER_BYTES = 256  # a tensor's share of the header, which safetensors limits to 100 MB


def load_checkpoint(
    checkpoint: Checkpoint, rank: RankState, state: State, first_names: Collection[str]
) -> None:
    """Replace this rank's state, optimizers and buffers. If this raises Damaged, they are part old and part new.

    `first_names` are the tensors that the algorithm's `init` makes.
    """
    new = set(first_names) - set(checkpoint.manifest["first_state"])
    if new or any(checkpoint.manifest[part] != form for part, form in _describe_model(rank).items()):
        what = f"the algorithm's state {min(new)} is new" if new else "the model's tensors have changed"
        raise InputError(f"{checkpoint.path} does not fit this run: {what}. Undo that, or use --overwrite.")
    for kind, lead in (("clients", [len(rank.clients)]), ("shared", [])):
        tensors: dict[str, Tensor] = getattr(state, kind)
        # New tensors, since those of `init` may share memory with each other, or between their rows.
        devices = {name: tensor.device for name, tensor in tensors.items()}
        tensors.clear()
        for name, form in checkpoint.manifest["state"][kind].items():
            dtype, device = getattr(torch, form["dtype"]), devices.get(name, rank.network.device)
            tensors[name] = torch.empty(lead + form["shape"], dtype=dtype, device=device)
    for name, rows in rank.optimizer_state.items():
        rank.optimizer_state[name] = rows.new_empty(len(rows), checkpoint.manifest["optimizer"][name])
    frozen = checkpoint.manifest.get("frozen")
    _fill(_shared_views(rank, state, with_constants=not frozen), checkpoint.read(SHARED))
    if frozen and checksum(constants := rank.network.constants()) != frozen["sha256"]:
        _fill(constants, read_frozen(checkpoint))
    for file, clients in checkpoint.files_of(rank.clients).items():
        stored = checkpoint.read(file)
        for client in clients:
            _fill(_client_views(rank, state, client), stored)


def save_checkpoint(
    out: Path, round: int, rank: RankState, state: State, about: Mapping[str, Any], more: Mapping[str, Tensor]
) -> None:
    """Every rank writes its own clients, and rank 0 the shared tensors with `more`. One rename then makes it real."""
    world, final = rank.world, folder.checkpoint_path(out, round)
    forms, draft = _describe_state(state), folder.draft_of(final)
    if world.is_first:
        with folder.writing(final):
            draft.parent.mkdir(exist_ok=True)
            draft.mkdir()
    names, all_forms = zip(*world.gather([draft.name, forms]), strict=True)
    for kind in forms:
        for name in sorted({name for theirs in all_forms for name in theirs[kind]}):
            if any(theirs[kind].get(name) != forms[kind].get(name) for theirs in all_forms):
                raise InputError(
                    f"algorithm: state.{kind}[{name!r}] cannot be saved, since its shape or type is not the same "
                    "for all clients. Make it in `init`, with one form for all."
                )
    draft = draft.with_name(names[0])
    constants = rank.network.constants() if world.is_first else {}
    frozen = constants if sum(tensor.nbytes for tensor in constants.values()) >= LARGE else {}
    with folder.writing(final):
        written = _write_files(draft, rank, state, more, frozen)
        about = {**about, "frozen": keep_frozen(out, frozen)} if frozen else about
    files = {name: file for of_rank in world.gather(written) for name, file in of_rank.items()}
    if world.is_first:
        form = _describe_model(rank) | {
            "complex": rank.network.complex_names(),
            "state": forms,
            "optimizer": {name: rows.shape[1] for name, rows in rank.optimizer_state.items()},
            "files": files,
        }
        commit(draft, final, {"round": round, **about, **form})


def _write_files(
    draft: Path, rank: RankState, state: State, more: Mapping[str, Tensor], frozen: Collection[str]
) -> dict[str, Any]:
    """`frozen` names the constants if they are stored elsewhere."""
    files = {}
    if rank.world.is_first:
        elsewhere = {BEST + key for key, name in rank.network.canonical_names().items() if name in frozen}
        shared = _shared_views(rank, state, with_constants=not frozen)
        shared |= {name: tensor for name, tensor in more.items() if name not in elsewhere}
        files[SHARED] = write_tensors(draft / SHARED, shared)
    sample = _client_views(rank, state, rank.clients[0])
    client_bytes = sum(view.nbytes + _HEADER_BYTES for view in sample.values())
    step = max(_FILE_BYTES // max(client_bytes, 1), 1)
    for first in range(0, len(rank.clients), step) if sample else ():
        clients = rank.clients[first : first + step]
        name = f"clients-{clients[0]}-{clients[-1]}.safetensors"
        views = {key: view for client in clients for key, view in _client_views(rank, state, client).items()}
        files[name] = write_tensors(draft / name, views) | {"clients": [clients[0], clients[-1]]}
    return files


def _named_parts(layout: Layout, prefix: str, tensor: Tensor) -> dict[str, Tensor]:
    """A model-sized vector is stored as its parameters, in their own shapes. Anything else is stored whole."""
    if tensor.shape != (layout.size,):
        return {prefix: tensor}
    return {f"{prefix}/{name}": part for name, part in layout.split(tensor).items()}


def _client_views(rank: RankState, state: State, client: int) -> dict[str, Tensor]:
    row, network = client - rank.clients.start, rank.network
    views: dict[str, Tensor] = {}
    for name, rows in state.clients.items():
        views |= _named_parts(network.layout, f"{client}/state/{name}", rows[row])
    for name, rows in rank.optimizer_state.items():
        if row < len(rows):  # where the samples are pooled, only the first client has one
            views |= _named_parts(network.layout, f"{client}/optimizer/{name}", rows[row])
    for kind, layout in network.buffer_layouts.items():
        views |= {
            f"{client}/buffers/{name}": part for name, part in layout.split(rank.buffers[kind][row]).items()
        }
    return views


def _shared_views(rank: RankState, state: State, with_constants: bool) -> dict[str, Tensor]:
    constants = rank.network.constants() if with_constants else {}
    views = {f"constants/{name}": tensor for name, tensor in constants.items()}
    # An algorithm may use fed.initial in any round, and a module from Python may start otherwise next time.
    views |= _named_parts(rank.network.layout, "initial", rank.network.initial)
    for name, tensor in state.shared.items():
        views |= _named_parts(rank.network.layout, f"state/{name}", tensor)
    return views


def _form(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}


def _describe_model(rank: RankState) -> dict[str, Any]:
    network = rank.network
    return {
        "parameters": [[name, list(shape)] for name, shape in network.layout.shapes.items()],
        "buffers": {name: _form(b) for name, b in network.named_buffers(network.initial_buffers).items()},
        "state_dict": network.canonical_names(),
    }


def _describe_state(state: State) -> dict[str, Any]:
    return {
        "clients": {name: _form(rows[0]) for name, rows in state.clients.items()},
        "shared": {name: _form(tensor) for name, tensor in state.shared.items()},
    }


def _fill(views: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    for name, view in views.items():
        if name not in stored or stored[name].shape != view.shape:
            raise InputError(
                f"the checkpoint's {name} does not fit this run's model. Undo that, or use --overwrite."
            )
        view.copy_(stored[name])
