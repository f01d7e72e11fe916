"""One frozen, validated Config, whether its keys come from Python, flags, YAML or a W&B agent."""

import ast
import json
import os
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from typing import Annotated, Any, Literal, cast, get_args, get_origin

import numpy as np
import yaml
from pydantic import PydanticUserError, ValidationError

from dfl_dist.config import objects, plugins
from dfl_dist.config.keys import BUILT_IN, FIRST_KEYS, FROM_PYTHON, MESSAGE_PARTS, Keys
from dfl_dist.errors import InputError, did_you_mean

_COMMAND_FLAGS = ("config", "slurm", "wait", "help")
_NONE_WORDS = ("none", "null", "~", "")
_FINETUNE_WORD = re.compile(r"(?<![^,\s])(all|head|lora([-_]b)?)(?![^,\s])", re.IGNORECASE)


class Config(Keys):
    """All keys of a run, as keyword arguments. Bad keys and values raise InputError.

    A part such as `algorithm` or `loss` may be the class or the function itself. The Config then holds a name for it.
    """

    def __init__(self, /, **keys: Any) -> None:
        given = objects.with_references(canonical_names(keys))
        later = {name.lower(): value for name, value in given.items() if name.lower() in MESSAGE_PARTS}
        declared = declared_keys(_checked(given.keys() & FIRST_KEYS, given).model_dump() | later)
        part_keys = {name: given.pop(name) for name in declared if name in given}
        given = canonical_names(given, Keys.model_fields)
        for name in sorted(given.keys() - Keys.model_fields.keys()):
            owners = [each for each in BUILT_IN["algorithm"] if name in plugins.built_in_keys(each)]
            hint = did_you_mean(name, [*Keys.model_fields, *declared])
            hint = f" It belongs to algorithm={' or '.join(owners)}." if owners else hint
            raise InputError(f"there is no key {name}.{hint or ' `dfl-dist train --help` lists the keys.'}")
        built_in = _checked(given, given)
        super().__init__(**built_in.model_dump(exclude_unset=True))
        # A part's key hides a built-in one of its name, so that programs from before that one keep working.
        for name in declared.keys() & Keys.model_fields.keys():
            del self.__dict__[name]
        values = _part_values(built_in, declared, part_keys)
        cast(dict, self.model_extra).update(values)
        self.model_fields_set.update(values)

    def to_dict(self) -> dict[str, Any]:
        """The keys, with those of users' parts. One from after version 0.1.0 is left out while at its default."""
        built_in = {
            n: v for n, v in vars(self).items() if n in FIRST_KEYS or v != Keys.model_fields[n].default
        }
        return deepcopy(built_in | cast(dict, self.model_extra))

    def replace(self, /, **keys: Any) -> "Config":
        """A copy with some keys changed. Keys of a user's part that is replaced go with it."""
        keys, kept = objects.with_references(canonical_names(keys)), self.to_dict()
        replaced = {
            part for part in plugins.POSITIONAL_ARGUMENTS if part in keys and keys[part] != kept.get(part)
        }
        leaving = {name for name, key in declared_keys(kept).items() if key.part in replaced}
        return Config(**{name: value for name, value in kept.items() if name not in leaving} | keys)


def canonical_names(keys: Mapping[Any, Any], known: Iterable[str] = FIRST_KEYS) -> dict[str, Any]:
    """Spell keys as we do: `batch-size` is `batch_size`, and `q` is `Q`."""
    spellings = {name.lower(): name for name in known}
    result: dict[str, Any] = {}
    for name, value in keys.items():
        name = str(name).strip().replace("-", "_")
        name = spellings.get(name.lower(), name)
        if name in result:
            raise InputError(f"{name} is given twice, in two spellings. Keep one.")
        result[name] = value
    return result


def declared_keys(keys: Mapping[str, Any]) -> dict[str, plugins.PartKey]:
    """The keys that the run's parts declare as arguments. A user's part comes first."""
    declared: dict[str, plugins.PartKey] = {}
    for part in (parts := plugins.users_parts(keys)):
        for name, key in plugins.part_keys(part, keys[part]).items():
            (spelt,) = canonical_names({name: None})
            if name in declared or spelt in (*_COMMAND_FLAGS, *FIRST_KEYS, *parts) or hasattr(Config, name):
                owner = f"a key of the {declared[name].part}" if name in declared else "a name of dfl_dist"
                raise InputError(
                    f"{part}: the argument {name} of {keys[part]} clashes with {owner}. Rename it."
                )
            declared[name] = key
    algorithm = _tidy("algorithm", keys.get("algorithm", Keys.model_fields["algorithm"].default))
    return (plugins.built_in_keys(algorithm) if algorithm in BUILT_IN["algorithm"] else {}) | declared


def _accepts_none(annotation: Any) -> bool:
    return annotation is Any or type(None) in get_args(annotation)


def _plain(value: Any, annotation: Any) -> Any:
    """A value as plain Python, with None as a W&B agent or a shell writes it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str) and value.strip().lower() in _NONE_WORDS and _accepts_none(annotation):
        return None
    return value


def _tidy(name: str, value: Any) -> Any:
    annotation = Keys.model_fields[name].annotation
    value = _plain(value, annotation)
    choices = get_args(annotation) if get_origin(annotation) is Literal else BUILT_IN.get(name, ())
    if choices and (value is None or isinstance(value, str)):
        squeezed = re.sub(r"[-_\s]", "", str(value).lower())
        return next((choice for choice in choices if choice.replace("-", "") == squeezed), value)
    if name == "finetune" and isinstance(value, list):
        return [_tidy(name, each) if isinstance(each, str) else each for each in value]
    if name == "finetune" and isinstance(value, str):  # its patterns keep their case
        value = _FINETUNE_WORD.sub(lambda word: word[0].lower().replace("_", "-"), value)
    if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
        raise InputError(f"{name} needs a value, such as --{name}=..., but got {value}.")
    if isinstance(value, str) and "\0" in value:
        raise InputError(f"{name} holds a NUL character. Take it out.")
    if name in ("model", "dataset", "topology") and not isinstance(value, str | int | float | None):
        raise InputError(f"{name} takes a name or a path. Give an object as train(config, {name}=...).")
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d+", value) and "int" in str(annotation):
        return float(value)  # 1e3 rounds
    return value


def _explain(problem: Any, name: str | None = None) -> str:
    demand = problem["msg"].replace("Input should", "must", 1).split(", unable to")[0]
    demand = re.sub(r"\d{11,}", lambda digits: f"{float(digits[0]):g}", demand)
    return f"{name or problem['loc'][0]} {demand}, but is {reprlib.repr(problem['input'])}"


def _checked(names: Collection[str], given: Mapping[str, Any]) -> Keys:
    try:
        keys = Keys(**{name: _tidy(name, given[name]) for name in Keys.model_fields if name in names})
    except ValidationError as error:
        raise InputError("; ".join(_explain(problem) for problem in error.errors())) from None
    for name, choices in BUILT_IN.items():
        value = getattr(keys, name)
        is_file = name in ("dataset", "topology")  # whoever reads the file reports its faults
        is_file |= name == "model" and ("/" in value or os.path.isdir(value)) and not value.endswith(".py")
        is_object = name == "model" and value == FROM_PYTHON
        if not (value in choices or is_file or is_object or plugins.is_reference(value)):
            raise InputError(
                f"{name} must be one of {', '.join(choices)}, or module:name, but is {value!r}."
                + f" A pretrained model is {plugins.HUB}ORG/NAME, or a folder." * (name == "model")
                + did_you_mean(value, choices)
            )
    if keys.transport == "subgroup" and keys.mgs == "sharded":
        raise InputError("mgs=sharded needs transport=p2p. With subgroup, use mgs=stepwise or mgs=fused.")
    return keys


def _part_values(
    keys: Keys, declared: Mapping[str, plugins.PartKey], given: Mapping[str, Any]
) -> dict[str, Any]:
    values = {}
    for name, key in declared.items():
        if name in given:
            values[name] = _part_value(name, key, given[name])
        elif key.required:
            raise InputError(f"{getattr(keys, key.part)} needs the key {name}. Give it as --{name}=...")
        elif _is_storable(key.default) and plugins.is_reference(getattr(keys, key.part)):
            values[name] = key.default
    return values


def _part_value(name: str, key: plugins.PartKey, value: Any) -> Any:
    takes_text = key.annotation is str or str in get_args(key.annotation)
    value = _plain(value, Any if key.default is None else key.annotation)
    if (
        isinstance(value, str)
        and (value.startswith(("[", "{", "(")) or key.annotation is Any)
        and not takes_text
    ):
        value = _read_text(value)
    if key.is_default(value):  # which need not fit its annotation, as in `mu: float = None`
        return key.default
    bare = get_args(key.annotation)[0] if get_origin(key.annotation) is Annotated else key.annotation
    if isinstance(value, bool) and bare in (int, float):
        raise InputError(f"{name} needs a value, such as --{name}=..., but got {value}.")
    try:
        value = key.adapter.validate_python(value)
        if key.annotation is not Any and (isinstance(value, Enum) or not _is_storable(value)):
            value = key.adapter.dump_python(value, mode="json")  # a Path, for one
    except ValidationError as error:
        raise InputError(_explain(error.errors()[0], name)) from None
    except (PydanticUserError, ValueError):
        raise InputError(f"{name} cannot be read as {key.annotation}: it is {value!r}.") from None
    if not _is_storable(value):
        raise InputError(f"{name} must be a number, text, a boolean, None, or a list of them, not {value!r}.")
    return value


def _read_text(text: str) -> Any:
    """A value as a W&B agent writes it, in Python, or else as a person does, in YAML."""
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    with suppress(yaml.YAMLError):
        if text.startswith(("[", "{")) or text.lower() in ("true", "false"):
            return yaml.safe_load(text)
    return text


def _is_storable(value: Any) -> bool:
    """Whether config.yaml and summary.json can hold a value."""
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True
