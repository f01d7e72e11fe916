"""Keys, flags and YAML files, users' own parts, and what identifies a run. Nothing here imports torch."""

from dfl_dist.config.config import Config

__all__ = ["Config"]
