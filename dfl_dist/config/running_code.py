"""What tells one piece of a user's running code from another: its instructions, and the values that it reads.

A description is the same in every process. A notebook's code is in no file, and a file may change after its import.
"""

import dis
import hashlib
import logging
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_OURS = Path(__file__).parent.parent
_RECORDING = ("append", "extend", "add", "update")


@cache
def is_users(file: Path) -> bool:
    """Whether a source file is the user's own, and not an installed library's."""
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return not (installed or file.is_relative_to(sysconfig.get_path("stdlib")) or file.is_relative_to(_OURS))


def file_of(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file) if file else None


def is_users_code(value: Any) -> bool:
    module = str(getattr(value, "__module__", "builtins"))
    file = file_of(module)
    return module == "__main__" or (is_users(file) if file else module not in sys.builtin_module_names)


def is_module(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.nn.Module)


class CodeDescriber:
    """Describes values, and notes the modules that their code lies in or imports.

    A model's constructor may read the seed, so with `constructors` false the globals that they read are left out.
    """

    def __init__(self, constructors: bool = True) -> None:
        self.modules: set[str] = set()
        self._constructors = constructors
        self._seen: dict[int, tuple[int, Any]] = {}  # the value is kept, so that its id is not reused

    def of(self, value: Any) -> object:
        torch: Any = sys.modules.get("torch")
        if isinstance(value, int | float | complex | str | bytes | np.generic | None):
            return value
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return value.__name__
        if isinstance(value, logging.Logger) or (
            torch and isinstance(value, torch.device | torch.nn.Parameter)
        ):
            return None  # a device differs by rank, and a weight is no setting
        if torch and isinstance(value, torch.Tensor):
            raw = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8)
            return str(value.dtype), tuple(value.shape), self.of(raw.numpy())
        if isinstance(value, np.ndarray) and value.dtype != object:
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, set | frozenset):
            return sorted(repr(self.of(member)) for member in value)
        if isinstance(value, tuple):
            return list(map(self.of, value))
        if id(value) in self._seen:
            return "again", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return list(map(self.of, self._members(value)))

    def _members(self, value: Any) -> list[Any]:
        if isinstance(value, type | FunctionType):
            if not is_users_code(value):
                return [value.__qualname__, vars(value).get("__wrapped__")]
            self.modules.add(value.__module__ or "")  # None, for a function that exec has made
        if isinstance(value, FunctionType):
            reads = self._constructors or value.__name__ != "__init__"
            read = [held for held in _values_read(value) if reads or callable(held)]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *read]
        if isinstance(value, CodeType):
            self.modules |= {
                step.argval for step in dis.get_instructions(value) if step.opname == "IMPORT_NAME"
            }
            return [value.co_code, value.co_names, value.co_consts]
        if isinstance(value, type):
            members = (
                m for m in vars(value).items() if callable(m[1]) or not m[0].startswith(("__", "_abc_"))
            )
            return [value.__name__, *value.__bases__, *members]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, MethodType | staticmethod | classmethod):
            return [value.__func__, getattr(value, "__self__", None)]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, Mapping | list | np.ndarray):
            return list(value.items() if isinstance(value, Mapping) else value)
        return [type(value), _state_of(value)]


def _state_of(value: Any) -> Any:
    if is_module(value):
        if next(value.parameters(), None) is not None:
            return None  # a model has checksums of its own
        options = {name: held for name, held in vars(value).items() if name[0] != "_" and name != "training"}
        return options, value._buffers, value._modules
    if not getattr(value, "__dict__", None):
        return re.sub(r" at 0x\w+", "", repr(value))
    # A library's object, such as a writer of logs, holds much that changes from process to process.
    return vars(value) if is_users_code(type(value)) or type(value).__name__.endswith("Namespace") else None


def _values_read(function: FunctionType) -> list[Any]:
    """Its closure and the globals that it names, but for the lists and counts that it only keeps records in."""
    steps = list(_instructions(function.__code__))
    records = {step.argval for step, after in pairwise(steps) if after.argval in _RECORDING}
    records |= {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    held = {s.argval: function.__globals__.get(s.argval) for s in steps if s.opname == "LOAD_GLOBAL"}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is still empty
            held[name] = cell.cell_contents
    uses: dict[str, list[Any]] = {name: [] for name in held if name not in records}
    for step, after in pairwise(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and step.argval in uses:
            uses[step.argval].append(after.argval if after.opname in ("LOAD_ATTR", "LOAD_CONST") else ...)
    return [_entries(held[name], names) for name, names in uses.items()]


def _entries(value: Any, names: list[Any]) -> Any:
    """Of an `args` or a dict, only the entries that are read count, so that `args.rounds` may be raised."""
    own = (
        value
        if isinstance(value, dict)
        else {}
        if isinstance(value, ModuleType | type)
        else getattr(value, "__dict__", {})
    )
    return [own[name] for name in names] if names and set(names) <= own.keys() else value


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
