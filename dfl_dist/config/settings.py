"""Hands a lower layer the few keys that it needs."""

from dataclasses import fields
from typing import Any, TypeVar

from dfl_dist.config.config import Config

_Settings = TypeVar("_Settings")


def select(config: Config, settings: type[_Settings]) -> _Settings:
    """Fill a dataclass with the built-in keys that its fields name. `part_keys` gets the data function's own."""
    values: dict[str, Any] = vars(config) | {"part_keys": config.keys_of("dataset")}
    names = [field.name for field in fields(settings)]  # type: ignore[arg-type]
    return settings(**{name: values[name] for name in names if name in values})
