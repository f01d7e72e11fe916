"""A model that was trained on a table takes the table's own columns, and answers in its labels and units."""

import shutil

import numpy as np
import pyarrow.csv
import pytest
import torch
from sklearn.metrics import roc_auc_score
from using_runs import (
    HEART,
    column,
    command,
    evaluate,
    predict,
    read_rows,
    refusal,
    shared_with,
    train,
    write_rows,
)

import dfl_dist
from dfl_dist import InputError

ROWS = read_rows(HEART["dataset"])


def measurements(count=60):
    x = np.random.default_rng(0).normal((170, 40), (10, 12), (count, 2))
    return [{"height": h, "year": 2020, "age": a, "cost": 1000 + 3 * h - 5 * a, "days": a / 10} for h, a in x]


def test_each_sites_auroc_is_scikit_learns_on_the_predictions():
    train(**HEART)
    of_run, sites = predict(HEART["dataset"]), read_rows("run/clients.csv")
    assert list(of_run[0]) == ["prediction", "p_no", "p_yes", "row", "site", "split"] and len(sites) == 4
    assert [(row["row"], row["site"]) for row in of_run] == [
        (str(n), r["site"]) for n, r in enumerate(ROWS, 1)
    ]
    assert [row["prediction"] == "yes" for row in of_run] == list(column(of_run, "p_yes") > 0.5)
    truth = np.array([row["disease"] == "yes" for row in ROWS])
    for site in sites:
        own = np.array([row["site"] == site["client"] and row["split"] == "test" for row in ROWS])
        of_site = predict(HEART["dataset"], f"--client={site['client']}")
        for name, answers in (("mean_auroc", of_run), ("own_auroc", of_site)):
            assert float(site[name]) == pytest.approx(
                roc_auc_score(truth[own], column(answers, "p_yes")[own])
            )
        assert evaluate(f"--client={site['client']}")["personal_loss"] == pytest.approx(
            float(site["own_loss"])
        )
    assert any(site["own_auroc"] != site["mean_auroc"] for site in sites)


def test_new_rows_are_encoded_as_the_training_rows_were():
    line = train(**HEART, val_fraction=0.2, loss="balanced").metrics[-1]
    own = evaluate()
    assert own == pytest.approx(shared_with(own, line)) and {"val_auroc", "train_accuracy"} <= own.keys()
    tested = [dict(reversed(row.items())) for row in ROWS if row["split"] == "test"]
    write_rows(
        "unsplit.csv", [{n: v for n, v in row.items() if n not in ("split", "site")} for row in tested]
    )
    for file in (HEART["dataset"], "unsplit.csv"):
        new = evaluate(f"--dataset={file}")
        assert new == pytest.approx(shared_with(new, line)) and "test_loss" in new
    write_rows("ill.csv", ill := [row for row in tested if row["disease"] == "yes"])
    found, answers = evaluate("--dataset=ill.csv"), predict("ill.csv")
    assert found["test_auroc"] is None
    assert found["test_accuracy"] == np.mean([row["prediction"] == "yes" for row in answers]) > 0.5

    model, wanted = dfl_dist.load_model("run"), column(answers, "p_yes")
    for rows in (ill, {name: [row[name] for row in ill] for name in ill[0]}, pyarrow.csv.read_csv("ill.csv")):
        np.testing.assert_allclose(model(rows).softmax(1)[:, 1].detach(), wanted)
    assert model(ill[0]).softmax(1)[0, 1].item() == pytest.approx(wanted[0])
    with pytest.raises(InputError, match="cannot hold the categories"):
        model(torch.zeros(2, 13))
    write_rows("odd.csv", [ill[0] | {"sex": "other", "disease": "maybe"}])
    assert "none of the model's classes" in refusal("evaluate", "run", "--dataset=odd.csv")
    assert "in sex (1 of 1 rows)" in command("predict", "run", "odd.csv", "--out=answers.csv")[2]


def test_a_regression_answers_in_the_targets_units(caplog):
    write_rows("costs.csv", rows := measurements())
    train(dataset="costs.csv", target_column="cost", drop_columns="days", rounds=30, lr=0.2, weight_decay=0)
    costs, answers = column(rows, "cost"), column(predict("costs.csv"), "prediction")
    np.testing.assert_allclose(answers, costs, atol=0.1)
    shutil.copy("costs.csv", "all.csv")
    assert evaluate("--dataset=all.csv")["test_mae"] == pytest.approx(np.abs(answers - costs).mean())

    model = dfl_dist.load_model("run")
    x = torch.tensor([[row[name] for name in ("height", "year", "age")] for row in rows], dtype=torch.float64)
    for given in (x, x[:, [0, 2]].numpy()):
        np.testing.assert_allclose(model(given).detach()[:, 0], answers)
    assert "far from" not in caplog.text
    model(((x - x.mean(0)) / x.std(0))[:1, [0, 2]])
    assert "not standardised" in caplog.text


def test_several_targets_and_labels_get_a_column_each():
    write_rows("costs.csv", rows := measurements())
    train(dataset="costs.csv", target_column="cost,days", rounds=30, lr=0.4, weight_decay=0)
    for name in ("cost", "days"):
        np.testing.assert_allclose(
            column(predict("costs.csv"), f"prediction_{name}"), column(rows, name), atol=0.1
        )
    flags = [
        {"h": r["height"], "a": r["age"], "tall": int(r["height"] > 170), "old": int(r["age"] > 40)}
        for r in rows
    ]
    write_rows("flags.csv", flags)
    train(dataset="flags.csv", target_column="tall,old", out="flags")
    answers = predict("flags.csv", run="flags")
    for row in answers:
        assert row["prediction"] == ";".join(
            name for name in ("tall", "old") if float(row[f"p_{name}"]) > 0.5
        )
    aurocs = [roc_auc_score(column(flags, name), column(answers, f"p_{name}")) for name in ("tall", "old")]
    shutil.copy("flags.csv", "all.csv")
    assert evaluate("--dataset=all.csv", run="flags")["test_auroc"] == pytest.approx(np.mean(aurocs))


def test_a_language_model_takes_texts():
    write_rows("lines.csv", [{"line": "abcab"[n % 3 :] * 2} for n in range(30)])
    line = train(dataset="lines.csv", text_column="line", model="transformer", max_length=12).metrics[-1]
    assert evaluate() == pytest.approx(shared_with(evaluate(), line))
    write_rows("new.csv", [{"line": "cabba"}])
    model = dfl_dist.load_model("run")
    logs = model(["cabba", "a"]).log_softmax(-1)[0]
    mean = np.mean([logs[n, model.classes.index(character)].item() for n, character in enumerate("cabba")])
    assert evaluate("--dataset=new.csv")["test_perplexity"] == pytest.approx(np.exp(-mean))
    assert len(predict("new.csv", "--max_new_tokens=4")[0]["prediction"]) == 4


def test_names_stay_text_and_a_name_comes_before_a_number(caplog):
    names, labels = ["1", "7", "=1+1"], ["-1", "@all"]
    rows = [{"site": names[n % 3], "x": n % 7, "y": labels[n % 7 > 3]} for n in range(90)]
    write_rows("sites.csv", rows)
    train(
        dataset="sites.csv",
        target_column="y",
        client_column="site",
        algorithm="local",
        topology="random",
        rounds=9,
    )
    assert "--client" in refusal("evaluate", "run")
    assert {row["prediction"] for row in predict("sites.csv", "--client==1+1")} == {"-1", "'@all"}
    for client, number in (("1", 0), (1, 1), ("7", 1), ("=1+1", 2), ("'=1+1", 2)):
        weights = dfl_dist.load_model("run", client).module.state_dict()
        torch.testing.assert_close(dict(weights), dfl_dist.load_weights("run", number), rtol=0, atol=0)
    assert "client 1 is named 7" in caplog.text
    assert "one of 1, 7, =1+1" in refusal("evaluate", "run", "--client=0")


def test_predict_replaces_only_its_own_output(tmp_path):
    write_rows("costs.csv", measurements())
    train(dataset="costs.csv", target_column="cost")
    before = (tmp_path / "costs.csv").read_bytes()
    (tmp_path / "link.csv").symlink_to("costs.csv")
    assert "is the input" in refusal("predict", "run", "costs.csv", "--out=link.csv")
    assert "holds no predictions" in refusal("predict", "run", "costs.csv", "--out=run/clients.csv")
    answers = predict("costs.csv")
    write_rows("bad.csv", [{"height": "tall", "age": 3, "days": 1}])
    assert "'tall'" in refusal("predict", "run", "bad.csv", "--out=answers.csv")
    assert read_rows("answers.csv") == answers == predict("costs.csv")
    assert (tmp_path / "costs.csv").read_bytes() == before and not list(tmp_path.glob(".*partial"))
