"""Reads files of new samples for a trained model: arrays and images, a slice at a time where that can be done."""

import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from dfl_dist.data.images import stacking as images
from dfl_dist.data.labels import distinct_names, folded
from dfl_dist.data.new_samples.arrays import InputForm
from dfl_dist.data.sources import folder, npz
from dfl_dist.errors import InputError, some

log = logging.getLogger(__name__)
_ROLES = {"x": "x|images|inputs|features", "y": "y|labels|targets"}
_SPLITS = {"test": "test", "val": "val|valid|validation", "train": "train", "all": ""}


class ArrayInputs:
    """An array, perhaps mapped from its file, whose slices are stored samples."""

    def __init__(self, x: np.ndarray, form: InputForm) -> None:
        if (
            x.ndim > 1
            and not (form.encoding or form.layout(x.shape))
            and form.layout(np.moveaxis(x, -1, 0).shape)
        ):
            x = np.moveaxis(x, -1, 0)  # MATLAB counts samples along the last axis
        if not x.size or not x.ndim:
            raise InputError(f"it holds no samples: the inputs' shape is {x.shape}.")
        self._x, self._form = x, form
        if not (form.encoding or form.layout(x.shape)):
            raise form.misshapen(x.shape)

    def __len__(self) -> int:
        return len(self._x)

    def __getitem__(self, span: slice) -> Tensor:
        return self._form.read(self._x[span])


class ImageInputs:
    """Image files, whose slices are stored samples. Other sizes are scaled and cropped, as in training."""

    def __init__(self, files: list[str], form: InputForm) -> None:
        if form.kind != "pixels" or len(form.shape) != 3 or form.shape[0] not in (1, 3):
            raise InputError(
                f"the model takes {form.kind} of shape {form.shape}, which image files do not give. Give an array."
            )
        self.files, self._shape, self._has_warned = files, form.shape, False

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, span: slice) -> Tensor:
        return torch.from_numpy(np.stack([self._read(file) for file in self.files[span]]))

    def _read(self, file: str) -> np.ndarray:
        (channels, height, width), planes = self._shape, images.read_images([file])[0]
        if planes.dtype != np.uint8:
            raise InputError(f"{file} has more than 8 bits, and the model takes 8. Convert it.")
        if channels == 1 and (planes != planes[0]).any():
            raise InputError(f"{file} is in colour, and the model takes grey images. Convert it.")
        if planes.shape[1:] != (height, width):
            if not self._has_warned:
                log.warning(
                    "images such as %s are scaled and cropped to %d by %d, as the model's were",
                    file,
                    width,
                    height,
                )
            self._has_warned = True
            planes = np.array([ImageOps.fit(Image.fromarray(plane), (width, height)) for plane in planes])
        return np.broadcast_to(planes[:channels], self._shape)


def holds_arrays(path: Path) -> bool:
    return any(path.glob("*.npy")) if path.is_dir() else path.suffix.lower() in (".npy", ".npz")


def read_arrays(path: Path) -> dict[str, dict[str, np.ndarray]]:
    """The inputs "x" and any targets "y" of the test and validation sets, or else of the only set, as "test"."""
    try:
        files = sorted(path.glob("*.npy")) if path.is_dir() else [path]
        loaded: Any = {file.stem: np.load(file, mmap_mode="r", allow_pickle=False) for file in files}
        if isinstance(archive := loaded[files[0].stem], np.lib.npyio.NpzFile):
            with archive:
                return _sets(archive)
        return _sets(loaded)
    except InputError:
        raise
    except (*npz.ZIP_ERRORS, *npz.NUMPY_ERRORS) as error:
        reason = (
            "it holds Python objects, or is no NumPy file"
            if re.search("pickle|object", str(error))
            else error
        )
        raise InputError(
            f"it cannot be read ({reason}). Save plain arrays with numpy.save or savez."
        ) from error


def _sets(named: Any) -> dict[str, dict[str, np.ndarray]]:
    names: dict[str, dict[str, str]] = {}
    for split, words in _SPLITS.items():
        for role, roles in _ROLES.items():
            pattern = f"({roles})({words})|({words})({roles})"
            for name in (
                name for name in named if re.fullmatch(pattern, re.sub(r"[-_\s]", "", name.lower()))
            ):
                if names.setdefault(split, {}).setdefault(role, name) != name:
                    raise InputError(f"{names[split][role]} and {name} could be the same. Keep one.")
    names = (
        {"all": {"x": next(iter(named))}} if len(named) == 1 else {s: n for s, n in names.items() if "x" in n}
    )
    if "test" not in names and len(names) != 1:
        raise InputError(
            f"it holds {some(list(named)) or 'nothing'}. Name the arrays x and y, or x_test and y_test."
        )
    if len(names) > 1 or "train" in names:
        inputs = (names.get("test") or names["train"])["x"]
        log.warning("the arrays are named by split, and the inputs are taken from %s", inputs)
    chosen = (
        {s: names[s] for s in ("test", "val") if s in names}
        if "test" in names
        else {"test": names.popitem()[1]}
    )
    return {split: {role: named[name] for role, name in roles.items()} for split, roles in chosen.items()}


def list_images(path: Path) -> list[str]:
    """An image, or those in a folder and below it, in the order of their names."""
    files = (
        [file for entry in folder.entries(path) for file in folder.files_under(entry)]
        if path.is_dir()
        else [str(path)]
    )
    if not (found := [file for file in files if file.lower().endswith(folder.IMAGE_SUFFIXES)]):
        raise InputError("it is no table, .npy or .npz file, image, or folder of images. Give one of those.")
    if len(found) < len(files):
        log.warning("left out, as they are not images: %s", some(sorted(set(files) - set(found))))
    return found


def list_labelled_images(root: Path) -> tuple[list[str], list[str]]:
    """The images in <class>/, or in test/<class>/ where there is such a split, and the class of each."""
    folders = {entry.name.lower(): entry.name for entry in folder.entries(root) if entry.is_dir()}
    for name in folder.TEST_NAMES:
        if name in folders and any(entry.is_dir() for entry in folder.entries(root / folders[name])):
            log.warning("the test set is %s", root / folders[name])
            return folder.list_images(root / folders[name])
    inner = [root / name for name in folders.values()]
    if len(inner) == 1 and all(entry.is_dir() for entry in folder.entries(inner[0])):
        return list_labelled_images(inner[0])  # as an archive unpacks
    return folder.list_images(root)


def class_numbers(labels: np.ndarray, classes: list[str]) -> Tensor:
    """The run's class for each label, by its name. 1, 1.0 and True agree, and so do two letter cases if need be."""
    names, index = distinct_names(labels, "the labels")
    known = {folded(name): n for n, name in enumerate(classes)} | {name: n for n, name in enumerate(classes)}
    numbers = [known.get(name, known.get(folded(name), -1)) for name in names]
    if strays := [name for name, number in zip(names, numbers, strict=True) if number < 0]:
        raise InputError(
            f"the model knows the classes {some(classes)}, and not {some(strays)}. Rename those, or leave them out."
        )
    return torch.tensor(numbers)[index]
