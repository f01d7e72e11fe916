"""Pretrained models, from the Hugging Face Hub or a folder. Their libraries are imported only when one is opened."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from dfl_dist.config.plugins import is_pretrained
from dfl_dist.errors import InputError
from dfl_dist.models.pretrained.base import Base, explaining
from dfl_dist.models.pretrained.files import find_files
from dfl_dist.models.pretrained.of_timm import TimmBase
from dfl_dist.models.pretrained.of_transformers import TransformersBase

_LIBRARIES = ("huggingface_hub", "transformers", "timm", "peft")


def open_base(name: str, stored: Mapping[str, Any] | None = None) -> Base | None:
    """The pretrained model that the `model` key names, or None for any other.

    `stored` is a run's summary, manifest or model's metadata. If that run had this name, its revision is taken.
    """
    if not is_pretrained(name):
        return None
    if missing := [library for library in _LIBRARIES if not find_spec(library)]:
        raise InputError(
            f"model {name}: a pretrained model needs {', '.join(missing)}. Run: pip install 'dfl_dist[pretrained]'"
        )
    earlier = (stored or {}).get("base") or {}
    with explaining(name):
        files = find_files(name, earlier["revision"] if earlier.get("name") == name else None)
        return (TimmBase if "architecture" in files.config else TransformersBase)(files, earlier)


def same_base(name: Any, stored: Mapping[str, Any]) -> Base:
    """The pretrained model of a stored run, which is now under this name. The run's files lack its weights."""
    cure = "Give that model, or a copy of it, as --model=FOLDER."
    try:
        base = open_base(name, stored) if isinstance(name, str) else None
    except InputError as error:
        raise InputError(f"{error} If the run's model has moved, give it as --model=FOLDER.") from None
    checksums = [key for key in ("checksum", "chat_template") if key in stored["base"]]
    if not base or any(getattr(base.files, key) != stored["base"][key] for key in checksums):
        raise InputError(
            f"model: these are not the files of {stored['base']['name']} that the run trained on. {cure}"
        )
    return base
