"""Checks the tensors that an algorithm gives to a verb, and picks the active clients' rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from dfl_dist.errors import InputError


@dataclass(frozen=True)
class Rows:
    """A per-client tensor has a row for each hosted client. Some verbs also take one for each active client."""

    clients: range
    active: list[int]  # their rows
    entries: int  # of a model

    def term(self, name: str, value: Tensor) -> Sequence[Tensor]:
        if not isinstance(value, Tensor):
            raise InputError(f"algorithm: {name} must be a tensor, but is a {type(value).__name__}.")
        if name == "direction_sum" and not (value.dim() == 2 and value.is_floating_point()):
            raise InputError("algorithm: direction_sum must be a float tensor with a row for each client.")
        # A single vector is copied, since it may be a row of x, which training changes.
        return self.models(value.clone() if value.dim() == 1 else value, name)

    def models(self, x: Tensor, name: str = "x") -> Sequence[Tensor]:
        if x.dim() not in (1, 2) or x.shape[-1] != self.entries:
            raise InputError(
                f"algorithm: a model has {self.entries} entries, but {name} has shape {tuple(x.shape)}."
            )
        return [x] * len(self.active) if x.dim() == 1 else self.of_active(x, name)

    def clients_of(self, tensor: Tensor, name: str) -> np.ndarray:
        self.of_active(tensor, name)
        clients = np.array(self.clients)
        return clients if len(tensor) == len(clients) else clients[self.active]

    def of_active(self, tensor: Tensor, name: str) -> Sequence[Tensor]:
        if tensor.shape[:1] == (len(self.active),):
            return tensor.unbind()
        if tensor.shape[:1] == (len(self.clients),):
            return [tensor[row] for row in self.active]
        raise InputError(
            f"algorithm: {name} needs a row for each client, but has shape {tuple(tensor.shape)}. "
            "For a shared tensor t that is only read, give t.expand(len(fed.clients), -1)."
        )

    def require_mixable(self, tensor: Tensor) -> None:
        if not (tensor.is_floating_point() and tensor.shape[:1] == (len(self.clients),)):
            raise InputError(
                f"algorithm: gossip takes float tensors with a row for each of the {len(self.clients)} "
                f"clients, but got {tensor.dtype} of shape {tuple(tensor.shape)}."
            )
        if len(tensor) > 1 and not tensor.stride(0):
            raise InputError(
                "algorithm: gossip mixes in place, but got a tensor whose rows share their memory. "
                "Make it with fed.for_each_client, not with expand."
            )
