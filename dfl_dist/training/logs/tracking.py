"""Copies of a run's metrics for W&B and TensorBoard. No failure here may end a run."""

import logging
import os
import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dfl_dist.config import Config
from dfl_dist.errors import EXIT_CODES
from dfl_dist.store.finding import new_folder

log = logging.getLogger(__name__)

_WANDB_PATIENCE = 30.0  # seconds for connecting, and for the last upload; the other ranks wait meanwhile
_STOP_QUERY_SECONDS = 5
_KILLED = 255  # the exit code that wandb itself reports for a run that was stopped


class Trackers:
    """The trackers that a run asks for. `history` holds the rounds before a resume."""

    def __init__(
        self, config: Config, resolved: dict[str, Any], out: Path, history: list[dict[str, Any]]
    ) -> None:
        self._open: dict[str, _WandB | _TensorBoard] = {}
        if config.wandb or os.environ.get("WANDB_SWEEP_ID"):
            with self._surviving("W&B"):
                self._open["W&B"] = _WandB(config, resolved, out)
        if config.tensorboard:
            with self._surviving("TensorBoard"):
                self._open["TensorBoard"] = _TensorBoard(out / "tensorboard")
        for line in history:
            self.log(line)

    def log(self, line: dict[str, Any]) -> None:
        values = {name: value for name, value in line.items() if value is not None}
        for name, tracker in list(self._open.items()):
            with self._surviving(name):
                tracker.log(values)

    def close(self, status: str) -> None:
        for name, tracker in list(self._open.items()):
            with self._surviving(name):
                tracker.close(status)
        self._open.clear()

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(name, None)
            log.warning("%s is off (%s). metrics.jsonl still gets every round.", name, error)


class _TensorBoard:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # The history is written anew, so rounds that a kill took back do not show twice.
        for stale in folder.glob("events.out.tfevents.*"):
            stale.unlink()
        self._writer = SummaryWriter(str(folder), flush_secs=10)

    def log(self, line: dict[str, Any]) -> None:
        for name, value in line.items():
            if name != "round":
                self._writer.add_scalar(name, value, line["round"])

    def close(self, status: str) -> None:
        self._writer.close()


class _WandB:
    """One W&B run for the run's folder. It is sent each round that it does not have yet."""

    def __init__(self, config: Config, resolved: dict[str, Any], out: Path) -> None:
        self._out = out
        self._lines: list[dict[str, Any]] = []
        self._broken = self._stopped = False
        self._arguments = {
            "config": resolved,
            "name": os.environ.get("WANDB_NAME", out.name),
            "group": os.environ.get("WANDB_RUN_GROUP", new_folder(config.updated({"seed": 0})).name),
        }
        if not os.environ.get("WANDB_SWEEP_ID"):  # an agent names the project and the run itself
            self._arguments["project"] = os.environ.get("WANDB_PROJECT", "dfl-dist")
            self._arguments["id"] = os.environ.get("WANDB_RUN_ID") or _run_id(out)
        self._connect()

    def log(self, line: dict[str, Any]) -> None:
        self._lines.append(line)
        if self._broken:
            return
        try:
            self._send(line)
        except Exception as error:
            self._broken = True
            log.warning("W&B has failed (%s). It gets the missing rounds when the run ends.", error)

    def close(self, status: str) -> None:
        import wandb

        with suppress(Exception):
            if not self._broken:
                self._finish(status)
                return
        # Slurm's SIGTERM also ends wandb's helper process. Only a new one can report the preemption.
        with suppress(Exception):
            wandb.teardown()
        self._connect()
        for line in self._lines:
            self._send(line)
        self._finish(status)

    def _connect(self) -> None:
        import wandb

        if wandb.run or wandb.setup().settings.mode != "online":
            self._start(mode=None)
            return
        try:
            if not wandb.login(prompt=False):
                raise PermissionError("no account; see `wandb login`")
            self._start(mode="online")
        except Exception as error:
            log.warning(
                "W&B runs offline (%s). `wandb sync` can upload %s later.", error, self._out / "wandb"
            )
            self._start(mode="offline")

    def _start(self, mode: Any) -> None:
        import wandb

        settings = wandb.Settings(
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", _WANDB_PATIENCE)),
            finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", _WANDB_PATIENCE)),
            console="off",  # capturing the terminal would garble the progress bar
            quiet=True,
            stop_fn=self._stop,
        )
        offline = (mode or wandb.setup().settings.mode) == "offline"
        self._run = wandb.init(
            dir=self._out,
            mode=mode,
            resume=None if offline else "allow",
            reinit="create_new",
            settings=settings,
            **self._arguments,  # type: ignore[arg-type]
        )
        self._run.define_metric("*", step_metric="round")
        self._next_round = self._run.step

    def _send(self, line: dict[str, Any]) -> None:
        if line["round"] >= self._next_round:  # a resumed run repeats the rounds since its checkpoint
            self._run.log(line, step=line["round"], commit=True)

    def _finish(self, status: str) -> None:
        code = EXIT_CODES[status]
        if status == "interrupted":
            if self._stopped or self._was_stopped_by_the_sweep():
                code = _KILLED
            else:
                self._run.mark_preempting()  # with an exit code above 0, the sweep hands it out again
        self._run.finish(exit_code=code)

    def _stop(self) -> None:
        """wandb calls this from a thread of its own, when the run is stopped from W&B."""
        self._stopped = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _was_stopped_by_the_sweep(self) -> bool:
        """An agent passes on W&B's stop as SIGTERM, which looks like preemption. Only the server knows."""
        run = self._run
        with suppress(Exception):  # in doubt the run is handed out again, and so is not lost
            from wandb.sdk.launch.api import LaunchApi

            if run.sweep_id and not run.offline:
                api = LaunchApi(timeout=_STOP_QUERY_SECONDS)
                return bool(api.check_stop_requested(run.project, run.entity, run.id))
        return False


def _run_id(out: Path) -> str:
    """The id that the folder's run has in W&B. Overwriting the run removes it."""
    file = out / "wandb" / "run-id"
    if not (file.is_file() and file.stat().st_size):
        file.parent.mkdir(exist_ok=True)
        file.write_text(secrets.token_hex(6), encoding="utf-8")
    return file.read_text(encoding="utf-8")
