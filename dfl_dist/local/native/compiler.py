"""Compiling a model's source into a shared library, through a cache that many processes and hosts may share."""

import ctypes
import hashlib
import logging
import os
import platform
import secrets
import shlex
import shutil
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from dfl_dist.data.cache import cache_root
from dfl_dist.local.layers import Unsuitable

log = logging.getLogger(__name__)

HEADERS = Path(__file__).with_name("cpp")
FLAGS = (
    *("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp-simd"),
    *("-fno-exceptions", "-fvisibility=hidden", "-fPIC", "-pthread", "-pipe"),
)
_LOCK_SECONDS = 120  # a process that was stopped while it compiled must not hold the others up for ever


def load_library(source: str) -> ctypes.CDLL:
    """The compiled source, from the cache if it is there and whole. Raises Unsuitable with the cure."""
    command = compiler_command()
    # The compiler's own macros name its version and each CPU feature that the flags turn on.
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", "-"], "").splitlines())
    headers = [header.read_text(encoding="utf-8") for header in sorted(HEADERS.glob("*.hpp"))]
    key = hashlib.sha256(repr([source, headers, command, macros, platform.libc_ver()]).encode())
    folder = cache_folder()
    file = folder / f"{key.hexdigest()[:32]}.so"
    try:
        if not _is_whole(file):
            _build(command, source, file)
        return ctypes.CDLL(str(file))
    except OSError as error:
        raise Unsuitable(
            f"its cache {folder} cannot be used ({error.strerror or error}). Set DFL_DIST_CACHE to another folder"
        ) from None


def cache_folder() -> Path:
    return cache_root() / "native"


def compiler_command() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    compiler = next(filter(None, map(shutil.which, named[:1] or ["c++", "g++", "clang++"])), None)
    if compiler is None:
        missing = (
            f"CXX names {named[0]}, which is not there" if named else "there is no C++ compiler on the PATH"
        )
        raise Unsuitable(f"{missing}. Install g++ or clang++, or name one in CXX")
    this_cpu = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    return [compiler, *named[1:], *FLAGS, *(os.environ.get("DFL_DIST_CXXFLAGS") or this_cpu).split()]


def _run(command: list[str], source: str) -> str:
    done = subprocess.run(command, input=source, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit code {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise Unsuitable(f"{command[0]} failed ({cause.strip()[-300:]}). Check CXX and DFL_DIST_CXXFLAGS")
    return done.stdout


def _build(command: list[str], source: str, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft, start = file.with_suffix(f".{secrets.token_hex(8)}.partial"), time.monotonic()
    with ExitStack() as held:
        draft.touch()  # so that a folder that cannot be written is not blamed on the compiler
        held.callback(draft.unlink, missing_ok=True)
        log.info("compiling the native step for this model and CPU")
        # The lock only spares work: without it each process compiles, and each rename is atomic.
        with suppress(OSError, NotImplementedError):
            held.enter_context(FileLock(file.with_suffix(".lock"), timeout=_LOCK_SECONDS))
        if not _is_whole(file):
            _run([*command, "-shared", f"-I{HEADERS}", "-x", "c++", "-", "-o", str(draft)], source)
            library = draft.read_bytes()
            draft.write_bytes(library + _seal(library, file))  # the loader ignores what follows a library
            draft.replace(file)
    log.info("compiled in %.1f s, and kept in %s", time.monotonic() - start, file.parent)


def _seal(library: bytes, file: Path) -> bytes:
    return hashlib.sha256(library + file.name.encode()).digest()


def _is_whole(file: Path) -> bool:
    """Loading a damaged library could crash the process, or compute wrong numbers."""
    try:
        content = file.read_bytes()
    except OSError:
        return False
    return content[-32:] == _seal(content[:-32], file)
