"""Rebuilds a run's model from its folder alone."""

import logging
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dfl_dist.analysis.using.trained_model import TrainedModel
from dfl_dist.config import Config, plugins
from dfl_dist.config.config import declared_keys
from dfl_dist.config.identity import later_defaults, read_keys
from dfl_dist.config.keys import BUILT_IN, FROM_PYTHON
from dfl_dist.console import showing_log
from dfl_dist.errors import InputError, did_you_mean, some
from dfl_dist.models import build_model
from dfl_dist.models.adopting import adopt, own_copy, settle_buffers
from dfl_dist.models.calling import enter_training, eval_mode_parts, try_scores
from dfl_dist.models.finetuning import apply_finetune, holds_base_in_bf16
from dfl_dist.models.pretrained import located, same_base
from dfl_dist.models.pretrained.base import Base
from dfl_dist.randomness import seeded
from dfl_dist.store import folder
from dfl_dist.store.weights import has_mean_model, load_weights, read_model, summary_of_model
from dfl_dist.training.saving.model_file import describe_forward, made_up_inputs, misfit, put_weights
from dfl_dist.training.saving.provenance import VALUES, describe_code

log = logging.getLogger(__name__)
_HOW = "--model=module:function, or load_model(run, model=...)"


def load_model(
    run: str | Path,
    client: int | str | None = None,
    *,
    best: bool = False,
    model: nn.Module | str | Path | None = None,
) -> TrainedModel:
    """A run's model, on the CPU and in eval mode, as a module that takes raw inputs.

    `client` picks that client's own model: by its number from 0 if it is an int, and by its name if it is text.
    `best` picks the best round's. `model` is the module, `module:function` or a pretrained model's folder, if the
    run's was given from Python or has moved. It is not changed.
    """
    with showing_log():
        return SavedRun(run, client, best).model(str(model) if isinstance(model, Path) else model)


class SavedRun:
    """A run's folder, with one of its models chosen. `keys` replace those of the user's own parts."""

    def __init__(
        self, run: str | Path, client: int | str | None, best: bool, keys: Mapping[str, Any] | None = None
    ) -> None:
        self.folder, self.given_keys = Path(run).expanduser(), dict(keys or {})
        self.summary = summary_of_model(self.folder)
        self.keys, self._of_parts = read_keys(self.summary)
        self._check_choice(client, best)
        self._weights, self.about = read_model(self.folder / (folder.BEST if best else folder.MODEL))
        self.client = None if client is None else self._number(client)
        if self.client is not None:
            self._weights = load_weights(self.folder, self.client)
        self.dtype = torch.float64 if self.keys["precision"] == "fp64" else torch.float32
        self._base: Base | None = None

    def built_in(self, key: str) -> Any:
        """A key's value, or None where a part of the user's has taken its name."""
        return None if key in self._of_parts else self.keys[key]

    def part_keys(self, part: str, reference: str) -> dict[str, Any]:
        """The keyword arguments of one of the user's parts, as the run had them."""
        keys = {name: self.keys[name] for name in self._of_parts} | self.given_keys
        names = declared_keys({part: reference}).keys() & keys.keys()
        return Config(**{part: reference}, **{name: keys[name] for name in names}).model_extra or {}

    def require_known_keys(self, **parts: str | None) -> None:
        named = declared_keys({part: reference for part, reference in parts.items() if reference})
        for name in self.given_keys.keys() - named.keys():
            if name in self.keys:
                raise InputError(f"{name} is fixed by the run, and cannot be given here.")
            hint = did_you_mean(name, [*parts, "client", "best", "device", *named])
            raise InputError(f"there is no option --{name}.{hint}")

    def base(self, given: Any = None) -> Base | None:
        """The pretrained model that the run started from. `given` says where it is now."""
        if "base" in self.about and not self._base:
            name = located(self.keys["model"], self.folder) if given is None else given
            self._base = same_base(name, self.about)
        return self._base

    def model(self, given: Any = None) -> TrainedModel:
        name = given if isinstance(given, str) else self.keys["model"] if given is None else None
        base = self.base(given)
        is_own = not (base or name in BUILT_IN["model"])
        with seeded(self.keys["seed"]), torch.enable_grad():
            module = own_copy(given) if name is None else self._build(name)
            about: dict[str, Any] = self.about | {
                "inputs": self.about.get("inputs") or self._guess_inputs(module)
            }
            x, later = made_up_inputs(about, self.dtype), self._later_keys()
            apply_finetune(module, later["finetune"], later["lora_rank"], base.head if base else None, x)
            bf16_base = holds_base_in_bf16(later["finetune"], self.keys["precision"])
            adopt(module, module if name else given, x, self.dtype, bf16_base)
            in_eval_mode = frozenset(eval_mode_parts(module))
            if is_own and misfit(module, self._weights):
                settle_buffers(module, in_eval_mode, x, len(about["classes"]))
            if fault := misfit(module, self._weights):
                raise InputError(
                    f"model: it does not fit the weights in {self.folder}: {fault}. Give the run's: {_HOW}."
                )
            enter_training(module, in_eval_mode)
            if not base and (is_own or name != self.keys["model"]):
                self._check_code(name, module, x)
            put_weights(module, self._weights)
            if "outputs" not in about:
                about["outputs"] = try_scores(own_copy(module).eval(), x)[0].numel()
        return TrainedModel(module, about, self.dtype, base.tokenizer() if base else None).eval()

    def _later_keys(self) -> dict[str, Any]:
        """The built-in keys from after version 0.1.0, which are at their defaults where a part has their name."""
        defaults = later_defaults(self.keys["algorithm"])
        return defaults | {name: self.keys[name] for name in defaults.keys() - self._of_parts}

    def _build(self, name: str) -> nn.Module:
        if self._base:
            return self._base.build(
                self.about["task"], tuple(self.about["input_shape"]), self.about["classes"]
            )
        if name == FROM_PYTHON:
            raise InputError(f"this run's model was given from Python, so give it again: {_HOW}.")
        try:
            keys = self.part_keys("model", name)
        except InputError as error:
            raise InputError(f"{error} If the model has moved, give it: {_HOW}.") from error.__cause__
        return build_model(
            name, keys, self.keys["seed"], self.about["input_shape"], len(self.about["classes"])
        )

    def _guess_inputs(self, module: nn.Module) -> str:
        """Version 0.1.0 did not store whether unscaled inputs were floats or tokens, so the module is asked."""
        if self.about["mean"] is not None:
            return "pixels"
        if any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules()):
            try:
                try_scores(
                    own_copy(module).cpu().eval(),
                    made_up_inputs(self.about | {"inputs": "tokens"}, self.dtype),
                )
            except InputError:
                return "floats"
            return "tokens"
        return "floats"

    def _check_code(self, name: str | None, module: nn.Module, x: Tensor) -> None:
        stored = self.about.get("forward")
        if stored and stored["checksum"] != (now := describe_forward(module, x))["checksum"]:
            if stored["torch"] == now["torch"]:
                raise InputError(
                    f"model: its forward is not the one that {self.folder} was trained with, so it would give other "
                    "numbers. Undo the change. For the weights alone, use dfl_dist.load_weights."
                )
            log.warning(
                "the model's forward, or only torch's version (%s then), differs from the run's",
                stored["torch"],
            )
        else:
            self._warn_of_changes(name, module, x)

    def _warn_of_changes(self, name: str | None, module: nn.Module, x: Tensor) -> None:
        """These need not change a number. Version 0.1.0 stored only a checksum of the source file."""
        code, source = self.summary.get("code", {}), self.summary["sources"].get("model")
        if VALUES in code:
            keys = self.part_keys("model", name) if name else {}
            now = describe_code(Config(model=name or FROM_PYTHON, **keys), module, x)
            if code.get(VALUES) != now.get(VALUES):
                log.warning("the model holds other constants than the run's did, outside its state_dict")
        if not (VALUES in code or (source and name)):
            log.warning(
                "%s does not record its model's code, so only the tensors' shapes are checked", self.folder
            )
        elif source and name and source != plugins.source_hashes({"model": name}).get("model"):
            log.warning("the model's source file differs from when %s was trained", self.folder)

    def _check_choice(self, client: int | str | None, best: bool) -> None:
        round = self.summary.get("best_round")
        if client is None and not has_mean_model(self.summary):
            raise InputError(
                f"the clients of {self.folder} trained alone, so it has no model of all. Pick one with --client, "
                "or load_model(run, client=...)."
            )
        if best and client is not None:
            raise InputError(
                "best: the clients' own models are kept only for the last round. Leave out best or client."
            )
        if best and round is None:
            raise InputError(
                f"best: {self.folder} kept no best round. Train with best_metric, or leave best out."
            )
        if not best and round not in (None, self.summary["round"]):
            how = (
                "For its model, add --best or best=True"
                if client is None
                else "Clients' models of it are not kept"
            )
            log.warning(
                "this is the model of the last round, %d. The best was %d. %s",
                self.summary["round"],
                round,
                how,
            )

    def _number(self, client: Any) -> int:
        """Text is a name. It is a number only where no client's name is a number."""
        names, count = self.about.get("client_names") or [], self.keys["clients"]
        if isinstance(client, str):
            if client in names:
                return names.index(client)
            if client[:1] == "'" and client[1:] in names:  # as clients.csv has it
                return names.index(client[1:])
            if client.isdecimal() and not any(map(str.isdecimal, names)) and int(client) < count:
                return int(client)
        elif hasattr(client, "__index__") and not isinstance(client, bool) and 0 <= client < count:
            if str(client) in names and names[client] != str(client):
                log.warning(
                    "client %d is named %s. For the one named %d, give that as text",
                    client,
                    names[client],
                    client,
                )
            return operator.index(client)
        numbers = f"a number from 0 to {count - 1}"
        named = f"one of {some(names)}" + f", or {numbers}" * (not any(map(str.isdecimal, names)))
        raise InputError(
            f"client must be {named if names else numbers}, but is {client!r}.{did_you_mean(str(client), names)}"
        )
