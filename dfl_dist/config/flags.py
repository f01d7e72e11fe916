"""Command lines and YAML files to keys."""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

import yaml

from dfl_dist.config import plugins
from dfl_dist.config.config import Config
from dfl_dist.config.keys import ALGORITHMS, Keys
from dfl_dist.config.names import canonical_names, declared_keys, in_full, meanings, named_parts
from dfl_dist.console import is_first_rank
from dfl_dist.errors import InputError

_KEY = "key:"  # marks the options that are keys
_KEY_FLAG: dict[str, Any] = {"nargs": "?", "const": True, "default": argparse.SUPPRESS}


class Parser(argparse.ArgumentParser):
    """A command's parser. Its errors are InputErrors, so that all bad input looks alike."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(prog=f"dfl-dist {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def print_help(self, file: Any = None) -> None:
        if is_first_rank():
            super().print_help(file)

    def add_keys(self, names: Iterable[str] | None = None) -> None:
        """Accept --config and every key. The help lists `names`, or else all keys."""
        self.add_argument("--config", metavar="FILE", help="a YAML file of keys; a flag overrides it")
        groups: dict[str, Any] = {}
        for name in Keys.model_fields if names is None else names:
            title, choices, default, description = describe_key(name)
            if title not in groups:
                groups[title] = self.add_argument_group(title)
            usage = {"metavar": "|".join(choices) or "VALUE", "help": f"{description} (default: {default})"}
            groups[title].add_argument(f"--{name}", dest=_KEY + name, **_KEY_FLAG, **usage)
        for name, uses in algorithms_keys().items() if names is None else ():
            text = "; ".join(
                f"for {owners}{meaning and ': '}{meaning} (default: {default})"
                for owners, default, meaning in uses
            )
            groups["Algorithm"].add_argument(
                f"--{name}", dest=_KEY + name, **_KEY_FLAG, metavar="VALUE", help=text
            )

    def parse_keys(self, argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
        """The command's own options, and the keys that flags give, users' own among them."""
        # A `--` before a flag was for torchrun, which passes it on.
        argv = [word for word, after in pairwise([*argv, "--"]) if word != "--" or not after.startswith("--")]
        # argparse takes an unknown flag that holds a space for a positional argument.
        for flag in dict.fromkeys(word.split("=")[0] for word in argv if re.match(r"--[A-Za-z_]", word)):
            (name,) = canonical_names({flag[2:]: None})
            with suppress(argparse.ArgumentError):  # the parser has this flag already
                self.add_argument(flag, dest=_KEY + name, **_KEY_FLAG, help=argparse.SUPPRESS)
        options = self.parse_args(argv)
        keys = {
            name.removeprefix(_KEY): value for name, value in vars(options).items() if name.startswith(_KEY)
        }
        return options, keys


def user_path(text: str) -> Path:
    """The type of a flag that takes a path. A shell leaves the ~ in --out=~/runs as it is."""
    return Path(text).expanduser()


def describe_key(name: str) -> tuple[str, tuple[str, ...], Any, str]:
    """A built-in key's group, choices (if it has a closed list), default and meaning."""
    field = Keys.model_fields[name]
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    assert isinstance(field.json_schema_extra, dict)
    return str(field.json_schema_extra["group"]), choices, field.default, str(field.description)


def algorithms_keys() -> dict[str, list[tuple[str, Any, str]]]:
    """The built-in algorithms' keyword arguments. Each use has the algorithms, the default and the meaning."""
    owners: dict[str, dict[tuple[Any, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for algorithm in ALGORITHMS:
        for name, key in plugins.built_in_keys(algorithm).items():
            owners[name][key.default, key.adapter.json_schema().get("description", "")].append(algorithm)
    return {name: [(", ".join(names), *use) for use, names in uses.items()] for name, uses in owners.items()}


def merged(stored: dict[str, Any], overrides: dict[str, Any]) -> Config:
    """A file's keys with `overrides` on top. A replaced part's keys go with it, unless the new one has them."""
    stored, overrides = canonical_names(stored), canonical_names(overrides)
    declared = declared_keys(named_parts(stored) | named_parts(overrides))
    replaced = {
        part for part, name in named_parts(stored).items() if named_parts(overrides).get(part, name) != name
    }
    try:
        of_file = declared_keys(named_parts(overrides) | named_parts(stored))
    except InputError:  # a part may be replaced because it has moved
        of_file, stored = (
            declared,
            {name: value for name, value in stored.items() if meanings(name, declared)},
        )
    # The file's names mean what they did with its own parts, and otherwise what they do now.
    keys = in_full({name: value for name, value in stored.items() if meanings(name, of_file)}, of_file)
    keys |= in_full({name: value for name, value in stored.items() if not meanings(name, of_file)}, declared)
    keys = {name: value for name, value in keys.items() if name in declared or not _is_of(name, replaced)}
    return Config.of(keys | in_full(overrides, declared))


def _is_of(name: str, parts: set[str]) -> bool:
    return name.rpartition(".")[0] in parts


class _Loader(yaml.SafeLoader):
    """Without YAML's silent surprises: the last of two equal keys, 010 as eight, and a name as a date."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_octal = node.tag.endswith(":int") and re.fullmatch(r"[-+]?0[0-9_]+", str(node.value))
        if isinstance(node, yaml.ScalarNode) and (is_octal or node.tag.endswith(":timestamp")):
            return node.value
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} stands twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(file: str | Path) -> dict[Any, Any]:
    """A YAML (or JSON) file that holds a mapping. An empty file is an empty mapping."""
    try:
        content = yaml.load(Path(file).expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{file}{line} is not valid YAML: {error.problem}. Write one `key: value` a line, with no tabs."
        ) from None
    except (yaml.YAMLError, ValueError, LookupError, RecursionError) as error:
        raise InputError(
            f"{file} is not valid YAML: {str(error).splitlines()[0]}. Save it as UTF-8."
        ) from None
    if not isinstance(content, dict | None):
        raise InputError(f"{file} must hold one `key: value` a line, with a space after each colon.")
    return content or {}
