"""A checksum of a user's own code: what is running, and the files that it imports."""

import ast
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dfl_dist.config.running_code import CodeDescriber, file_of, is_users


def code_checksum(parts: Iterable[Any], constructors: bool = True) -> str:
    """It changes with the code behind these values and with the settings that it reads, but not with comments."""
    describer = CodeDescriber(constructors)
    running = [describer.of(part) for part in parts]
    files: dict[Path, str] = {}
    # A script or a notebook is edited all the time, so there only what the part uses counts.
    for name in describer.modules - {"__main__", ""}:
        _read_with_imports(file_of(name) or _locate(name), files)
    return hashlib.sha256(repr([running, sorted(files.values())]).encode()).hexdigest()


def _read_with_imports(file: Path | None, files: dict[Path, str]) -> None:
    """Adds the text of a user's file to `files`, and of those that it imports, each without comments."""
    if file and file not in files and file.suffix == ".py" and is_users(file):
        with suppress(OSError, SyntaxError):
            files[file], statements = _parsed(file.read_bytes())
            for imported in _imports(statements, file):
                _read_with_imports(imported, files)


@lru_cache(maxsize=256)  # a sweep asks again for each of its points
def _parsed(source: bytes) -> tuple[str, list[ast.Import | ast.ImportFrom]]:
    tree = ast.parse(source)
    return ast.unparse(tree), [
        node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)
    ]


def _imports(statements: list[ast.Import | ast.ImportFrom], file: Path) -> Iterator[Path | None]:
    for node in statements:
        if isinstance(node, ast.Import):
            yield from (_locate(alias.name) for alias in node.names)
        else:
            package = file.parents[node.level - 1] if node.level else None
            for name in ("", *(alias.name for alias in node.names)):
                yield _locate(f"{node.module or ''}.{name}".strip("."), package)


def _locate(name: str, package: Path | None = None) -> Path | None:
    """The file of a dotted name, found without importing anything."""
    words = name.split(".")
    folders = [package] if package else []
    if not package:
        with suppress(ImportError, ValueError):
            if spec := find_spec(words.pop(0)):
                if not words and spec.has_location:
                    return Path(str(spec.origin))
                folders = list(map(Path, spec.submodule_search_locations or ()))
    paths = [folder.joinpath(*words) for folder in folders]
    candidates = (
        file for path in paths for file in (path / "__init__.py", path.with_name(f"{path.name}.py"))
    )
    return next(filter(Path.is_file, candidates), None)
