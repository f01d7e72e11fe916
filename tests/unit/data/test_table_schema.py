"""The schema: what a user declares holds, and sites that keep their rows infer what one machine does."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import yaml
from paths import ROOT
from safetensors import safe_open
from table_files import Loader, joined, rows_of, settings_for, table

from dfl_dist.data.sources.loading import load_dataset
from dfl_dist.data.tables.new_rows import read_new_rows
from dfl_dist.data.tables.schema import schema_text, taken_from_data
from dfl_dist.errors import InputError
from dfl_dist.store.migration.schema import schema_of

HEART = {"target_column": "disease", "client_column": "site", "split_column": "split"}
ROWS = table(
    age=[40, 60, "", 50, 45], icd=["0389", "389", "42", "42", "1"], y=["no", "yes", "no", "yes", "no"]
)


@pytest.fixture
def load(tmp_path):
    return Loader(tmp_path)


def test_a_written_schema_gives_the_same_data_and_is_written_again(load):
    heart = (ROOT / "examples" / "heart.csv").read_text().replace("sex", '"no: {1}"')
    data = load(heart, **HEART)
    written = schema_text(data.encoding)
    again = load(heart, schema=written, **HEART)
    assert (again.fingerprint, schema_text(again.encoding)) == (data.fingerprint, written)
    other_site = load(heart.replace(",", ";").replace(".", ","), schema=written, **HEART)
    assert other_site.fingerprint == data.fingerprint
    parsed = yaml.safe_load(written)
    assert parsed["file"]["separator"] == "," and parsed["columns"]["disease"]["values"] == ["no", "yes"]
    assert {"age: mean", "age: scale", "no: {1}: values"} <= set(taken_from_data(data.encoding))


def test_what_is_declared_is_used_and_is_not_marked(load):
    schema = """columns:
      Age: {type: number, mean: 50, scale: 10}
      icd: {type: category, values: [389, 0389, 42]}
      y: {type: category, values: [yes, no]}
      id: {type: ignore}"""
    data = load(
        ROWS.replace("\n", ",train\n").replace("y,train", "y,s")[:-6] + "test\n",
        schema=schema,
        target_column="y",
        split_column="s",
    )
    assert data.train.x.tolist() == [[-1, 0, 1, 0], [1, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 1]]
    assert (data.classes, data.train.y.tolist(), taken_from_data(data.encoding)) == (
        ["yes", "no"],
        [1, 0, 1, 0],
        [],
    )
    assert "'1' in row 6, which the schema's values lack" in data.warnings[0]
    partly = load(ROWS, schema="columns: {age: {mean: 0}}", target_column="y").encoding["columns"]["age"]
    assert partly["mean"] == 0 and "mean" not in partly["from_data"] and "scale" in partly["from_data"]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("columns: {age: {typ: number}}", r"columns\.age\.typ is no entry of a schema\. Did you mean type"),
        ("columns: {age: {type: numbr}}", r"columns\.age\.type is 'numbr'"),
        ("columns: {age: {scale: 0}}", "greater than 0"),
        ("columns: {agee: {type: number}}", r"no column agee\. Did you mean age"),
        ("columns: {age: number}", "must be a mapping"),
        ("columns: {icd: {values: [1, 1]}}", "lists a value twice"),
        ("columns: {y: {type: ignore}}", "gives the target y the type ignore"),
        ("columns: {y: {values: [no, maybe]}}", "none of the model's classes"),
        ("file: {encoding: klingon}", "encoding klingon is unknown"),
        ("file: {header_row: 99}", "no headings in that row"),
        ("file: {separator: comma}", "it must be one ASCII character, or tab"),
        ("file: {", "cannot be read"),
        ("- a", "must be a mapping"),
    ],
)
def test_a_faulty_schema_is_refused(load, schema, cause):
    with pytest.raises(InputError, match=cause):
        load(ROWS, schema=schema, target_column="y")


def test_a_run_of_format_1_reads_its_table_as_it_did():
    run = ROOT / "tests" / "fixtures" / "0.2.0" / "table"
    with safe_open(run / "model.safetensors", "np") as file:
        old = json.loads(file.metadata()["encoding"])
    schema = schema_of(old)
    new = read_new_rows(run.parent / "new.csv", schema).x.double().numpy()
    # The first new row is 39 years old, of blood group A, seen on 18.04.2019, no smoker, and 61,2 kg.
    age, _, seen, smoker, weight = old["features"]
    values = ((39, age), (43573, seen), (0, smoker), (61.2, weight))
    scaled = [(value - feature["mean"]) / feature["deviation"] for value, feature in values]
    np.testing.assert_allclose(new[0], [scaled[0], 0, 1, 0, 0, 0, *scaled[1:]], rtol=1e-6)
    assert yaml.safe_load(schema_text(schema))["columns"]["weight"]["unit"] == "kg"


def at_sites(files, sent=None, **keys):
    """What each site makes of its own file, and all that the sites have sent."""
    barrier, board = threading.Barrier(len(files), timeout=30), [None] * len(files)
    sent = [] if sent is None else sent

    errors = []

    def site(rank):
        def gather(value):
            board[rank] = json.dumps(value)
            sent.append(board[rank])
            barrier.wait()
            values = list(map(json.loads, board))
            barrier.wait()
            return values

        try:
            return load_dataset(settings_for(files[rank], gather=gather, **keys))
        except InputError as error:
            errors.append(error)
            barrier.abort()
        except threading.BrokenBarrierError:
            pass

    with ThreadPoolExecutor(len(files)) as pool:
        parts = list(pool.map(site, range(len(files))))
    if errors:
        raise errors[0]
    return parts, "".join(sent)


def hospital(rank, count=80):
    rng = np.random.default_rng(rank)
    who = np.repeat(np.arange(count // 2), 2)
    return {
        "record": [f"MRN{rank}{n:04}" for n in range(count)],
        "patient": 770_000 + 1000 * rank + who,
        "weight": (rng.normal(70, 9, count // 2)[who] + rng.normal(0, 0.1, count)).round(4),
        "share": [f"{n}%" if rank else n / 100 for n in rng.integers(20, 80, count)],
        "lab": rng.normal(size=count).round(4) if rank else [""] * count,
        "stage": rng.choice(["1", "2", "X"][: 2 + rank % 2], count),
        "seen": [f"{n % 16 + 13}/03/2021" for n in rng.permutation(count)],
        "y": rng.choice(["low", "middle", "high"][: 3 - rank % 2], count),
        "cost": rng.choice(10**5, count, replace=False) + 10**6,
    }


@pytest.mark.parametrize(("target", "dropped"), [("y", "patient"), ("cost", "patient,y")])
def test_sites_reach_one_machines_schema_and_send_no_rows(load, target, dropped):
    sites = [hospital(rank) for rank in range(3)]
    folder = load.save({f"{'abc'[n]}.csv": joined(rows_of(**sites[n]), ",;,"[n]) for n in range(3)})
    keys = {"target_column": target, "drop_columns": dropped}
    whole = load_dataset(settings_for(folder, **keys))
    parts, sent = at_sites(sorted(folder.iterdir()), **keys)
    assert whole.encoding["group_column"] == "patient" and whole.encoding["columns"]["record"]["type"] == "id"
    for rank, own in enumerate(parts):
        assert own.encoding == whole.encoding
        for mine, everyones in ((own.train, whole.train), (own.test, whole.test)):
            rows = everyones.client == rank
            assert (mine.x.tolist(), mine.y.tolist()) == (
                everyones.x[rows].tolist(),
                everyones.y[rows].tolist(),
            )
    secrets = [
        cell
        for site in sites
        for name in ("record", "patient", "weight", "seen", "cost")
        for cell in site[name]
    ]
    words = set(sent.translate(str.maketrans('[]{}:,"', " " * 7)).split())
    assert "middle" in sent if target == "y" else "X" in words
    assert not words & {form for cell in secrets for form in (str(cell), f"{cell}.0")}


def test_sites_whose_columns_differ_are_told_which(load):
    first, second = hospital(0), hospital(1)
    second["mass"] = second.pop("weight")
    folder = load.save({"a.csv": table(**first), "b.csv": table(**second)})
    with pytest.raises(InputError, match="site of rank 0 has no column mass"):
        at_sites(sorted(folder.iterdir()), target_column="y")


def two_sites(load, *extra, count=120):
    """A folder with a file for each site, of two ordinary columns and the site's `extra` ones."""
    rng = np.random.default_rng(0)
    tables = [table(age=rng.normal(50, 9, count), y=rng.integers(2, size=count), **own) for own in extra]
    folder = load.save(dict(zip(("a.csv", "b.csv"), tables, strict=True)))
    return folder, sorted(folder.iterdir())


def test_a_patients_name_stays_at_its_site(load):
    who = np.arange(120) // 4
    folder, files = two_sites(
        load, *({"nr": who + 100 * n, "name": [f"Ann {n} {k}" for k in who]} for n in (1, 2))
    )
    keys = {"target_column": "y", "group_column": "nr"}
    parts, sent = at_sites(files, **keys)
    assert "Ann" not in sent and parts[0].encoding == load_dataset(settings_for(folder, **keys)).encoding
    with pytest.raises(InputError, match=r"column name .*not sent to the other sites"):
        at_sites(
            files,
            sent := [],
            target_column="y",
            drop_columns="nr",
            schema={"columns": {"nr": {"type": "ignore"}}},
        )
    assert "Ann" not in "".join(sent)


def test_a_rare_category_is_sent_only_if_another_site_or_the_schema_has_named_it(load):
    rare = {"ill": ["flu"] * 117 + ["Pox"] * 3}
    folder, files = two_sites(load, rare, {"ill": ["flu", "pox"] * 60})
    whole = load_dataset(settings_for(folder, target_column="y"))
    assert at_sites(files, target_column="y")[0][0].encoding == whole.encoding
    wards = {"ill": ["flu"] * 90 + ["cold"] * 30, "ward": np.arange(120) // 15}
    assert (
        at_sites(two_sites(load, wards, wards)[1], target_column="y", group_column="ward")[0][
            0
        ].train.x.shape[1]
        == 3
    )
    _, files = two_sites(load, rare, {"ill": ["flu", "cold"] * 60})
    with pytest.raises(InputError, match=r"values: \[cold, flu\]"):
        at_sites(files, sent := [], target_column="y")
    assert "Pox" not in "".join(sent)
    parts, _ = at_sites(
        files, target_column="y", schema={"columns": {"ill": {"values": ["cold", "flu", "pox"]}}}
    )
    assert parts[0].train.x[:, 3].sum() + parts[0].test.x[:, 3].sum() == 3


def test_sites_judge_a_placeholder_by_all_sites_values(load):
    usual = np.linspace(20, 40, 120)
    with pytest.raises(InputError, match=r"missing: \['-999'\]"):
        at_sites(two_sites(load, {"x": usual}, {"x": [-999] * 120})[1], target_column="y")
    _, files = two_sites(load, {"x": 40 * usual}, {"x": [999, 999, *usual[2:]]})
    assert at_sites(files, target_column="y")[0][0].encoding["real_values"] == {"x": [999]}


def test_a_site_with_other_units_or_codes_is_named(load):
    level = np.random.default_rng(1).lognormal(0, 0.3, 120)
    first = {"cr": level, "sex": ["F", "M"] * 60}
    folder, files = two_sites(load, first, {"cr": 88 * level, "sex": [0, 1] * 60})
    units, codes = whole = load_dataset(settings_for(folder, target_column="y")).warnings
    assert "cr is about 88 times as large at client b as at a" in units and "sex, client a shares no" in codes
    assert [part.warnings for part in at_sites(files, target_column="y")[0]] == [whole] * 2
    assert not load_dataset(
        settings_for(two_sites(load, first, first | {"cr": 2 * level})[0], target_column="y")
    ).warnings
