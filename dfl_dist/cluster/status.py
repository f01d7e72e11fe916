"""Finds out how far each point of a sweep has come, from its folder and from Slurm's queue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dfl_dist import algorithms
from dfl_dist.cluster.points import Point
from dfl_dist.cluster.queue import job_states, recorded_job
from dfl_dist.config.identity import hash_of, recorded_hashes
from dfl_dist.errors import EXIT_CODES
from dfl_dist.report.runs import scored_line
from dfl_dist.store.folder import is_live, read_metrics, read_summary


@dataclass(frozen=True)
class Status:
    """The progress of one point: its state, its last round, the metrics that score it, and its Slurm job's id."""

    point: Point
    state: str  # new, queued, running, unfinished, finished, diverged, failed, killed, or other keys
    round: int
    metrics: dict[str, Any]
    job: str | None
    headline: str | None = None  # None until it has started
    best_round: int | None = None

    @property
    def busy(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def due(self) -> bool:
        """Whether to start it. A diverged run would only diverge again."""
        return not self.busy and (self.point.config.overwrite or self.state not in ("finished", "diverged"))


def read_statuses(points: Sequence[Point]) -> list[Status]:
    jobs = [recorded_job(point.out) for point in points]
    held = job_states(jobs)  # Ask Slurm first, since a job that has left the queue has written its result.
    return [_status(point, job, held.get(job or "")) for point, job in zip(points, jobs, strict=True)]


def _status(point: Point, job: str | None, job_state: str | None) -> Status:
    live = is_live(point.out)
    summary = read_summary(point.out) or {}
    state, done = summary.get("status", "new"), summary.get("round", 0)
    is_short = done < point.config.rounds and not summary.get("out_of_patience")
    if live or job_state:
        state = "running" if live or job_state == "RUNNING" else "queued"
        done = max([done, *(line["round"] for line in read_metrics(point.out)[-1:])])
    elif summary and _has_other_keys(point, summary):
        state = "other keys"
    elif state == "running":
        state = "killed"
    elif state == "interrupted" or (state == "finished" and is_short):
        state = "unfinished"
    best = summary.get("best_round")
    metrics = scored_line(summary.get("metrics") or {}, read_metrics(point.out) if best else [], best)
    headline = summary.get("headline")
    return Status(point, state, done, metrics, job, headline, best)


def _has_other_keys(point: Point, summary: dict[str, Any]) -> bool:
    return hash_of(algorithms.resolve(point.config).in_full()) not in recorded_hashes(summary)


def exit_code(statuses: Sequence[Status]) -> int:
    """The exit code for points that have stopped. The worst outcome among them decides it."""
    states = {status.state for status in statuses}
    # A point that is still new has failed before it could write to its folder.
    if states & {"failed", "killed", "new", "other keys"}:
        return EXIT_CODES["failed"]
    if states & {"unfinished", "queued", "running"}:
        return EXIT_CODES["interrupted"]
    return EXIT_CODES["diverged" if "diverged" in states else "finished"]
