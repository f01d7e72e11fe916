"""Ids are no inputs, and neither a patient's rows nor copies of a row fall on both sides of a split."""

import numpy as np
import pytest
from sklearn import datasets
from table_files import Loader, table

from dfl_dist.errors import InputError


@pytest.fixture
def load(tmp_path):
    return Loader(tmp_path)


def visits(patients=60, each=4, name=str, seed=0):
    """Shuffled rows in which a patient's visits look alike. The first input tells the patient."""
    rng = np.random.default_rng(seed)
    who = rng.permutation(np.repeat(np.arange(patients), each))
    x = rng.normal(size=(patients, 3))[who] + 0.05 * rng.normal(size=(len(who), 3))
    columns = {"a": who + rng.random(len(who)) / 100, "b": x[:, 0], "c": x[:, 1], "d": x[:, 2]}
    return columns | {"nr": list(map(name, 1000 + 7 * who)), "y": rng.integers(2, size=patients)[who]}, who


def patients_in(data, part):
    spec = data.encoding["columns"]["a"]
    return set((part.x[:, 0] * spec["scale"] + spec["mean"]).round().tolist())


def are_apart(data):
    return len(data.test.y) and not patients_in(data, data.train) & patients_in(data, data.test)


@pytest.mark.parametrize("name", [str, "P{}".format, lambda n: 2**63 + int(n)])
def test_a_repeated_id_is_known_by_its_values(load, name):
    rows = table(**visits(name=name)[0])
    with pytest.raises(InputError, match="--group_column=nr"):
        load(rows, target_column="y")
    grouped, dropped = (
        load(rows, target_column="y", **{key: "nr"}) for key in ("group_column", "drop_columns")
    )
    assert are_apart(grouped) and grouped.train.x.shape[1] == 4 and dropped.fingerprint == grouped.fingerprint
    assert len(np.unique(grouped.train.group)) == len(patients_in(grouped, grouped.train))
    assert not are_apart(load.settled(rows, "Or is it no id", target_column="y"))


def test_a_patient_whom_the_files_split_or_clients_tear_apart_is_refused(load):
    columns, who = visits()
    keys, by_row = {"target_column": "y", "group_column": "nr"}, np.arange(len(who)) % 3
    with pytest.raises(InputError, match="held out, and training rows hold the same"):
        load(table(**columns, s=np.array(["train", "train", "test"])[by_row]), split_column="s", **keys)
    with pytest.raises(InputError, match="at several clients"):
        load(table(**columns, site=by_row), client_column="site", **keys)
    own_numbers = load(
        table(**columns | {"nr": np.where(who % 2, who * 7 % 60 // 2, who // 2)}, site=who % 2),
        client_column="site",
        **keys,
    )
    assert are_apart(own_numbers) and len(np.unique(own_numbers.train.group)) > 40


@pytest.mark.parametrize(("patients", "each"), [(60, 4), (8, 30)])
@pytest.mark.parametrize("key", ["group_column", "client_column"])
def test_a_name_for_each_group_or_client_is_no_input(load, patients, each, key):
    columns, who = visits(patients, each)
    data = load(table(**columns, name=[f"Ann {n}" for n in who]), target_column="y", **{key: "nr"})
    assert data.train.x.shape[1] == 4 and "Ann" not in str(data.encoding)


def test_words_that_each_fill_a_few_rows_are_no_input(load):
    x, y = np.random.default_rng(0).normal(size=(2, 360))
    data = load(table(x=x, name=[f"Ann {n // 4}" for n in range(360)], y=y), target_column="y")
    assert data.train.x.shape[1] == 1 and "Ann" not in str(data.encoding)


def test_a_dropped_column_that_only_tells_the_target_is_no_id(load):
    rng, code = np.random.default_rng(0), np.arange(600) % 60
    rows = table(x=rng.normal(size=600), code=code * 7 % 60, y=rng.integers(2, size=60)[code])
    assert load(rows, target_column="y", drop_columns="code").train.group is None
    named = table(x=code + rng.random(600), name=[f"kind {n * 7 % 60}" for n in code], y=code)
    assert load(named, target_column="y", drop_columns="name").train.group is None


def test_copies_stay_together_unless_chance_explains_them(load):
    columns, _ = visits(each=1)
    copied = {name: np.tile(cells, 3) for name, cells in columns.items() if name != "nr"}
    assert are_apart(load(table(**copied), target_column="y"))
    split = np.repeat(["train", "train", "test"], 60)
    data = load.settled(
        table(**copied, s=split), "60 of 60 held-out rows are copies", target_column="y", split_column="s"
    )
    assert len(data.test.y) == 60
    flags = np.random.default_rng(0).integers(2, size=(4, 300))
    for rows in (flags, flags[[0, 0, 0, 1]]):
        assert load(table(**dict(zip("abcy", rows, strict=True))), target_column="y").train.group is None


def test_copies_of_a_long_text_stay_together(load):
    lines = [chr(0x4E00 + n) * 60 for n in range(40)]
    data = load(table(text=lines * 3), text_column="text", model="transformer")
    assert len(data.test.y) == 24 and set(data.test.y[:, 0].tolist()) == {data.classes.index("<unknown>")}


def test_ids_are_left_out_and_leaks_are_named(load):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=200)
    columns = {"patient": rng.permutation(200), "case": np.sort(rng.choice(10**6, 200, replace=False))}
    columns |= {"key": [2**62 + int(n) for n in rng.choice(10**6, 200, replace=False)]}
    columns |= {"age": rng.integers(20, 90, 200), "income": rng.choice(10**6, 200, replace=False)}
    columns |= {"risk": y + rng.normal(size=200), "bill": y + rng.random(200) / 2}
    columns |= {"ward": np.array(["home", "icu"])[y], "unit": ["kg"] * 200}
    columns |= {"note": [f"seen by {n}" for n in range(200)], "y": ["wel", *np.array(["well", "ill"])[y[1:]]]}
    data = load(table(**columns), target_column="y")
    assert {
        "left out, as an id or free text: patient, case, key, note",
        "left out, as constant: unit",
    } <= set(data.notes)
    assert "gives the target away: bill, ward." in str(data.warnings)
    assert "'wel' makes a class of one row. Did you mean well?" in str(data.warnings)
    kept = load(table(**columns), schema="columns: {patient: {type: number}}", target_column="y")
    assert kept.train.x.shape[1] == data.train.x.shape[1] + 1


@pytest.mark.parametrize("name", ["diabetes", "wine", "breast_cancer", "digits"])
def test_ordinary_measurements_are_no_ids(load, name):
    x, y = getattr(datasets, f"load_{name}")(
        return_X_y=True, **{"scaled": False} if name == "diabetes" else {}
    )
    age = np.random.default_rng(0).integers(20, 90, len(y))
    columns = {f"x{n}": cells for n, cells in enumerate(x.T)} | {
        "age": age,
        "born": 2020 - age,
        "band": age // 10,
    }
    data = load(table(**columns, y=y), target_column="y")
    assert not data.warnings and data.train.group is None
