"""The built-in keys as a run uses them, with a type for each."""

from dataclasses import fields
from typing import Any, TypeVar

from dfl_dist.config.config import Config
from dfl_dist.config.identity import later_defaults
from dfl_dist.config.keys import Keys

_Settings = TypeVar("_Settings")


class ResolvedConfig(Keys):
    """A run's built-in keys, once the algorithm and the data have filled in those that were left to them.

    `public` is the same run as users see it. There, a key of their own hides a built-in one of its name.
    """

    public: Config
    clients: int
    Q: int
    rho: float
    momentum: float
    local_epochs: int
    participation: float
    server_lr: float
    density: float

    @classmethod
    def of(cls, config: Config) -> "ResolvedConfig":
        return cls.model_construct(public=config, **_built_in_values(config))

    @property
    def drawn_count(self) -> int:
        """How many clients a server draws each round."""
        return max(1, round(self.participation * self.clients))


def select(config: Config, settings: type[_Settings]) -> _Settings:
    """Fill a dataclass with the built-in keys that its fields name. `part_keys` gets the parts' own keys."""
    values = _built_in_values(config) | {"part_keys": config.model_extra}
    names = [field.name for field in fields(settings)]  # type: ignore[arg-type]
    return settings(**{name: values[name] for name in names if name in values})


def _built_in_values(config: Config) -> dict[str, Any]:
    return later_defaults(config.algorithm) | vars(config)
