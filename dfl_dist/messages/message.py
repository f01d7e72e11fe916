"""A tensor that an algorithm sends, with what it is. Nothing here imports torch."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Message:
    """Tells `fed.gossip`, `fed.exchange` or `fed.mean` what a per-client tensor holds."""

    rows: "Tensor"
    _: KW_ONLY
    # What all clients know a row to be before round 1. CHOCO's estimates start there, or else at zero.
    initial: "Tensor | None" = None
    # Buffers are never falsified or compressed, since a variance must stay positive.
    is_buffers: bool = False
