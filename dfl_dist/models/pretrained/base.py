"""What a pretrained model gives a run, whichever library it is of, and which weights the run need not store."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dfl_dist.data.settings import DataSettings
from dfl_dist.data.text.tokens import Tokenizer
from dfl_dist.errors import InputError, brief
from dfl_dist.machine import memory_shortage
from dfl_dist.models.pretrained.files import Files
from dfl_dist.models.pretrained.heads import DRAWN

_IS_OF_BASE = "is_of_base"


class Base:
    """A pretrained model. `head` names the modules that `build` has fitted to the task, and `head_origin` says how."""

    def __init__(self, files: Files, recorded: Mapping[str, Any]) -> None:
        self.files, self.head, self.head_origin = files, list[str](), DRAWN
        # A run may record that it was trained with the tokenizer's defaults, or with a start token that it lacks.
        self.stock_tokenizer = recorded.get("stock_tokenizer", False)
        self.start_token = recorded.get("start_token", False)

    def describe(self) -> dict[str, Any]:
        """What a run records, so that it finds the same weights and makes the same tokens again."""
        found = {name: getattr(self.files, name) for name in ("name", "revision", "checksum")}
        further = {"chat_template": self.files.chat_template, "stock_tokenizer": self.stock_tokenizer}
        return found | {name: value for name, value in further.items() if value}

    def data_settings(self, settings: DataSettings) -> DataSettings:
        """The settings with the model's own tokenizer, or its own size and normalisation of images."""
        with explaining(self.files.name):
            return self._data_settings(settings)

    def tokenizer(self) -> Tokenizer | None:
        return None

    def build(self, task: str, shape: tuple[int, ...], classes: list[str]) -> nn.Module:
        """The library's own module, with an output for each class. A new head is drawn from the global generator."""
        with explaining(self.files.name):
            module, self.head = self._load(task, shape, classes)
        for name, weight in module.named_parameters():
            setattr(weight, _IS_OF_BASE, not is_within(name, self.head))
        return module.train()

    def save(self, module: nn.Module, about: Mapping[str, Any], folder: Path) -> None:
        """Write a trained module as its library does. `about` is what the run's model file says."""
        raise NotImplementedError

    def _data_settings(self, settings: DataSettings) -> DataSettings:
        raise NotImplementedError

    def _load(self, task: str, shape: tuple[int, ...], classes: list[str]) -> tuple[nn.Module, list[str]]:
        raise NotImplementedError


def is_of_base(tensor: Tensor) -> bool:
    """Whether a weight was read from a pretrained model's files. A run does not store those that it leaves frozen."""
    return getattr(tensor, _IS_OF_BASE, False)


def mark_changed(tensor: Tensor) -> None:
    """Note that a weight has been given other values than the pretrained ones."""
    vars(tensor).pop(_IS_OF_BASE, None)


def is_within(name: str, modules: Collection[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


def require_images(task: str, shape: tuple[int, ...], channels: int) -> None:
    if len(shape) != 3 or shape[0] != channels:
        raise InputError(
            f"it takes images of {channels}×H×W, but a sample has the shape {shape}. Give such images, or "
            "another model."
        )
    if task in ("per-position", "next-token"):
        raise InputError(f"it gives one answer for each image, so it cannot learn the task {task}.")


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Turns whatever a library raises about a model's files into one message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"model {name}: {error}") from None
    except Exception as error:
        if isinstance(error, MemoryError | RuntimeError) and memory_shortage(error):
            raise
        raise InputError(
            f"model {name}: it cannot be loaded ({brief(error)}). Check that its files are whole, or upgrade "
            "transformers and timm."
        ) from None
