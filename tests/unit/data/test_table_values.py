"""Cells become the values that their writers meant, or the run stops with the line of schema that settles them."""

import datetime
import gzip
import io
import json
import random
import zipfile
from math import nan

import numpy as np
import pyarrow as pa
import pytest
from table_files import Loader, as_parquet, joined, quoted, raw_values, rows_of, workbook

from dfl_dist.data.tables.new_rows import encode_rows, read_new_rows, with_layout
from dfl_dist.errors import InputError

KEYS = {"target_column": "y", "split_column": "s"}
MANY = list(range(20, 40))


@pytest.fixture
def load(tmp_path):
    return Loader(tmp_path)


def columns(cells):
    """These cells as the training rows of the column x."""
    count = len(cells)
    return {
        "x": [*cells, cells[0]],
        "y": ["ab"[n % 2] for n in range(count + 1)],
        "s": ["train"] * count + ["test"],
    }


def text(cells, separator="\t"):
    return joined(rows_of(**columns(cells)), separator)


def days(*dates):
    return [(datetime.date.fromisoformat(date) - datetime.date(1899, 12, 30)).days for date in dates]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["<0.01", "<0.01", "<0.01", "0.4", "≤0.02"], [0.01, 0.01, 0.01, 0.4, 0.02]),
        (["> 89", "45", "90+", ">=18"], [89, 45, 90, 18]),
        (["1", "'--", "[Not Available]", "#DIV/0!", "unknown", ".a", "2"], [1, nan, nan, nan, nan, nan, 2]),
        (["5.5 mmol/L", "7 mmol/l"], [5.5, 7]),
        (["$1,200.50", "($3)", "-$4", "5-"], [1200.5, -3, -4, -5]),
        (["69 mL/min/1.73m2", ">90 mL/min/1.73m²", "7 ml/min/1.73m2"], [69, 90, 7]),
        (["5.35 x10^9/L", "11x10^9/L"], [5.35, 11]),
        (["5.35 10*3/uL", "110 10*3/uL"], [5.35, 110]),
        (["72 /min", "110/min"], [72, 110]),
        (["2020-01-05", "2021-03-04", *["0000-00-00"] * 3], [*days("2020-01-05", "2021-03-04"), *[nan] * 3]),
        (["85-08-29", "01-12-31"], days("1985-08-29", "2001-12-31")),
        (["15/08/19", "31/12/18"], days("2019-08-15", "2018-12-31")),
        ([*[0] * 30, 2174, 27828, 99999, 99999], [*[0] * 30, 2174, 27828, 99999, 99999]),
        (["55%", "7.5 %"], [55, 7.5]),
        (["08:30", "8:45 PM", "12:15 am", "23:59:24"], [8.5, 20.75, 0.25, 23.99]),
        (["Yes", "no", "TRUE", ""], [1, 0, 1, nan]),
        (
            ["2024-01-02", "2024-01-31T00:00:00Z", "2024-03-01 01:00+01:00"],
            days("2024-01-02", "2024-01-31", "2024-03-01"),
        ),
        (["2024-01", "2023-12"], days("2024-01-01", "2023-12-01")),
        (["2/1/2024", "31/01/2024"], days("2024-01-02", "2024-01-31")),
        (["1/2/24", "1/31/99"], days("2024-01-02", "1999-01-31")),
        (
            ["12/31/45", "1/2/66", "1/2/71", "1/2/01"],
            days("1945-12-31", "1966-01-02", "1971-01-02", "2001-01-02"),
        ),
        (["02.01.2024", "31 Jan 2024", "2024/03/01"], days("2024-01-02", "2024-01-31", "2024-03-01")),
        (
            ["March 5, 2024", "31DEC1999", "5-Mar-24 6:00 PM"],
            np.add(days("2024-03-05", "1999-12-31", "2024-03-05"), [0, 0, 0.75]),
        ),
    ],
    ids=lambda value: str(value[0]),
)
def test_cells_with_one_reading(load, cells, values):
    np.testing.assert_allclose(raw_values(load(text(cells), **KEYS), "x"), values, rtol=0, atol=5e-3)


@pytest.mark.parametrize(
    ("cells", "cause", "choice", "values"),
    [
        (["1,250", "2,500"], "two ways", 0, [1250, 2500]),
        (["1,250", "2,500"], "two ways", 1, [1.25, 2.5]),
        (["1/2/2024", "3/4/2024"], "Which comes first", 0, days("2024-02-01", "2024-04-03")),
        (["1/2/2024", "3/4/2024"], "Which comes first", 1, days("2024-01-02", "2024-03-04")),
        (["12/31/65", "1/2/60"], "century", 0, days("1965-12-31", "1960-01-02")),
        ([*MANY, *["n.d."] * 30], "'n.d.' in row 22 .*not a number", 0, [*MANY, *[nan] * 30]),
        ([*MANY, -999, "-999.0"], "mark for missing", 0, [*MANY, nan, nan]),
        ([*MANY, 999, 999], "mark for missing", 1, [*MANY, 999, 999]),
        ([*MANY, 7777, 9999, 7777, 9999], "mark for missing", 0, [*MANY, *[nan] * 4]),
        ([*MANY, "999.90", 999.9], "mark for missing", 0, [*MANY, nan, nan]),
        ([*MANY, 9999], "mark for missing", 0, [*MANY, nan]),
        *(
            (["2020-01-05", "2021-03-04", odd, odd], cause, 0, [*days("2020-01-05", "2021-03-04"), nan, nan])
            for odd, cause in (
                ("9999-12-31", "mark for"),
                ("1 Jan 1900", "mark for"),
            )
        ),
        (
            [f"12/31/{year}" for year in range(20, 80, 3)],
            "century",
            0,
            days(*(f"19{year}-12-31" for year in range(20, 80, 3))),
        ),
        (
            [*(f"2020-01-{day}" for day in range(10, 30)), "pending"],
            "not a date",
            0,
            [*days(*(f"2020-01-{day}" for day in range(10, 30))), nan],
        ),
        (["15-08-29", "19-01-02"], "Which comes first", 2, days("2015-08-29", "2019-01-02")),
        (["15.08.19", "19.01.02"], "Which comes first", 0, days("2019-08-15", "2002-01-19")),
        ([*MANY, "70 kg"], "only some numbers", 0, [*MANY, 70]),
    ],
    ids=lambda value: str(value)[-16:],
)
def test_cells_with_two_readings_are_settled_by_the_printed_line(load, cells, cause, choice, values):
    data = load.settled(text(cells), cause, choice, **KEYS)
    np.testing.assert_allclose(raw_values(data, "x"), values, rtol=0, atol=5e-3)


@pytest.mark.parametrize(
    "cells",
    [
        ["0042", "042", "389", "0389"],
        ["AA", "Aa", "aa"],
        ["1", "2", "2a", "3"],
        ["<=50", ">50"],
        ["<5", "5", ">5"],
        ["<1", "1", "2", ">2"],
        ["250.0", "250.00", "250.01", "V45"],
        ["+", "-"],
        ["none", "mild"],
        [str(2**63 + n) for n in range(3)],
    ],
    ids=str,
)
def test_codes_stay_apart(load, cells):
    data = load(text(cells * 8), **KEYS)
    assert sorted(data.encoding["columns"]["x"]["values"]) == sorted(cells)
    assert len(set(map(tuple, data.train.x.tolist()))) == len(cells)


def test_a_file_may_declare_its_categories_and_a_label_that_means_none(load):
    data = load(
        as_parquet(columns([1, 2, 3]) | {"x": pa.array([1, 2, 3, 1]).dictionary_encode()}),
        "a.parquet",
        **KEYS,
    )
    assert data.train.x.tolist() == np.eye(3).tolist()
    features = {"y": {"names": ["low", "high"], "_type": "ClassLabel"}}
    labelled = pa.table(columns([1.5, 2, 3, 4]) | {"y": [0, -1, 1, 1, 0]})
    labelled = labelled.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    data = load(as_parquet(labelled), "a.parquet", **KEYS)
    assert [data.classes[n] for n in data.train.y] == ["low", "high", "high"]


def test_labels_of_plus_and_minus_one_and_large_client_ids(load):
    lines = [
        f'{{"site": {2**63 + n % 3}, "x": {n / 2}, "y": "{("-1", "+1", "1", "-1.0")[n % 4]}"}}\n'
        for n in range(24)
    ]
    data = load("".join(lines), "a.jsonl", target_column="y", client_column="site")
    assert (data.classes, data.client_names) == (["-1", "1"], [str(2**63 + n) for n in range(3)])


def test_percentages_agree_across_formats_and_with_new_rows(load):
    shares = [55, 20, 70, 35]
    signed = text([f"{share}%" for share in shares])
    for bare in ([share / 100 for share in shares], shares):
        data = load({"a.tsv": signed, "b.xlsx": workbook({"b": rows_of(**columns(bare))})}, **KEYS)
        np.testing.assert_allclose(raw_values(data, "x"), shares * 2, rtol=1e-6)
        for encoding in (data.encoding, load(text(bare), **KEYS).encoding):
            for new in (["55%"], bare[:1]):
                assert encode_rows({"x": new}, encoding).item() == pytest.approx(data.train.x[0, 0].item())
    files = {"a.tsv": signed, "b.tsv": text([3, 5])}
    np.testing.assert_allclose(
        raw_values(load.settled(files, "percent sign", **KEYS), "x")[4:], [3, 5], rtol=1e-5
    )
    with pytest.raises(InputError, match=r"'9 lb' in row 2 of b\.tsv.*in lb, but the column is in kg"):
        load({"a.tsv": text([f"{n} kg" for n in MANY]), "b.tsv": text(["9 lb"])}, **KEYS)


def test_new_rows_are_read_by_the_conventions_of_training(load):
    data = load(text(["1,25", "2,75"], ";"), **KEYS)
    assert encode_rows([{"x": "1,250"}], data.encoding).tolist() == [[-1]]
    assert encode_rows({"x": ["2.75", 1.25, 2.375]}, data.encoding).tolist() == [[1], [-1], [0.5]]
    assert read_new_rows(load.save("x\n1,250\n"), data.encoding).x.tolist() == [[-1]]
    other = load.save("id\tx\na\t1,250\n")
    with pytest.raises(InputError, match="two ways"):
        read_new_rows(other, data.encoding)
    assert read_new_rows(
        other, with_layout(data.encoding, str(load.save("file: {decimal: ','}")))
    ).x.tolist() == [[-1]]
    dated = load(text(["1/31/2024", "2/2/2024"]), **KEYS).encoding
    assert encode_rows({"x": ["2/1/2024"]}, dated).item() == encode_rows({"x": [45323]}, dated).item() == 0


def test_a_placeholder_in_new_rows_is_refused_unless_training_had_it_as_a_value(load):
    encoding, new = load(text(MANY), **KEYS).encoding, load.save("x\n30\n-999\n")
    with pytest.raises(InputError, match="'-999' in row 3, far from the training rows"):
        read_new_rows(new, encoding)
    for entry, value in (("missing: [-999]", 0), ("type: number", (-999 - np.mean(MANY)) / np.std(MANY))):
        declared = with_layout(encoding, str(load.save(f"columns: {{x: {{{entry}}}}}")))
        assert read_new_rows(new, declared).x[1].item() == pytest.approx(value)
    gains = load(text([*[0] * 300, 2174, 27828, 99999, 99999]), **KEYS)
    assert encode_rows({"x": [99999]}, gains.encoding).item() == gains.train.x.max().item()


def test_new_dates_keep_the_order_of_training(load):
    for cells in (["15.08.19", "31.12.18"], ["19-08-15", "85-01-01"]):
        data = load(text(cells), **KEYS)
        assert encode_rows({"x": cells[:1]}, data.encoding).item() == data.train.x[0].item() == 1


def test_an_export_with_a_rule_in_a_zip_with_a_readme_is_the_clean_table(load):
    clean = text(MANY)
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("d/a.csv", clean.replace("\n", "\n---\t-\t-----\n", 1))
        archive.writestr("d/README.txt", "About")
    data = load(packed.getvalue(), "a.zip", schema=r"file: {separator: \t}", **KEYS)
    assert data.fingerprint == load(clean, **KEYS).fingerprint


def random_columns(rng, count):
    """Typed values, with gaps, by a heading that starts with their type."""
    first = datetime.date(1975, 1, 1)
    makers = {
        "amount": lambda: round(rng.gauss(0, 2000), 2),
        "count": lambda: rng.randrange(15),
        "date": lambda: first + datetime.timedelta(rng.randrange(15_000)),
        "flag": lambda: rng.random() < 0.5,
        "share": lambda: rng.randrange(20, 90) / 100,
        "time": lambda: datetime.time(rng.randrange(1, 24), rng.randrange(60)),
        "word": lambda: rng.choice(["é, b", 'c "d"', "007", "7", "=1;2"]),
    }
    kinds = sorted(rng.choices(list(makers), k=4))
    gaps = [rng.choice([0, 0.2]) for _ in kinds]
    return {
        f"{kind} {n}": [None if rng.random() < gaps[n] else makers[kind]() for _ in range(count)]
        for n, kind in enumerate(kinds)
    }


def expected_inputs(values, train):
    """The inputs of all rows, by the first `train` ones."""
    found = []
    for name, cells in values.items():
        gaps = np.array([cell is None for cell in cells])
        if name.startswith("word"):
            found += [[cell == word for cell in cells] for word in sorted(set(cells[:train]) - {None})]
        else:
            number = {"date": datetime.date.toordinal, "time": lambda t: t.hour + t.minute / 60}.get(
                name[:4], float
            )
            x = np.array([nan if cell is None else number(cell) for cell in cells])
            found.append(np.nan_to_num((x - np.nanmean(x[:train])) / np.nanstd(x[:train])))
        found += [gaps] if gaps[:train].any() else []
    return np.array(found, float).T


def saved(rng, values):
    """The content and name of a file with these columns, in a random format and with random conventions."""
    values = dict(rng.sample(list(values.items()), len(values)))
    form = rng.choice(["csv", "csv", "csv", "parquet", "xlsx", "jsonl", "json"])
    if form == "parquet":
        return as_parquet(values), "a.parquet"
    if form == "xlsx":
        return workbook({"a": rng.choice([[], [["Our study"], []]]) + rows_of(**values)}), "a.xlsx"
    if form != "csv":
        lines = [
            json.dumps(dict(zip(values, row, strict=True)), default=str) for row in rows_of(**values)[1:]
        ]
        return (f"[{','.join(lines)}]" if form == "json" else "\n".join(lines)), f"a.{form}"
    marks = str.maketrans(",.", rng.choice([",.", ".,", " ,", "'."]))
    amount, date = (
        rng.choice(["{:.2f}", "{:,.2f}", "{:,.2f} €"]),
        rng.choice(["%F", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y"]),
    )
    flags, time = (
        rng.choice([("no", "yes"), ("FALSE", "TRUE"), "01"]),
        rng.choice(["%H:%M", "%I:%M %p", "%T"]),
    )
    writers = {
        "amount": lambda value: amount.format(value).translate(marks),
        "date": lambda value: value.strftime(date),
        "flag": flags.__getitem__,
        "share": rng.choice(["{:.0%}".format, lambda value: f"{value:.2f}".translate(marks)]),
        "time": lambda value: value.strftime(time),
    }
    gap, spell = (
        rng.choice(["", "NA", "?", "null"]),
        rng.choice([str, str.upper, lambda name: name.replace(" ", "_")]),
    )
    cells = {
        spell(name): [gap if cell is None else writers.get(name.split()[0], str)(cell) for cell in column]
        for name, column in values.items()
    }
    rows = (
        rng.choice([[], [["Our study"], []]])
        + rows_of(**cells)
        + rng.choice([[], [[], ["Fonte: il registro"]]])
    )
    content = quoted(
        rows, rng.choice(",;\t|"), lineterminator=rng.choice(["\n", "\r\n"]), quoting=rng.choice([0, 1])
    )
    content = content.encode(rng.choice(["utf-8", "utf-8-sig"]))
    return (gzip.compress(content), "a.csv.gz") if rng.random() < 0.2 else (content, "a.csv")


@pytest.mark.parametrize("seed", range(80))
def test_random_tables_give_the_same_inputs_in_every_format(load, seed):
    rng = random.Random(seed)
    values = random_columns(rng, 70)
    expected = expected_inputs(values, 40)
    roles = {"y": ["ab"[n % 2] for n in range(45)], "s": ["train"] * 40 + ["test"] * 5}
    data = load(*saved(rng, {name: cells[:45] for name, cells in values.items()} | roles), **KEYS)
    np.testing.assert_allclose(np.concatenate([data.train.x, data.test.x]), expected[:45], atol=1e-5)
    new = {name: cells[45:] for name, cells in values.items()}
    np.testing.assert_allclose(
        read_new_rows(load.save(*saved(rng, new)), data.encoding).x, expected[45:], atol=1e-5
    )
    np.testing.assert_allclose(encode_rows(new, data.encoding), expected[45:], atol=1e-5)
