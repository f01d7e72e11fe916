"""Leaves ids out of the inputs, and keeps the rows of one patient, and copies of a row, on one side of a split."""

from dataclasses import dataclass

import numpy as np

from dfl_dist.data.tables.column import Column
from dfl_dist.data.tables.ids import (
    Sample,
    count_repeats,
    has_small_groups,
    is_id,
    is_shared_by_clients,
    likeness,
)
from dfl_dist.data.tables.inference import Counts, Gather, add_up, leave_out
from dfl_dist.data.tables.leaks import crossing, find_copies, groups_of, has_equal_rows, joined, row_hashes
from dfl_dist.data.tables.schema import INPUTS, Spec, column_line, settle
from dfl_dist.errors import InputError

_NOTED, _REFUSED = 0.01, 0.05  # shares of the held-out rows that copy a training row


@dataclass
class Grouping:
    """`values` has a number for each row's cell in the first target or the text, and then in each input."""

    values: dict[str, np.ndarray]
    specs: dict[str, Spec]
    clients: np.ndarray
    group: Column | None = None  # the column whose rows stay together
    long_texts: np.ndarray | None = None  # the same for long texts alone, which chance repeats far less
    has_repeats: bool = False  # whether any two rows are equal

    def _compared(self) -> list[np.ndarray]:
        used = [x for name, x in self.values.items() if self.specs[name]["type"] in (*INPUTS, "text")]
        return used if self.long_texts is None else [*used, self.long_texts, self.long_texts]

    def sample(self) -> Sample:
        return Sample(self.values, self.specs, self.clients, self._compared())

    def find_ids(self, columns: dict[str, Column | None], readings: Counts, gather: Gather) -> list[str]:
        """Gives the ids among these columns their type, and returns those that were inputs.

        A column that is not among `values` is no input anyway, and is None where a site lacks it.
        """
        sample, own = self.sample(), {}
        for name, column in columns.items():
            if name not in self.values:
                own[name] = count_repeats(name, column.words.numbered(), False, sample) if column else {}
            elif (kind := self.specs[name]["type"]) == "category" or (
                kind == "number" and not readings[name]["fractions"] and "unit" not in self.specs[name]
            ):
                own[name] = count_repeats(name, self.values[name], kind == "number", sample)
        counts = add_up(gather, own)
        ids = [name for name in counts if is_id(name, counts[name])]
        if set(list(self.values)[1:]) <= set(ids):  # a count of time may be the only input
            ids = [name for name in ids if name not in self.values or self.specs[name]["type"] != "number"]
        for name in ids:
            if name in self.values:
                leave_out(self.specs[name], "id")
            else:
                self.specs[name]["type"] = "id"
        inputs = {name for name in counts if name in self.values and name not in ids}
        tests = len(counts) * len(sample.names)
        scores = {name: likeness(name, counts[name], sample, tests, name in inputs) for name in counts}
        repeated = sorted(
            (name for name in scores if scores[name]), key=lambda name: (name in inputs, -scores[name])
        )
        if repeated and not self.group:
            if (name := repeated[0]) in inputs or not has_small_groups(counts[name]):
                raise InputError(
                    f"the rows that share a value of {name} are alike, as a patient's visits are, so a model would "
                    f"be tested on what it has memorised. Keep them together with --group_column={name}. Or is it "
                    f"no id? {settle(column_line(name, type=self.specs[name]['type']))}"
                )
            self.group = columns[name]
            self.specs[name]["type"] = "id"
        if self.group:
            ids += self._ids_of_groups(
                self.group, [name for name in counts if name in inputs], sample, gather
            )
        return [name for name in ids if name in self.values]

    def _ids_of_groups(self, group: Column, inputs: list[str], sample: Sample, gather: Gather) -> list[str]:
        """A patient's name or second number is an id too, once each of the patient's values counts only once."""
        groups, own = groups_of(group.words.numbered(), self.clients)[sample.rows], {}
        for name in inputs:
            keys = np.full(len(self.clients), np.nan)
            hashes = row_hashes([groups.astype(np.float64), self.values[name][sample.rows]])
            firsts = sample.rows[np.unique(hashes, return_index=True)[1]]
            keys[firsts] = self.values[name][firsts]
            own[name] = count_repeats(name, keys, self.specs[name]["type"] == "number", sample)
        ids = [name for name, counts in add_up(gather, own).items() if is_id(name, counts)]
        for name in ids:
            leave_out(self.specs[name], "id")
        return ids

    def groups(self, finds_copies: bool) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Each row's group or None, and the same for copies alone."""
        copies = by_column = None
        self.has_repeats = finds_copies and has_equal_rows(self._compared())
        if self.has_repeats:
            copies = find_copies(self._compared(), self.clients)
        if self.group:
            by_column = groups_of(self.group.words.numbered(), self.clients)
        return joined(by_column, copies), copies

    def check_group(self, train: np.ndarray, others: np.ndarray) -> list[str]:
        """Refuses a group that the file's own split or clients tear apart. Returns warnings."""
        if not (column := self.group):
            return []
        keys, ignore = column.words.numbered(), settle(column_line(column.name, type="ignore"))
        torn = np.isin(np.arange(len(keys)), crossing(groups_of(keys, self.clients), train, others))
        cure = f"If that is meant, leave group_column out. {ignore}"
        column.refuse(
            torn, f"which is held out, and training rows hold the same. Put them in one split. {cure}"
        )
        by_client, overall = (
            len(np.unique(groups_of(keys, owners))) for owners in (self.clients, 0 * self.clients)
        )
        if by_client == overall:
            return []
        if is_shared_by_clients(keys, self.sample()):
            raise InputError(
                f"rows that share a value of {column.name} are at several clients, so group_column cannot keep them "
                f"together. Give them one client. {cure}"
            )
        return [f"Several clients use the same values of {column.name}. Each is taken to number its own."]

    def check_copies(self, train: np.ndarray, others: np.ndarray) -> list[str]:
        """The same for copies."""
        copies = find_copies(self._compared(), 0 * self.clients) if self.has_repeats else None
        if copies is None or (count := len(crossing(copies, train, others))) <= _NOTED * len(others):
            return []
        fault = f"{count:,} of {len(others):,} held-out rows are copies of a training row, in another split or client"
        if count > max(5, _REFUSED * len(others)):
            raise InputError(
                f"{fault}, so a model would be tested on what it has memorised. Remove the copies. Or are they "
                f"samples of their own? {settle('`copies: independent`')}"
            )
        return [f"{fault}. Each makes the scores a little too good."]
