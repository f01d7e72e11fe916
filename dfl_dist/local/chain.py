"""Where the doctor finds these two."""

from dfl_dist.local.layers import Malfunction, Unsuitable

__all__ = ["Malfunction", "Unsuitable"]
