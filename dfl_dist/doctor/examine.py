"""Runs the doctor's checks in order, on every rank. A check that fails does not stop the next."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import torch

from dfl_dist import console
from dfl_dist.comm.join import join
from dfl_dist.comm.world import World, first_report
from dfl_dist.config import Config
from dfl_dist.config.settings import select
from dfl_dist.doctor import machine, privacy
from dfl_dist.doctor.engines import EngineCheck
from dfl_dist.doctor.estimate import Rehearsal, estimate_memory
from dfl_dist.doctor.findings import SEVERITY, Finding, Findings
from dfl_dist.doctor.routes import ROUTES, check_exchange, check_route, measure_links
from dfl_dist.doctor.storage import check_checkpoint, place_of
from dfl_dist.errors import InputError, RunError, brief, report_here
from dfl_dist.local.arithmetic import DeviceSettings, keep_freed_memory, why_not_deterministic
from dfl_dist.local.registry import ENGINES
from dfl_dist.local.replay import GPU_STREAMS
from dfl_dist.local.threads import Threads
from dfl_dist.randomness import seeded
from dfl_dist.training.preparation.plan import Plan, plan_run
from dfl_dist.training.preparation.rank import set_up_rank

_CONVOLUTIONS = {"model": "cnn", "momentum": 0.9, "augment": True}  # what the default job does not try
_MOST_CLIENTS = 1024  # the default data set has a sample for each
_Value = TypeVar("_Value")


def examine(config: Config, file: Path) -> bool:
    """Whether no check has failed. Keys that describe no run raise InputError."""
    findings = Findings(file, partial(privacy.redact, config=config))
    findings.context = {"keys": privacy.harmless_keys(config), "environment": privacy.harmless_environment()}
    with console.showing_log(), _filtering_log(findings):
        findings.add("versions", machine.versions())
        try:
            world = join(config.device, config.timeout)
        except (InputError, RunError) as error:
            _note_error(findings, "devices", error)
            findings.close()
            return False
        with seeded(config.seed), torch.no_grad(), select(config, DeviceSettings).applied(world.device):
            _Examination(config, world, findings).run()
        findings.close()
        if not world.broken:
            world.gather(None)  # a launcher ends all ranks once one has failed, so rank 0 writes first
    return not findings.failed


class _Examination:
    def __init__(self, config: Config, world: World, findings: Findings) -> None:
        self._config, self._world, self._findings = config, world, findings

    def run(self) -> None:
        config, world = self._config, self._world
        self._check("driver", partial(machine.driver, world))
        self._check("devices", partial(machine.devices, world))
        self._check("compiler", machine.compiler)
        if world.broken:
            return
        try:
            with world.sharing_errors():
                plan = _explained(self._load, "`dfl-dist train` with these keys shows where")
        except RunError as error:
            return _note_error(self._findings, "model and data", error)
        for transport, mgs in ROUTES:
            self._check(f"route {transport}, {mgs}", partial(check_route, world, transport, mgs))
        self._check("exchange", partial(check_exchange, world))
        self._check("links", partial(measure_links, world))
        self._check("checkpoint", partial(check_checkpoint, config, world))
        self._check("memory", partial(estimate_memory, plan, world))
        if "memory" in self._findings.failed:
            return self._findings.add(
                "engines and time", Finding("skipped", "the run does not fit in memory")
            )
        is_default = (config.model, config.dataset) == (Config().model, Config().dataset)
        # Compiling is slow: only where `auto` could pick it, and on one model.
        compiles = world.device.type == "cuda" and config.engine == "auto" and not config.deterministic
        own = partial(plan_run, config.updated({"engine": "eager"}), dataset=plan.data.dataset)
        self._engines("", own, compiles and not is_default)
        if is_default:
            clients = min(
                2 * GPU_STREAMS * max(world.size, 2), _MOST_CLIENTS
            )  # two for each stream of each rank
            plain = Config(**_CONVOLUTIONS, engine="eager", precision=config.precision, partition="iid")
            self._engines(", cnn", partial(plan_run, plain.replace(clients=clients)), compiles)
        self._estimates(plan)

    def _load(self) -> Plan:
        plan = plan_run(self._config)
        if self._world.size > plan.config.clients:
            raise InputError(
                f"there are more ranks ({self._world.size}) than clients ({plan.config.clients}), and each rank "
                "needs one. Start fewer ranks, or raise clients."
            )
        return plan

    def _engines(self, suffix: str, load: Callable[[], Plan], compiles: bool) -> None:
        with Threads().managing_torch() as threads:

            @cache
            def prepared() -> EngineCheck:
                rank = set_up_rank(load(), self._world, threads)
                return EngineCheck(rank.work, "auto" if suffix else self._config.engine, compiles)

            def check(name: str) -> Finding:
                return prepared().check(name)

            if self._check(f"engine eager{suffix}", partial(check, "eager")):
                for name in (name for name in ENGINES if name != "eager"):
                    self._check(f"engine {name}{suffix}", partial(check, name))

    def _estimates(self, plan: Plan) -> None:
        with Threads().managing_torch() as threads:
            rehearsal = cache(lambda: Rehearsal(plan, set_up_rank(plan, self._world, threads)))
            keep_freed_memory()
            if self._check("time", lambda: rehearsal().time()):
                self._check("disk", lambda: rehearsal().disk(place_of(self._config)))

    def _check(self, part: str, check: Callable[[], Finding]) -> bool:
        """Note the worst of the ranks' findings. Returns whether it has passed."""
        if self._world.broken:
            return False
        try:
            with self._world.sharing_errors():
                found = [Finding(*theirs) for theirs in self._world.gather(_explained(check))]
        except (InputError, RunError) as error:
            _note_error(self._findings, part, error)
            return False
        status = max((finding.status for finding in found), key=SEVERITY.index)
        where, _ = first_report([finding.status == status for finding in found])
        worst = next(finding for finding in found if finding.status == status)
        self._findings.add(part, worst._replace(text=where + worst.text))
        return status != "failed"


def _explained(check: Callable[[], _Value], cure: str = "Report this with doctor.json") -> _Value:
    try:
        return check()
    except (InputError, RunError):
        raise
    except Exception as error:
        unknown = f"it stopped with an error ({brief(error)}). {cure}"
        explained = RunError(why_not_deterministic(error) or unknown)
        raise (report_here(explained) if getattr(error, "private", False) else explained) from error


def _note_error(findings: Findings, part: str, error: Exception) -> None:
    if getattr(error, "private", False):  # rank 0 does not know of it
        console.mute(False)
    findings.add(part, Finding("failed", str(error)))


@contextmanager
def _filtering_log(findings: Findings) -> Iterator[None]:
    """The trial runs' progress stays off the terminal."""
    terminal: logging.Handler = console.log.handlers[-1]
    terminal.addFilter(findings)
    try:
        yield
    finally:
        terminal.removeFilter(findings)
