"""Finds a pretrained model's files, in a folder or through the Hub's cache, and takes their checksum."""

import hashlib
import json
import logging
import os
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dfl_dist.config.plugins import HUB
from dfl_dist.errors import InputError, brief

log = logging.getLogger(__name__)
CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
# These two lists are all that is downloaded. Neither holds Python code or a pickle.
_CHECKSUMMED = [
    *(CONFIG, WEIGHTS, INDEX, "model*-of-*.safetensors", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "*.model"),
]
_TEMPLATE = "chat_template.jinja"
_SETTINGS = [_TEMPLATE, "generation_config.json", "processor_config.json"]


@dataclass(frozen=True)
class Files:
    """A pretrained model on this machine's disk."""

    name: str  # as the `model` key gives it
    folder: Path
    revision: str | None  # the Hub's commit
    checksum: str
    config: dict[str, Any]

    @property
    def chat_template(self) -> str | None:
        """The checksum of the template's own file, if it has one."""
        file = self.folder / _TEMPLATE
        return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else None

    @property
    def origin(self) -> str:
        """The name under which the model's own library finds it again."""
        return self.name.removeprefix(HUB).partition("@")[0] if self.revision else str(self.folder.absolute())


def find_files(name: str, revision: str | None) -> Files:
    if name.startswith(HUB):
        folder = _download(name, revision)
    elif not os.path.isdir(folder := Path(name).expanduser()):
        raise InputError(
            f"there is no folder {folder.absolute()}. For a model of the Hugging Face Hub, write {HUB}ORG/NAME."
        )
    paths = sorted({path for pattern in _CHECKSUMMED for path in folder.glob(pattern)})
    _require_model(folder, {path.name for path in paths})
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    config = dict(json.loads((folder / CONFIG).read_bytes()))
    return Files(name, folder, folder.name if name.startswith(HUB) else None, digest.hexdigest(), config)


def _require_model(folder: Path, names: set[str]) -> None:
    if (folder / "adapter_config.json").exists():
        raise InputError(
            "it holds a peft adapter. Merge that into its base with peft, and save the result. To go on from a "
            "run's adapter, give the run's own model, and its folder as init_from."
        )
    if CONFIG not in names:
        raise InputError(
            f"it has no {CONFIG}. Give a model that transformers or timm has saved. A run's folder goes in init_from."
        )
    needed = {WEIGHTS}
    if INDEX in names and WEIGHTS not in names:
        needed = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    if lacking := needed - names:
        raise InputError(
            f"it has no {min(lacking)}. Weights are read only from safetensors files, since a pickle, such as "
            "pytorch_model.bin, can run code. Convert them, or choose another model."
        )


def _download(name: str, pinned: str | None) -> Path:
    """The Hub's client locks each file, so the ranks of a host download it once."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    repository, _, wanted = name.removeprefix(HUB).partition("@")
    try:
        commit = hub.HfApi().resolve_revision(repository, revision=pinned or wanted or "main").resolved
        is_cached = any(hub.try_to_load_from_cache(repository, f, revision=commit) for f in (WEIGHTS, INDEX))
        if not is_cached:
            log.info("downloading %s to %s", name, hub.constants.HF_HUB_CACHE)
        with hub.utils.disable_progress_bars() if is_cached else nullcontext():
            return Path(
                hub.snapshot_download(
                    repository,
                    revision=commit,
                    allow_patterns=_CHECKSUMMED + _SETTINGS,
                    ignore_patterns="*/*",
                )
            )
    except errors.HFValidationError:
        raise InputError(
            f"that is no name of a model. Write {HUB}ORG/NAME, or {HUB}ORG/NAME@REVISION."
        ) from None
    except errors.GatedRepoError:
        raise InputError("its owner must grant access. Ask on its page, and run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        cure = "The run was trained on it, so give a copy's folder as model" if pinned else "Check it"
        raise InputError(f"the Hub has no revision {pinned or wanted} of it. {cure}.") from None
    except Exception as error:
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            raise InputError(
                "the Hub has no such model, or does not let you read it. Check the name. For a private model, "
                "run `hf auth login`."
            ) from None
        raise InputError(
            f"it is not in the cache, {hub.constants.HF_HUB_CACHE}, and cannot be downloaded "
            f"({brief(error.__cause__ or error)}). Run the command once where there is a network, or give a folder."
        ) from None
