"""Which number a model and its loss see for each class."""

import logging
import re

from dfl_dist.errors import InputError, some


def own_numbers(classes: list[str], outputs: int) -> list[int] | None:
    """The labels as the whole numbers that they are, or None where each is replaced by its rank.

    Ranks are right where the model has an output for each class, or one output for two, and for names.
    """
    if outputs == len(classes) or (outputs, len(classes)) == (1, 2):
        return None
    return _changed_by_ranking(classes)


def tell_of_ranks(classes: list[str]) -> None:
    """Say that a user's loss gets ranks. A negative label often has a meaning there, as in a hinge loss."""
    if numbers := _changed_by_ranking(classes):
        logging.getLogger(__name__).log(
            logging.WARNING if numbers[0] < 0 else logging.INFO,
            f"your loss sees the labels {some(numbers)} as {some(range(len(numbers)))}, because the model has an "
            "output for each label, or one for two. Have the loss expect these numbers",
        )


def _changed_by_ranking(classes: list[str]) -> list[int] | None:
    if not all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in classes):
        return None
    numbers = [int(name) for name in classes]
    return numbers if len(set(numbers)) == len(numbers) and numbers != list(range(len(numbers))) else None


def require_outputs(classes: list[str], numbers: list[int], outputs: int) -> None:
    """The built-in losses read a label as the number of an output. A single output stands for two classes."""
    limit = 2 if len(classes) == 2 and outputs == 1 else outputs
    if strays := [name for name, number in zip(classes, numbers, strict=True) if not 0 <= number < limit]:
        raise InputError(
            f"model: it has {outputs} outputs, and none for the labels {some(strays)}. The model needs one output "
            f"for each class: {len(numbers)} for the labels in their order, or else one at each label's number."
        )
