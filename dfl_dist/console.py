"""Writes log lines to the terminal and to the run's log file, once however many ranks there are."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

from dfl_dist.errors import EXIT_CODES, InputError

log = logging.getLogger("dfl_dist")


class _Console(Console):
    def __init__(self, stderr: bool = False) -> None:
        # Markup is off, because users' names and paths pass through here.
        super().__init__(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)

    def on_broken_pipe(self) -> None:
        """Go on in silence, where rich would exit. Ctrl-C ends `tee` too, and the run has yet to save."""
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())


console, _errors = _Console(), _Console(stderr=True)


class _Terminal(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.muted = not is_first_rank()
        self.history: list[logging.LogRecord] | None = []  # what was said before there was a log file

    def emit(self, record: logging.LogRecord) -> None:
        if self.history is not None:
            self.history.append(record)
        if self.muted:
            return
        with suppress(OSError):  # a closed terminal must not end a run
            if record.levelno >= logging.WARNING:
                style = "yellow" if record.levelno == logging.WARNING else "red"
                _errors.print(f"{record.levelname.lower()}: {record.getMessage()}", style=style)
            else:
                console.print(record.getMessage())


def is_first_rank() -> bool:
    """As far as can be told before the ranks have met."""
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def _terminal() -> _Terminal | None:
    return next((handler for handler in log.handlers if isinstance(handler, _Terminal)), None)


@contextmanager
def showing_log() -> Iterator[None]:
    """Show the package's log on rank 0's terminal. May be nested."""
    if _terminal():
        yield
        return
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        # A name that the locale cannot spell must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = _Terminal()
    log.setLevel(log.level or logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


def mute(muted: bool) -> None:
    if terminal := _terminal():
        terminal.muted = muted


@contextmanager
def logging_to(file: Path) -> Iterator[None]:
    """Append the log to a file, beginning with what has been said so far."""
    handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    handler.handleError = lambda record: None  # type: ignore[method-assign]  # a full disk is reported once
    if terminal := _terminal():
        for record in terminal.history or []:
            handler.handle(record)
        terminal.history = None
    log.addHandler(handler)
    try:
        yield
    except Exception as error:
        handler.handle(log.makeRecord(log.name, logging.ERROR, "", 0, "%s", (error,), None))
        raise
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()


def show_error(error: BaseException) -> int:
    """Print an error that every rank holds once, and one that is this rank's alone here. Returns its exit code."""
    terminal = _terminal()
    if not (terminal and terminal.muted) or getattr(error, "private", False):
        _errors.print(f"error: {error}", style="red")
    return EXIT_CODES["bad input" if isinstance(error, InputError) else "failed"]


@contextmanager
def without_warnings() -> Iterator[None]:
    """For repeating what a run has done, which has given its warnings already."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
