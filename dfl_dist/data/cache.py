"""The folder in which all ranks and runs keep what is slow to make."""

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock


def cache_root() -> Path:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dfl_dist")
    return Path(os.path.expanduser(os.environ.get("DFL_DIST_CACHE") or usual)).absolute()


def name_for(key: Any) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


@contextmanager
def taking_turns(lock: Path) -> Iterator[None]:
    """The lock only spares work. Where there are no locks each process does it, and files still appear whole."""
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):
            lock.parent.mkdir(0o700, parents=True, exist_ok=True)  # the data may be private
            held.enter_context(FileLock(lock))
        yield


@contextmanager
def drafting(file: Path) -> Iterator[Any]:
    """A stream whose content becomes the file at the end, or is thrown away on an error."""
    draft = file.with_suffix(f".{secrets.token_hex(8)}.partial")
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def write_note(file: Path, value: Any) -> None:
    with drafting(file) as stream:
        stream.write(json.dumps([value, name_for(value)]).encode())


def read_note(file: Path) -> Any:
    """None if the file is missing or damaged."""
    with suppress(OSError, ValueError, TypeError):
        value, checksum = json.loads(file.read_bytes())
        return value if checksum == name_for(value) else None
    return None


def remembered(key: Any, compute: Callable[[], Any]) -> Any:
    """Plain data that depend on nothing but this key. One process computes them, and the others read them."""
    file = cache_root() / "fingerprints" / f"{name_for(key)}.json"
    if (value := read_note(file)) is None:
        with taking_turns(file.with_suffix(".lock")):
            if (value := read_note(file)) is None:
                value = compute()
                with suppress(OSError):
                    write_note(file, value)
    return value
