"""The split of a run that is being resumed, which stands in for a new one."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np


class EarlierSplit(Protocol):
    """Each method gives None where the samples cannot be those that the run had."""

    def test_rows(self, y: np.ndarray, kind: str, clients: np.ndarray) -> np.ndarray | None:
        """Whether each sample was held out as a test sample."""

    def dealt(self, labels: np.ndarray, natural: np.ndarray | None) -> dict[str, np.ndarray] | None:
        """The arrays of `Split.arrays`. `natural` has the clients that the data name, if those are kept."""


@dataclass
class SplitMemory:
    """What a reader of data is told of an earlier split, and where it leaves its own."""

    earlier: EarlierSplit | None = None
    test_rows: np.ndarray | None = None
