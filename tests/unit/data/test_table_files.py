"""A table gives the same samples however it was laid out and saved, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from table_files import Loader, as_parquet, joined, quoted, rows_of, settings_for, table, workbook

from dfl_dist.data.sources.loading import load_dataset
from dfl_dist.data.tables import is_table
from dfl_dist.data.tables.new_rows import encode_sets, read_new_rows
from dfl_dist.errors import InputError

CLEAN = """site,dose mg,pain,sick,split
007,1.5,none,no,train
007,-3.5,sharp,yes,train
NA,,sharp,no,train
=1+1,1202,,yes,train
<b>,0.5,dull,yes,val
NA,2,burning,no,test
007,,none,yes,test
"""
ROWS = list(csv.reader(CLEAN.splitlines()))
KEYS = {"target_column": "sick", "client_column": "site", "split_column": "split"}


@pytest.fixture
def load(tmp_path):
    return Loader(tmp_path)


def test_columns_become_inputs_by_the_training_rows_alone(load):
    data = load(CLEAN, **KEYS)
    mean, deviation = np.mean([1.5, -3.5, 1202]), np.std([1.5, -3.5, 1202])
    a, b, c, d, e = (np.array([1.5, -3.5, 1202, 0.5, 2]) - mean) / deviation
    # dose, dose is missing, pain is none, is sharp, is missing
    train = [[a, 0, 1, 0, 0], [b, 0, 0, 1, 0], [0, 1, 0, 1, 0], [c, 0, 0, 0, 1]]
    np.testing.assert_allclose(data.train.x, train, rtol=1e-6)
    np.testing.assert_allclose(data.val.x, [[d, 0, 0, 0, 0]], rtol=1e-6)
    np.testing.assert_allclose(data.test.x, [[e, 0, 0, 0, 0], [0, 1, 1, 0, 0]], rtol=1e-6)
    assert (data.task, data.classes, data.train.y.tolist()) == ("classification", ["no", "yes"], [0, 1, 0, 1])
    assert data.client_names == ["007", "=1+1", "NA"]
    assert [part.client.tolist() for part in (data.train, data.val, data.test)] == [
        [0, 0, 2, 1],
        [-1],
        [2, 0],
    ]
    assert json.loads(json.dumps(data.encoding)) == data.encoding
    assert "categories, with an input for each: pain (2)" in data.notes


def typed(rows):
    return [[row[0], float(row[1]) if row[1] else None, row[2] or None, *row[3:]] for row in rows]


def as_json_lines(rows):
    return "".join(json.dumps(dict(zip(ROWS[0], row, strict=True))) + "\n" for row in rows)


def zipped(name, content):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return stream.getvalue()


SHEET = [ROWS[0], *typed(ROWS[1:])]
COLUMNS = dict(zip(ROWS[0], zip(*SHEET[1:], strict=True), strict=True))
GERMAN = joined(ROWS, ";").replace(".5", ",5").replace("1202", "1.202")
TWINS = {
    "semicolons.csv": GERMAN,
    "hint.csv": "sep=;\n" + GERMAN,
    "tabs.TSV": joined(ROWS, "\t"),
    "bom.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": joined(ROWS, "\t").encode("utf-8-sig"),
    "title.csv": "Étude, 2024\n\nTarget,sick,,,\n".encode() + CLEAN.encode(),
    "gaps.csv": CLEAN.replace("train\n", "train\n\n,,,,\n  \n") + "Total,1202.5,,,\n",
    "missing.csv": CLEAN.replace("NA,,", "NA,NA,").replace("1202,,", "1202,n/a,").replace("007,,", "007,?,"),
    "case.csv": CLEAN.upper().replace("DOSE MG", "Dose_mg"),
    "one-case.csv": CLEAN.replace("sharp,yes,train", " Sharp ,YES.,Train"),
    "order.csv": joined(row[::-1] for row in ROWS),
    "spaced.csv": joined(([f'"{cell}"' for cell in row] for row in ROWS), ", "),
    "thousands.csv": CLEAN.replace("1202", '"1,202.0"').replace("-3.5", "−3.5"),
    "accounts.csv": CLEAN.replace("-3.5", "(3.5)"),
    "units.csv": joined([ROWS[0], *([r[0], r[1] and f"{r[1]} mg", *r[2:]] for r in ROWS[1:])]),
    "pandas.csv": joined([n or "", *row] for n, row in enumerate(ROWS)),
    "ends.csv": CLEAN.replace("\n", ",\n").replace("split,", "split"),
    "notes.csv": CLEAN + "\nQuelle: unser Register\n* seit 2020, ohne Gewähr\n",
    "totals.csv": GERMAN + "Gesamt;1202,5;;;\n;;;;\nStand: Mai;;;;\n",
    "comments.csv": "#Site,Dose,Pain,Sick,Split\n# by hand\n" + CLEAN.replace("<b>", "# checked\n<b>"),
    "numpy.csv": "# " + CLEAN,
    "unit-row.csv": CLEAN.replace("split\n", "split\n,[mg],,,\n"),
    "again.csv": CLEAN.replace("<b>", joined(ROWS[:1]) + "<b>"),
    "r.tsv": joined([ROWS[0], *([f'"{n}"', *row] for n, row in enumerate(ROWS[1:], 1))], "\t"),
    "r.txt": quoted([ROWS[0], *([n, *row] for n, row in enumerate(ROWS[1:], 1))], " ", quoting=csv.QUOTE_ALL),
    "a.csv.gz": gzip.compress(CLEAN.encode()),
    "a.tsv.bz2": bz2.compress(joined(ROWS, "\t").encode()),
    "a.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "a.zip": zipped("rows.csv", CLEAN),
    "a.jsonl.xz": lzma.compress(as_json_lines(ROWS[1:]).encode()),
    "a.parquet": as_parquet(COLUMNS | {"pain": pa.array(COLUMNS["pain"]).dictionary_encode()}),
    "a.json": json.dumps([dict(zip(ROWS[0], row, strict=True)) for row in typed(ROWS[1:])], indent=2),
    "a.xlsx": workbook({"notes": [["Read me"]] * 20, "rows": [["A study"], *SHEET, [], ["Source: ours"]]}),
    "hidden.xlsm": workbook({"old": SHEET + SHEET[1:], "new": SHEET}, hidden=["old"]),
    "codebook.xlsx": workbook(
        {"book": [["name", "meaning"], *([n, "?"] for n in ROWS[0] * 3)], "rows": SHEET}
    ),
    "merged.xlsx": workbook({"a": [*SHEET[:2], [None, *SHEET[2][1:]], *SHEET[3:]]}, merged=["A2:A3"]),
    "a.jsonl": as_json_lines(typed(ROWS[1:])),
    "mixed.jsonl": as_json_lines(typed(ROWS[1:4])) + "\n" + as_json_lines(ROWS[4:]).replace("pain", "Pain"),
}


@pytest.mark.parametrize("name", TWINS)
def test_an_untidy_twin_gives_the_clean_result(load, name):
    assert load(TWINS[name], name, **KEYS).fingerprint == load(CLEAN, **KEYS).fingerprint


@pytest.mark.parametrize("name", TWINS)
def test_a_stored_schema_reads_an_untidy_twin(load, name):
    data, file = load(CLEAN, **KEYS), load.save(TWINS[name], name)
    resumed = load_dataset(settings_for(file, schema=data.encoding, **KEYS))
    assert (resumed.fingerprint, resumed.encoding) == (data.fingerprint, data.encoding)
    x = read_new_rows(file, data.encoding).x.tolist()
    assert x == [row for part in (data.train, data.val, data.test) for row in part.x.tolist()]


@pytest.mark.parametrize(
    ("content", "name", "cause", "choice"),
    [
        (CLEAN.replace("pain", "douleur aiguë").encode("cp1252"), "a.csv", "line 1 is not UTF-8", 0),
        (CLEAN.encode("utf-16"), "a.csv", "line 1 is not UTF-8", 1),
        (workbook({"final": SHEET, "draft": SHEET[:4]}), "a.xlsx", "sheets final, draft", 0),
        (CLEAN + "7,checked\n", "a.csv", "row 9 has 2 cell", 0),
        (CLEAN.replace("dull", '"dull').replace("burning", 'burning"'), "a.csv", "quote in row 6", 0),
        ({"a.csv": CLEAN, "b.sav": "?"}, "", "b.sav cannot be read", 0),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_the_line_of_schema_in_a_refusal_settles_it(load, content, name, cause, choice):
    data = load.settled(content, cause, choice, name=name, **KEYS)
    assert len(data.test.y) == 2 and sorted(map(sorted, data.train.x.tolist())) == sorted(
        map(sorted, load(CLEAN, **KEYS).train.x.tolist())
    )


def test_a_file_without_headings_is_not_read_by_its_first_row(load):
    rows = [(7.4, 3, "m", 1), *((n / 4, 5 + n % 7, "mf"[n % 2], n % 3 // 2) for n in range(60))]
    data = load.settled(joined(rows), "may have no headings", target_column="3")
    assert data.classes == ["0", "1"] and len(data.train.y) + len(data.test.y) == 61
    years = load(
        joined([("y", 2020, 2021, 2022), *(("ab"[n % 2], n / 2, n % 3, 2) for n in range(9))]),
        target_column="y",
    )
    assert years.encoding["order"] == ["2020", "2021", "2022"]


def test_repeated_headings_are_numbered_and_dropped_together(load):
    rows = [[*row, extra, extra] for row, extra in zip(ROWS, ["Done?", *"abababa"], strict=True)]
    assert load(joined(rows), drop_columns="Done?", **KEYS).fingerprint == load(CLEAN, **KEYS).fingerprint
    assert {"Done?", "Done?.1"} <= load(joined(rows), **KEYS).encoding["columns"].keys()


@pytest.mark.parametrize("label", ["Summe", "合计", "Итого", ""])
def test_totals_are_known_by_their_values(load, label):
    days = np.random.default_rng(0).integers(1, 30, 40)
    rows = rows_of(ward=list("xyzw" * 10), days=days, cost=400.5 * days + days % 7)
    footer = [[label, days.sum(), sum(row[2] for row in rows[1:])]]
    footer += [["Mittel", days.mean(), footer[0][2] / 40]] if label == "Summe" else []
    clean, summed = (load(joined(each), target_column="cost") for each in (rows, rows + footer))
    assert summed.fingerprint == clean.fingerprint and "totals or notes: row 42" in summed.notes[0]
    outlier = load(joined([*rows, ["v", 900, 5]]), target_column="cost")
    assert len(outlier.train.y) + len(outlier.test.y) == 41


def test_statistics_below_ids_are_no_patients(load):
    age, bmi = np.random.default_rng(0).normal([[50], [26]], [[15], [4]], (2, 60)).round(1)
    rows = rows_of(id=[f"P{n}" for n in range(60)], age=age, bmi=bmi, y=[0, 1] * 30)
    footer = [["Moyenne", age.mean().round(1), bmi.mean().round(2), 0.5], ["Écart type", 15, 4, 0.5]]
    clean, longer = (load(joined(each), target_column="y") for each in (rows, rows + footer))
    assert longer.fingerprint == clean.fingerprint
    typical = load(joined([*rows, ["P60", *footer[0][1:3], 1]]), target_column="y")
    assert len(typical.train.y) + len(typical.test.y) == 61


def test_a_tsv_of_sentences_keeps_its_quotes(load):
    lines = ['"a speech begins', "and goes on", 'until it ends"', '"so" he said', "bye"]
    data = load(
        joined(rows_of(text=lines, who="ababa"), "\t"), "a.tsv", text_column="text", model="transformer"
    )
    assert sum(int((part.y >= 0).sum()) for part in (data.train, data.test)) == len("".join(lines))
    saved = quoted(rows_of(text=["two\nlines", 'a "b"', "c", "d", "e"], who="ababa"), "\t")
    data = load(saved, "a.tsv", text_column="text", model="transformer")
    assert sum(int((part.y >= 0).sum()) for part in (data.train, data.test)) == 17


def test_parquet_in_shards_and_partitions_is_one_table(load):
    def part(rows, without=()):
        return as_parquet(
            {name: [cells[n] for n in rows] for name, cells in COLUMNS.items() if name not in without}
        )

    clean = load(CLEAN, **KEYS)
    for names in (
        ["part-00000-ab.snappy", "part-00001-ab.snappy"],
        ["data-00000-of-00002", "data-00001-of-00002"],
    ):
        files = {
            f"{names[0]}.parquet": part(range(3)),
            f"{names[1]}.parquet": part(range(3, 7)),
            "_SUCCESS": "",
        }
        assert load(files, **KEYS).fingerprint == clean.fingerprint
        assert load(files, target_column="sick", split_column="split").client_names is None
    pains = {"none": [0, 6], "sharp": [1, 2], "__HIVE_DEFAULT_PARTITION__": [3], "dull": [4], "burning": [5]}
    data = load({f"pain={pain}/x-0.parquet": part(rows, ["pain"]) for pain, rows in pains.items()}, **KEYS)
    assert sorted(data.train.x.tolist()) == sorted(clean.train.x.tolist())


def test_no_sites_file_is_left_out_in_silence(load):
    rows = table(x=range(5), y="ababa")
    files = {"a.csv": rows, "b.csv.gz": gzip.compress(rows.encode()), "c.txt": rows, "README.md": "Ours"}
    data = load(files, target_column="y")
    assert data.client_names == ["a", "b", "c"] and "left out, as they are no tables: README.md" in data.notes
    with pytest.raises(InputError, match=r"c\.csv has none of train, val and test"):
        load({"a_train.csv": rows, "b_train.csv": rows, "c.csv": rows}, target_column="y")


@pytest.mark.parametrize(
    ("old", "new"), [("0.5", "0.6"), ("=1+1", "=1+2"), ("sharp", "stab"), ("yes", "yeah")]
)
def test_the_fingerprint_covers_validation_rows_and_names(load, old, new):
    assert load(CLEAN.replace(old, new), **KEYS).fingerprint != load(CLEAN, **KEYS).fingerprint


def test_a_folder_has_a_table_for_each_split(load, caplog):
    def rows(split):
        return [row[:4] for row in ROWS if row[4] in (split, "split")]

    files = {
        "My_Train.csv": joined(rows("train"), ";").replace(".", ","),
        "my-val.tsv": joined(rows("val"), "\t"),
    }
    files |= {
        "my test.csv": joined(row[::-1] for row in rows("test")),
        "submission.csv": "id\n1",
        "info.json": "",
    }
    data = load(files, target_column="sick", client_column="site")
    assert "submission.csv" in caplog.text and data.fingerprint == load(CLEAN, **KEYS).fingerprint


@pytest.mark.parametrize(
    ("names", "clients", "tests"),
    [
        (["007", "Val d'Or"], ["007", "Val d'Or"], [0, 1]),
        (["train/b", "train/a", "test/b"], ["a", "b"], [1] * 5),
        (["b/train", "a/train", "a/test"], ["a", "b"], [0] * 5),
        (["b_train", "a_train", "b_test"], ["a", "b"], [1] * 5),
    ],
)
def test_a_folder_has_a_table_for_each_client(load, tmp_path, names, clients, tests):
    data = load({f"{name}.csv": table(x=range(5), y="ababa") for name in names}, target_column="y")
    assert (data.client_names, data.test.client.tolist()) == (clients, tests) and is_table(tmp_path / "1")


def test_the_test_set_is_a_share_of_each_clients_classes_whatever_the_seed(load):
    text = table(
        x=np.arange(61) / 2, y=[0] * 30 + [1] * 10 + [0, 1] * 10 + [0], site="a" * 40 + "b" * 20 + "c"
    )
    keys = {"target_column": "y", "client_column": "site", "test_fraction": 0.5}
    data = load(text, **keys)
    assert np.bincount(2 * data.test.client + data.test.y.numpy()).tolist() == [15, 5, 5, 5]
    assert np.bincount(data.train.client).tolist() == [20, 10, 1]
    assert abs(data.train.x.mean()) < 1e-6 and data.fingerprint == load(text, **keys, seed=9).fingerprint


@pytest.mark.parametrize(
    ("targets", "wanted", "task", "first"),
    [
        ({"y": [2, 10] * 60}, "auto", "classification", 0),
        ({"y": list(range(24)) * 5}, "auto", "classification", 0),
        ({"y": range(100, 220)}, "auto", "regression", [100]),
        ({"y": [0.5, 1] * 60}, "auto", "regression", [0.5]),
        ({"y": [2, 10] * 60}, "regression", "regression", [2]),
        ({"y": [1.5, 0.5] * 60}, "classification", "classification", 1),
        ({"y": [1, 0] * 60, "z": ["no", "yes"] * 60}, "auto", "multilabel", [1, 0]),
        ({"y": [1, 0] * 60, "z": [2, 0] * 60}, "auto", "regression", [1, 2]),
    ],
)
def test_the_targets_give_the_task(load, targets, wanted, task, first):
    text = table(x=range(120), split=["train"] * 100 + ["test"] * 20, **targets)
    data = load(text, target_column=", ".join(targets), split_column="split", task=wanted)
    assert (data.task, data.train.y[0].tolist()) == (task, first)


def test_a_wide_table_is_described_briefly_and_keeps_its_order(load):
    columns = {f"gene{n}": [0, 1, n] for n in range(1000)}
    data = load(table(**columns, y="aba", s=["train", "train", "test"]), target_column="y", split_column="s")
    assert data.test.x[0].tolist() == list(range(-1, 1999, 2)) and len("".join(data.notes)) < 600


def test_texts_become_characters_that_are_each_predicted_once(load, tmp_path):
    rows = [("abcab", "train"), ("", "train"), ("c", "train"), ("az", "test")]
    text = "".join(json.dumps({"line": line, "s": split}) + "\n" for line, split in rows)
    data = load(text, "a.jsonl", text_column="line", split_column="s", max_length=3, model="transformer")
    assert (data.task, data.classes) == ("next-token", ["<start>", "<unknown>", "a", "b", "c"])
    assert data.train.x.tolist() == [[0, 2, 3], [4, 2, 0], [0, 0, 0]]
    assert data.train.y.tolist() == [[2, 3, 4], [2, 3, -100], [4, -100, -100]]
    assert (data.test.x.tolist(), data.test.y.tolist()) == ([[0, 2, 0]], [[2, 1, -100]])
    again = encode_sets(tmp_path / "1" / "a.jsonl", data.encoding, "s")
    assert again["test"].y.tolist() == data.test.y.tolist()


def test_a_text_is_held_out_whole(load):
    data = load(
        table(line=[letter * 9 for letter in "abcde"]), text_column="line", max_length=2, model="transformer"
    )
    assert data.test.y[data.test.y >= 0].tolist() == [1] * 9 and len(data.train.y) == 20


def test_every_new_row_is_answered_and_named(load):
    encoding = load(CLEAN, **KEYS).encoding
    new = read_new_rows(load.save("id,pain,dose mg\n007,none,\n,,\n\nP9,,\n,,\n"), encoding)
    assert new.x.tolist() == [[0, 1, 1, 0, 0], [0, 1, 0, 0, 1]]
    assert new.identity == {"row": ["1", "2"], "id": ["007", "P9"]}
    bare = read_new_rows(load.save("pain,dose mg\n,\nnone,\n\n,\n"), encoding)
    assert bare.x.tolist() == [[0, 1, 0, 0, 1], [0, 1, 1, 0, 0], [0, 1, 0, 0, 1]]
    assert (
        len(
            read_new_rows(
                load.save(as_parquet({"pain": [None, "none"], "dose mg": [None, 1]}), "a.parquet"), encoding
            )
        )
        == 2
    )
    one_column = load(table(x=[1.5, 2, 3, 4, 5], y="ababa"), target_column="y").encoding
    assert len(read_new_rows(load.save("x\n1\n\n2\n"), one_column)) == 3
    with pytest.raises(InputError, match="has no column sick"):
        encode_sets(load.save("pain,dose mg\nnone,1\n"), encoding, None)
    with pytest.raises(InputError, match="'maybe' in row 2, which is none of the model's classes"):
        encode_sets(load.save("pain,dose mg,sick\nnone,1,maybe\n"), encoding, None)


@pytest.mark.parametrize(
    ("text", "keys", "cause"),
    [
        (CLEAN, {"target_column": None}, "target_column.* The columns are site, dose mg, pain, sick, split"),
        (CLEAN, {"target_column": "sik"}, r"no column sik\. Did you mean sick\?"),
        (CLEAN, {"drop_columns": ["pain", "dose mg"]}, "no column is left"),
        (CLEAN, {"drop_columns": "Sick"}, "both target_column and drop_columns"),
        (CLEAN, {"text_column": "pain"}, "needs a pretrained"),
        (CLEAN, {"task": "per-position"}, "cannot be learned from a target_column"),
        (CLEAN, {"task": "regression", "target_column": "pain"}, "'sharp' in row 3 .*not a number"),
        (CLEAN, {"target_column": "sick,pain"}, "there are words in pain"),
        ("Title\n\n" + CLEAN.replace("\nNA,2", "\n\n  \nNA,two"), {}, "dose mg holds 'two' in row 11,"),
        (CLEAN.replace("1202", "inf"), {}, "'inf' in row 5"),
        (
            CLEAN.replace("sharp,no", "sharp,NA"),
            {},
            "sick holds 'NA' in row 4, but every row needs its target",
        ),
        (CLEAN.replace("<b>", ""), {}, "site is empty in row 6"),
        (CLEAN.replace("val", "tset"), {}, r"'tset' in row 6.* Did you mean test\?"),
        (CLEAN.replace("1202", "1,202"), {}, "row 5 has 6 cell"),
        (CLEAN.replace("val", '"val'), {}, "quote in row 6 is not closed"),
        (CLEAN.replace("dull", '"dull').replace("burning", '"so" bad'), {}, "quote in row 6"),
        (CLEAN.replace("sharp,yes", "sharp,1"), {}, "two classes as 1, no, yes"),
        (CLEAN.replace("pain", "site"), {}, "two columns have the heading site"),
        (joined(ROWS, ";").replace(".5", "").replace("1202", "1,202"), {}, "'1,202' in row 5, .* two ways"),
        (joined(ROWS, ";").replace(".5", "").replace("1202", "1.202"), {}, "'1.202' in row 5, .* two ways"),
        (
            joined([ROWS[0], *([*r[:2], "1/2/2024", *r[3:]] for r in ROWS[1:])]),
            {},
            "two ways. Which comes first",
        ),
        (CLEAN.replace("train", "test"), {}, "no training rows"),
        (joined(ROWS[:1]), {}, "no rows below"),
        ("", {}, "is empty"),
        ({"a.csv": CLEAN, "b.csv": CLEAN.replace("pain", "pains")}, {}, "b.csv has no column pain"),
        ({"a.csv": CLEAN, "b.csv": CLEAN.replace("1202", "x")}, {}, "row 5 of b.csv"),
        ({"a.csv": CLEAN, "a.tsv": CLEAN}, {}, "count twice"),
        ({"a.jsonl": '{"a": 1}\n\n{"a": \n'}, {}, "row 3 is not a JSON object"),
        ({"a.parquet": CLEAN}, {}, r"cannot be read as a \.parquet"),
        ({"a.xlsx": CLEAN}, {}, "cannot be read as a workbook"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_refusals_name_the_cause(load, text, keys, cause):
    with pytest.raises(InputError, match=cause):
        load(text, **KEYS | keys)


def test_keys_without_a_meaning_are_refused_or_warned_of(load, caplog):
    with pytest.raises(InputError, match="target_column is for tables"):
        load_dataset(settings_for("digits", target_column="y"))
    load(CLEAN, **KEYS, max_length=5, test_fraction=0.3, normalize="none")
    assert all(
        f"{key} is not used" in caplog.text for key in ("max_length", "test_fraction", "normalize=none")
    )
