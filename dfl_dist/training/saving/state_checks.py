"""What an algorithm's state must be before it is trusted, or saved."""

from torch import Tensor

from dfl_dist.algorithms.base import Algorithm
from dfl_dist.errors import InputError
from dfl_dist.federation.rank_state import RankState
from dfl_dist.federation.state import State
from dfl_dist.store.checkpoint import can_be_saved


def check_form(state: State, algorithm: Algorithm, rank: RankState) -> None:
    """Refuse a state that a checkpoint could not give back."""
    if not isinstance(state, State):
        raise InputError(f"algorithm: init must return a dfl_dist.State, not a {type(state).__name__}.")
    for name, value in [*state.clients.items(), *state.shared.items()]:
        if not isinstance(name, str) or "/" in name:
            raise InputError(f"algorithm: the state's name {name!r} must be text without a slash. Rename it.")
        if not isinstance(value, Tensor):
            raise InputError(f"algorithm: state {name!r} is a {type(value).__name__}. Make it a tensor.")
        if not can_be_saved(value):
            raise InputError(
                f"algorithm: state {name!r} ({value.dtype}, {value.layout}) cannot be saved. "
                "Make it a dense tensor of real numbers."
            )
    for name, rows in state.clients.items():
        if rows.shape[:1] != (len(rank.clients),):
            raise InputError(f"algorithm: state.clients[{name!r}] needs a row for each of fed.clients.")
    models = {name: rows[0] for name, rows in state.clients.items()} | state.shared
    for model, among in ((algorithm.client_model, models), (algorithm.mean_model, state.shared)):
        if model is not None and (model not in among or among[model].shape != (rank.network.layout.size,)):
            raise InputError(f"algorithm: its state needs a model named {model!r}, made from fed.initial.")


def find_divergence(state: State, algorithm: Algorithm, rank: RankState) -> str | None:
    """The same answer on every rank. Training checks the clients; this catches what was broken afterwards."""
    found = []
    models = (algorithm.client_model, algorithm.mean_model, "a buffer")
    for name, rows in [*state.clients.items(), ("a buffer", rank.buffers["floats"])]:
        if broken := [row for row in _broken_rows(rows, name in models) if rank.honest[rank.clients[row]]]:
            found.append(f"{name} of client {rank.clients[broken[0]]}")
    for name, value in state.shared.items():
        if _broken_rows(value[None], name in models):
            found.append(f"{name} of the server")
    first = rank.world.first_of_all(found[0] if found else None)
    return first and f"{first} is no longer finite"


def _broken_rows(rows: Tensor, is_model: bool) -> list[int]:
    """Other state than a model may hold an infinity, such as a best loss so far."""
    if not (rows.is_floating_point() and rows.numel()):
        return []
    flat = rows.reshape(len(rows), -1)
    low, high = flat.amin(dim=1), flat.amax(dim=1)  # both pass a NaN on, and need no copy of the rows
    broken = ~(low.isfinite() & high.isfinite()) if is_model else high.isnan()
    return broken.nonzero()[:, 0].tolist()
