"""Slips in a study's tables that would change its numbers are refused, or warned of."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import ClassLabel, Dataset, DatasetDict
from sklearn.metrics import average_precision_score
from using_runs import command, evaluate, predict, read_rows, refusal, train

import dfl_dist

KEYS = {"target_column": "died", "client_column": "site"}


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    weight = rng.integers(50, 120, 200)
    columns = {"site": rng.choice(["a", "b", "c"], 200), "smoker": rng.choice(["yes", "no"], 200)}
    return pd.DataFrame(columns | {"weight": weight, "died": np.where(weight > 110, "yes", "no")})


def saved(rows, name="t.csv"):
    rows.to_csv(name, index=False)
    return name


def saved_text(schema):
    Path("schema.yaml").write_text(schema)
    return "schema.yaml"


def in_unit(rows, unit):
    return rows.assign(weight=rows.weight.astype(str) + f" {unit}")


def test_new_rows_are_compared_with_the_training_rows(rows, tmp_path):
    train(dataset=saved(in_unit(rows, "kg")), **KEYS)

    def answer(new):
        return command("predict", "run", saved(new, "new.csv"), "--out=answers.csv")

    assert answer(rows)[0] == 0 and "warning" not in answer(in_unit(rows, "KG"))[2]
    assert "is in lb, but the column is in kg" in answer(in_unit(rows, "lb"))[2]
    assert "get the mean, in weight (200 of 200 rows)" in answer(rows.assign(weight=None))[2]
    assert "holds '2' in row" in answer(rows.assign(smoker=(rows.smoker == "yes") + 1))[2]
    assert "'former' in row 9," in answer(rows.assign(smoker=rows.smoker.mask(rows.index == 7, "former")))[2]
    (tmp_path / "sites").mkdir()
    saved(rows, "sites/north.csv")
    assert "one at a time" in refusal("predict", "run", "sites", "--out=answers.csv")
    model, gaps = dfl_dist.load_model("run"), rows.assign(weight=rows.weight.mask(rows.index == 3))
    assert torch.equal(model(gaps.convert_dtypes()), model(gaps))


def test_a_patients_rows_stay_in_one_split_and_one_client(rows):
    """Each patient's label is a coin flip that only memorising could foretell."""
    rng, who = np.random.default_rng(0), np.arange(400) // 5
    x = rng.normal(size=(80, 12))[who] + 0.01 * rng.normal(size=(400, 12))
    file = saved(pd.DataFrame(x).add_prefix("x").assign(nr=who, died=rng.integers(2, size=80)[who]))
    keys = {"dataset": file, "target_column": "died", "model": "mlp", "val_fraction": 0.3, "rounds": 8}
    leaky, grouped = (
        train(**keys, local_epochs=5, overwrite=True, **more).metrics[-1]
        for more in ({"schema": saved_text("columns: {nr: {type: ignore}}")}, {"group_column": "nr"})
    )
    for metric in ("val_auroc", "test_auroc"):
        assert grouped[metric] < 0.8 < leaky[metric]
    assert all(int(client["train_samples"]) % 5 == 0 for client in read_rows("run/clients.csv"))


def test_the_schema_command_writes_what_a_run_reads_by(rows):
    flags = [f"--{key}={value}" for key, value in KEYS.items()]
    assert command("schema", saved(rows), *flags, "--out", "schema.yaml")[0] == 0
    written = Path("schema.yaml").read_text()
    assert command("schema", "t.csv", *flags)[1] == written
    inferred = train(dataset="t.csv", **KEYS).metrics[-1]["test_loss"]
    assert (
        train(dataset="t.csv", schema="schema.yaml", out="declared", **KEYS).metrics[-1]["test_loss"]
        == inferred
    )
    saved_text(edited := written.replace("smoker: {type: boolean", "smoker: {type: ignore"))
    assert command("schema", "t.csv", *flags, "--out", "schema.yaml")[0] == 0
    assert Path("schema.yaml.bak").read_text() == edited != written
    assert "must name a .yaml file" in refusal("schema", "t.csv", *flags, "--out", "t.csv")


def test_a_run_goes_on_by_its_stored_schema_unless_the_users_has_changed(rows):
    keys = KEYS | {"dataset": saved(rows), "schema": saved_text("columns: {weight: {mean: 80}}")}
    whole = train(**keys, rounds=3, out="whole")
    assert train(**keys, rounds=1).summary["warnings"] == whole.summary["warnings"] != []
    assert "weight: {type: number, mean: 80.0," in Path("run/schema.yaml").read_text()
    saved_text("columns: {weight: {mean: 70}}")
    with pytest.raises(dfl_dist.InputError, match=r"schema\.yaml: the file has changed"):
        train(**keys, rounds=3)
    Path("schema.yaml").unlink()
    saved(rows.assign(added=rows.weight * 2))  # inference would make this column an input
    resumed = train(**keys, rounds=3)
    assert resumed.metrics[-1]["test_loss"] == whole.metrics[-1]["test_loss"]
    assert resumed.summary["warnings"] == whole.summary["warnings"]


@pytest.mark.parametrize(
    ("names", "wanted", "positive"),
    [(["disease", "healthy"], None, ["disease"]), (["a", "b"], "a", ["a"]), (["a", "b"], None, ["a", "b"])],
)
def test_auprc_is_of_the_class_that_is_meant(rows, names, wanted, positive):
    noise = np.random.default_rng(1).normal(0, 15, 200)
    rows = rows.assign(died=np.where(rows.weight + noise > 105, *names), split=["train", "test"] * 100)
    line = train(dataset=saved(rows), split_column="split", positive_class=wanted, **KEYS).metrics[-1]
    answers = pd.DataFrame(predict("t.csv"))[1::2]
    of_each = [
        average_precision_score(rows.died[1::2] == n, answers[f"p_{n}"].astype(float)) for n in positive
    ]
    assert line["test_auprc"] == pytest.approx(np.mean(of_each)) == evaluate("--dataset=t.csv")["test_auprc"]


def test_a_regression_learns_its_target_in_the_declared_scale(rows):
    schema = saved_text("columns: {weight: {type: number, mean: 80, scale: 20}}")
    train(dataset=saved(rows), target_column="weight", schema=schema)
    assert dfl_dist.load_model("run").task.scale == [[80], [20]]


def test_patience_goes_by_auroc_for_a_rare_class_and_waits_while_that_is_undefined(rows, caplog):
    keys = KEYS | {"split_column": "split", "patience": 1, "eval_every": 1, "rounds": 3}
    split = np.array(["train", "train", "val", "test"])[np.arange(200) % 4]
    rows = rows.assign(split=np.where((split == "val") & (rows.died == "yes"), "train", split))
    summary = train(dataset=saved(rows), **keys).summary
    assert (summary["best_metric"], summary["round"]) == ("val_auroc", 3)
    assert caplog.text.count("val_auroc is undefined") == 1


def test_tables_from_python_give_the_files_result(rows):
    rows = rows.assign(split=np.where(np.arange(200) < 150, "train", "test"))
    wanted = train(dataset=saved(rows), split_column="split", **KEYS).summary["fingerprints"]["dataset"]
    parts = {name: part.drop(columns="split") for name, part in rows.groupby("split")}
    hub = DatasetDict({name: Dataset.from_dict(part.to_dict("list")) for name, part in parts.items()})
    hub = hub.cast_column("died", ClassLabel(names=["yes", "no"]))
    for given in ((parts["train"], parts["test"].iloc[np.arange(50)]), hub):
        result = train({"dataset": given}, **KEYS, overwrite=True)
        assert result.summary["fingerprints"]["dataset"] == wanted
    with pytest.raises(dfl_dist.InputError, match="these data are no table"):
        train({"dataset": {"x_train": np.eye(3), "y_train": np.arange(3)}}, **KEYS, overwrite=True)
