"""What the doctor has found, on the terminal and in doctor.json."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dfl_dist.console import is_first_rank

log = logging.getLogger(__name__)

Status = Literal["ok", "skipped", "failed"]
SEVERITY: tuple[Status, ...] = ("ok", "skipped", "failed")


class Finding(NamedTuple):
    """The outcome of one check. Unless it is ok, `text` gives the cause and the cure."""

    status: Status
    text: str
    figures: dict[str, Any] | None = None


class Findings(logging.Filter):
    """All findings so far. Each is written at once, so that a crash or a hang leaves those before it.

    As a filter of the log, it keeps the package's warnings, and lets each through once.
    """

    def __init__(self, file: Path, redact: Callable[[str], str]) -> None:
        super().__init__()
        self.file, self._redact = file, redact
        self.context: dict[str, Any] = {}
        self.failed: list[str] = []
        self._checks: list[dict[str, Any]] = []
        self._warnings: list[str] = []
        self._unwritten: OSError | None = None

    def add(self, part: str, finding: Finding) -> None:
        status, text, figures = finding
        log.info("%-8s %-26s %s", status.upper() if status == "failed" else status, part, text)
        self.failed += [part] if status == "failed" else []
        self._checks.append({"part": part, "status": status, "text": self._redact(text), **(figures or {})})
        self._write("unfinished")

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return record.name == log.name
        if (text := self._redact(record.getMessage())) in self._warnings:
            return False
        self._warnings.append(text)
        return True

    def close(self) -> None:
        self._write("failed" if self.failed else "ok")
        if error := self._unwritten:
            cure = "Run the doctor from a folder that you can write to"
            self.add(self.file.name, Finding("failed", f"it cannot be written ({error.strerror}). {cure}"))
        verdict = f"FAILED: {'; '.join(self.failed)}" if self.failed else "No check has failed"
        log.info("%s.%s", verdict, "" if error else f" The report is in {self.file}")

    def _write(self, status: str) -> None:
        if is_first_rank():
            report = {"status": status, **self.context, "checks": self._checks, "warnings": self._warnings}
            try:
                self.file.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
                self._unwritten = None
            except OSError as error:  # the checks go on, since the other ranks wait for this one
                self._unwritten = error
