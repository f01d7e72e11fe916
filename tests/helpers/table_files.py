"""Writes tables in the formats that users have, and reads them as a run does."""

import csv
import datetime
import io
import re
import zipfile
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from dfl_dist.data.settings import DataSettings
from dfl_dist.data.sources.loading import load_dataset
from dfl_dist.errors import InputError

_RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def joined(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def rows_of(**columns):
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def table(**columns):
    return joined(rows_of(**columns))


def quoted(rows, separator=",", **options):
    csv.writer(stream := io.StringIO(), delimiter=separator, **options).writerows(rows)
    return stream.getvalue()


def as_parquet(columns):
    parquet.write_table(pa.table(columns), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def workbook(sheets, hidden=(), merged=()):
    """An .xlsx file of the rows of each sheet. `merged` are ranges such as A2:A5."""

    def cell(value):
        if isinstance(value, bool):
            return f'<c t="b"><v>{value:d}</v></c>'
        if isinstance(value, datetime.date):
            return f'<c s="1"><v>{(value - datetime.date(1899, 12, 30)).days}</v></c>'
        if isinstance(value, datetime.time):
            return f'<c s="2"><v>{(value.hour * 60 + value.minute) / 1440}</v></c>'
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{escape(value)}</t></is></c>'
        return "<c/>" if value is None else f"<c><v>{value}</v></c>"

    link = f'<Relationship Id="{{0}}" Type="{_RELATIONS}/{{1}}" Target="{{2}}.xml"/>'.format
    states = {name: "hidden" if name in hidden else "visible" for name in sheets}
    listed = "".join(f'<sheet name="{name}" state="{states[name]}" r:id="{name}"/>' for name in sheets)
    links = "".join(link(name, "worksheet", f"worksheets/{name}") for name in sheets)
    styles = "".join(f'<xf numFmtId="{number}"/>' for number in (0, 14, 20))
    merges = "".join(f'<mergeCell ref="{span}"/>' for span in merged)
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as book:
        book.writestr("xl/workbook.xml", f"<workbook><sheets>{listed}</sheets></workbook>")
        book.writestr("xl/styles.xml", f"<styleSheet><cellXfs>{styles}</cellXfs></styleSheet>")
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        book.writestr(
            "_rels/.rels", f"<Relationships>{link('a', 'officeDocument', 'xl/workbook')}</Relationships>"
        )
        for name, rows in sheets.items():
            body = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            content = f"<sheetData>{body}</sheetData><mergeCells>{merges}</mergeCells>"
            book.writestr(f"xl/worksheets/{name}.xml", f"<worksheet>{content}</worksheet>")
    return stream.getvalue()


def settings_for(path, **keys):
    usual = {"data_dir": "data", "normalize": "auto", "model": "linear", "seed": 0, "part_keys": {}}
    return DataSettings(dataset=str(path), **usual | keys)


class Loader:
    """Saves a file, or a mapping of files, in a new folder, and loads it. `schema` may be a schema's text."""

    def __init__(self, root):
        self._root, self._count = Path(root), 0

    def save(self, content, name="a.csv"):
        self._count += 1
        folder = self._root / str(self._count)
        for file, data in (content if isinstance(content, dict) else {name: content}).items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(data.encode() if isinstance(data, str) else data)
        return folder if isinstance(content, dict) else folder / name

    def __call__(self, content, name="a.csv", schema=None, **keys):
        schema = str(self.save(schema, "schema.yaml")) if isinstance(schema, str) else schema
        return load_dataset(settings_for(self.save(content, name), schema=schema, **keys))

    def settled(self, content, cause, choice=0, **keys):
        """The data, once the refusal's own line of schema has been given."""
        try:
            self(content, **keys)
        except InputError as error:
            assert re.search(cause, str(error)), error
            return self(content, schema=re.findall("`(.*?)`", str(error))[choice], **keys)
        raise AssertionError("the table was not refused")


def raw_values(data, name):
    """A column's values in the training rows, from the inputs of a table whose first input it is."""
    spec, x = data.encoding["columns"][name], data.train.x.double().numpy()
    return np.where(x[:, 1] if spec.get("gaps") else False, np.nan, x[:, 0] * spec["scale"] + spec["mean"])
