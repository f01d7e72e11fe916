"""Brings sites that each have only their own data to one numbering and one scale, by exchanging names and sums."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dfl_dist.data.dataset import Dataset, Samples
from dfl_dist.data.inputs import example_of, tensors_in
from dfl_dist.data.labels import folded, in_order
from dfl_dist.errors import InputError, some

Gather = Callable[[Any], list[Any]]  # from this site's value to every site's


def agreed(dataset: Dataset, gather: Gather, site: int) -> Dataset:
    """A site's samples with the classes, clients and scale of all. A site that names no client is one itself."""
    example = example_of(dataset.train.x)
    forms = [
        f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape[1:])}"
        for tensor in tensors_in(example)
    ]
    is_table = dataset.encoding is not None
    own: dict[str, Any] = {
        "the kind of data": "a table" if is_table else "arrays or images",
        "the task": dataset.task,
    }
    if not (is_table and dataset.task == "next-token"):  # texts are padded to each site's longest
        own["a sample"] = (
            ", ".join(forms) if len(forms) == 1 else getattr(example, "names", None) or len(forms)
        )
    require_alike(
        gather(own), "Give all sites data of one form, and set task or image_size if they need that."
    )
    if is_table:  # its reader has agreed on the schema
        return dataset
    names = dataset.client_names or [str(site)]
    sites = gather([dataset.classes, names, len(dataset.train.y), dataset.mean, dataset.std])
    classes, clients, counts, means, deviations = zip(*sites, strict=True)
    if len(set(map(repr, zip(means, deviations, strict=True)))) > 1:
        mean = np.average(means, axis=0, weights=counts)
        variance = np.average(np.square(deviations) + np.square(means - mean), axis=0, weights=counts)
        dataset = replace(dataset, mean=tuple(mean.tolist()), std=tuple(np.sqrt(variance).tolist()))
    everyone = in_order({name for of_site in clients for name in of_site})
    return with_clients(with_classes(dataset, _all_classes(classes, dataset.task)), names, everyone)


def require_alike(values: list[dict[str, Any]], cure: str) -> None:
    """Each rank's values by name."""
    first, *others = values
    for rank, theirs in enumerate(others, start=1):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise InputError(
                    f"the ranks disagree: {name} is {first.get(name)} on rank 0, but {theirs.get(name)} on rank "
                    f"{rank}. {cure}"
                )


def with_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    """The same samples for a model of these classes, some of which the data may lack."""
    if dataset.task != "classification":
        return replace(dataset, classes=classes)
    numbers = torch.tensor([classes.index(name) for name in dataset.classes])
    return replace(dataset.with_parts(lambda part: replace(part, y=numbers[part.y])), classes=classes)


def with_clients(dataset: Dataset, own: list[str], everyone: list[str]) -> Dataset:
    """The same samples, with their clients numbered among everyone's."""
    ids = np.array([*map({name: number for number, name in enumerate(everyone)}.__getitem__, own), -1])

    def renumbered(part: Samples) -> Samples:
        if part.client is None and len(own) > 1:
            return part
        return replace(
            part, client=ids[np.zeros(len(part.y), np.int64) if part.client is None else part.client]
        )

    return replace(dataset.with_parts(renumbered), client_names=everyone)


def _all_classes(of_sites: tuple[list[str], ...], task: str) -> list[str]:
    if task in ("per-position", "next-token"):  # these are numbers from 0
        return max(of_sites, key=len)
    if task != "classification" or all(classes == of_sites[0] for classes in of_sites):
        require_alike(
            [{"the number of targets": len(classes)} for classes in of_sites], "Give all the same targets."
        )
        return of_sites[0]
    classes = in_order({name for classes in of_sites for name in classes})
    spellings = list(map(folded, classes))
    if twins := [name for name in classes if spellings.count(folded(name)) > 1]:
        raise InputError(f"the sites spell a class in several ways: {some(twins)}. Agree on one.")
    return classes


def site_bounds(sizes: np.ndarray, names: list[str]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The sites in the order of their clients, and where each one's begin. `sizes` is sites × clients."""
    holds = sizes > 0
    if len(shared := np.flatnonzero(holds.sum(0) > 1)):
        ranks = " and ".join(map(str, np.flatnonzero(holds[:, shared[0]])))
        raise InputError(
            f"ranks {ranks} each hold a client named {names[shared[0]]}, but under data_access=own a client is at one "
            "site. Give each rank only its own data, with names that no other site uses."
        )
    sites = holds.argmax(0)
    starts = np.flatnonzero(np.diff(sites, prepend=-1))
    if len(starts) > len(sizes):
        raise InputError(
            f"clients are numbered in the order of their names ({some(names)}), and in that order a site's clients "
            "must stand together. Begin each client's name with its site's."
        )
    return tuple(sites[starts].tolist()), (*starts.tolist(), len(names))
