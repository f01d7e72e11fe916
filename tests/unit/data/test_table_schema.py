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


def at_sites(files, **keys):
    """What each site makes of its own file, and all that the sites have sent."""
    barrier, board, sent = threading.Barrier(len(files), timeout=30), [None] * len(files), []

    def site(rank):
        def gather(value):
            board[rank] = json.dumps(value)
            sent.append(board[rank])
            barrier.wait()
            values = list(map(json.loads, board))
            barrier.wait()
            return values

        return load_dataset(settings_for(files[rank], gather=gather, **keys))

    with ThreadPoolExecutor(len(files)) as pool:
        return list(pool.map(site, range(len(files)))), "".join(sent)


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
