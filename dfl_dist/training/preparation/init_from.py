"""`init_from`: stored weights as every client's start, with the scaling, encoding and classes that they learnt."""

import json
import logging
import os
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from dfl_dist.data.dataset import Dataset
from dfl_dist.data.new_samples.arrays import kind_of
from dfl_dist.data.sites import with_classes
from dfl_dist.data.sources.loading import DataSettings
from dfl_dist.errors import InputError, some
from dfl_dist.models.lora import adapted_layers
from dfl_dist.models.pretrained.base import Base
from dfl_dist.store import folder
from dfl_dist.store.frozen import checksum
from dfl_dist.store.manifest import stored_identity
from dfl_dist.store.weights import has_mean_model, read_model, summary_of_model
from dfl_dist.tasks.base import Task
from dfl_dist.training.saving.model_file import misfit, put_weights, task_of

log = logging.getLogger(__name__)
_MEANING = ("task", "classes", "labels", "scale", "mean", "std", "encoding")
_BARE = "To take the tensors alone, save dfl_dist.load_weights(run) with safetensors, and give that file."


class InitialWeights:
    """The weights that `init_from` names. `about` is empty for a file that no run of ours wrote."""

    def __init__(self, source: str, out: Path, overwrite: bool) -> None:
        self._source, path = source, Path(source).expanduser()
        stored = None if overwrite or os.path.exists(path) else _resumable(out, source)
        try:
            if not source:  # Path would take it for "."
                raise InputError("it is empty. Give a run's folder or a .safetensors file.")
            self._file = out / folder.MODEL if stored else _model_of(path) if path.is_dir() else path
            self._weights, self.about = read_model(self._file)
        except InputError as error:
            raise InputError(f"init_from: {error}") from None
        meaning = json.dumps([self.about.get(name) for name in _MEANING]).encode()
        self.fingerprint = stored or checksum(self._weights, meaning)

    def require_kept(self, out: Path, overwrite: bool) -> None:
        results = [out / folder.BEST, *([out / folder.MODEL] if overwrite else [])]
        if self._file.resolve() in [file.parent.resolve() / file.name for file in results]:
            raise self._refusal(f"it is a result of {out}, which this run would erase. Give another --out.")

    def adapted(self, dataset: Dataset, settings: DataSettings) -> Dataset:
        """The data as the stored model has seen its own: scaled alike, and with its numbers for the classes."""
        if not self.about:
            return dataset
        about, task = self.about, task_of(self.about)
        if task.name != dataset.task:
            raise self._refusal(f"its task is {task.name}, and this run's is {dataset.task}. {_BARE}")
        if bool(about.get("encoding")) != bool(dataset.encoding):
            raise self._refusal(f"only one of it and this run takes its inputs from a table. {_BARE}")
        if dataset.encoding:
            from dfl_dist.data.tables.adopting import with_encoding

            try:
                dataset = with_encoding(dataset, about["encoding"], settings)
            except InputError as error:
                raise self._refusal(str(error)) from None
        pixels, kind = about["mean"] is not None, kind_of(dataset.train.x)
        if pixels != (kind == "pixels") or (pixels and len(about["mean"]) != len(dataset.mean or ())):
            theirs = f"uint8 pixels of shape {tuple(about['input_shape'])}" if pixels else "unscaled inputs"
            raise self._refusal(
                f"it took {theirs}, and these are {kind} of shape {dataset.input_shape}. {_BARE}"
            )
        if pixels and (scaling := (tuple(about["mean"]), tuple(about["std"]))) != (dataset.mean, dataset.std):
            if settings.normalize != "auto":
                raise self._refusal(
                    f"it scaled its pixels otherwise than normalize={settings.normalize}. Leave that out."
                )
            notes = (*dataset.notes, f"pixels are scaled as they were for {self._source}")
            dataset = replace(dataset, mean=scaling[0], std=scaling[1], notes=notes)
        return dataset if dataset.classes == task.classes else self._renumbered(dataset, task.classes)

    def adapted_task(self, task: Task) -> Task:
        """The task, with a regression's targets in the scale that the stored model gives them in."""
        if not self.about:
            return task
        if task_of(self.about).labels != task.labels:
            raise self._refusal(f"its outputs stand for other labels than this model's would. {_BARE}")
        return replace(task, scale=task_of(self.about).scale)

    def require_base(self, base: Base | None) -> None:
        """A run's file leaves out the frozen weights of its pretrained model, so they must be the same."""
        if (stored := self.about.get("base")) and base and base.files.checksum != stored["checksum"]:
            name = (
                stored["name"].partition("@")[0] + f"@{stored['revision']}"
                if stored["revision"]
                else stored["name"]
            )
            raise self._refusal(f"it was trained from other files than this model's. Give --model={name}.")

    @property
    def adapted_layers(self) -> list[str]:
        return adapted_layers(self._weights)

    def load_into(self, module: nn.Module) -> None:
        self._weights = _with_adapters(self._weights, module)
        if fault := misfit(module, self._weights):
            if (rank := _lora_rank(self._weights)) not in (None, _lora_rank(module.state_dict())):
                raise self._refusal(f"it holds LoRA's adapters. Give finetune=lora and lora_rank={rank}.")
            raise self._refusal(f"its tensors do not fit the model: {fault}. Give the model that it holds.")
        if names := [name for name, _ in module.named_parameters() if self._is_unsound(name)]:
            raise self._refusal(f"{some(names)} holds NaN or infinity. Give other weights.")
        put_weights(module, self._weights)

    def _is_unsound(self, name: str) -> bool:
        return name in self._weights and not self._weights[name].isfinite().all()

    def _renumbered(self, dataset: Dataset, classes: list[str]) -> Dataset:
        """These data may lack some of the classes."""
        if (
            dataset.task in ("per-position", "next-token")
            and dataset.classes == classes[: len(dataset.classes)]
        ):
            return replace(dataset, classes=classes)
        if dataset.task != "classification" or set(dataset.classes) - set(classes):
            strays = [name for name in dataset.classes if name not in classes] or dataset.classes
            raise self._refusal(
                f"its outputs stand for {some(classes)}, but the data have {some(strays)}. {_BARE}"
            )
        return replace(
            with_classes(dataset, classes),
            encoding=dataset.encoding and dataset.encoding | {"classes": classes},
        )

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"init_from {self._source}: {reason}")


def _with_adapters(weights: dict[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """Weights from before LoRA was added, under their present names and with the adapters as they begin."""
    if any(".lora_" in name for name in weights):
        return weights
    entries = module.state_dict()
    renamed = {name.replace(".base_layer.", "."): name for name in entries}
    adapters = {name: tensor for name, tensor in entries.items() if ".lora_" in name}
    return {renamed.get(name, name): tensor for name, tensor in weights.items()} | adapters


def _lora_rank(weights: dict[str, Tensor]) -> int | None:
    return next((len(tensor) for name, tensor in weights.items() if ".lora_A." in name), None)


def _model_of(run: Path) -> Path:
    summary = summary_of_model(run)
    if not has_mean_model(summary):
        raise InputError(f"the clients of {run} trained alone, so it has no model of all. Give another run.")
    if summary.get("best_round") not in (None, summary["round"]):
        log.warning("init_from takes the last round of %s. For its best, give %s", run, run / folder.BEST)
    return run / folder.MODEL


def _resumable(out: Path, source: str) -> str | None:
    """The source's fingerprint, if the run in `out` can go on without it. Its own model then says the rest."""
    stored = stored_identity(out) or {}
    goes_on = folder.checkpoint_paths(out) or stored.get("status") == "finished"
    if goes_on and (out / folder.MODEL).is_file() and stored.get("resolved", {}).get("init_from") == source:
        return stored["fingerprints"].get("init_from")
    return None
