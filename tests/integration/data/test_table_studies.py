"""Real tables train to what their problems allow."""

from pathlib import Path

import numpy as np
import pytest
from leaves import load_dataset
from sklearn.datasets import load_diabetes

import dfl_dist

HEART = Path(__file__).parents[3] / "examples" / "heart.csv"


def test_four_hospitals_on_a_ring_rank_their_patients(tmp_path):
    columns = {"target_column": "disease", "client_column": "site", "split_column": "split"}
    config = dfl_dist.Config(
        dataset=HEART, **columns, model="linear", topology="ring", out=tmp_path, device="cpu"
    )
    assert dfl_dist.train(config).metrics[-1]["test_auroc"] >= 0.88


def test_a_regression_comes_near_least_squares_in_the_targets_units(tmp_path):
    diabetes, file = load_diabetes(scaled=False), tmp_path / "diabetes.csv"
    header = ",".join([*diabetes.feature_names, "progress"])
    np.savetxt(file, np.column_stack([diabetes.data, diabetes.target]), "%g", ",", header=header, comments="")
    keys = {"model": "linear", "device": "cpu"}
    config = dfl_dist.Config(dataset=file, target_column="progress", out=tmp_path / "run", **keys)
    data = load_dataset(config)
    train, test = (np.column_stack([part.x, np.ones(len(part.x))]) for part in (data.train, data.test))
    errors = test @ np.linalg.lstsq(train, data.train.y.numpy(), rcond=None)[0] - data.test.y.numpy()
    best, rmse = np.sqrt(np.mean(errors**2)), dfl_dist.train(config).metrics[-1]["test_rmse"]
    assert 40 < best < 70 and abs(rmse / best - 1) < 0.05
    exploded = dfl_dist.train(config.replace(clients=100, lr=0.12, rounds=20, overwrite=True))
    assert (
        exploded.metrics[-1]["test_rmse"] > 3 * best and "Try a lower lr" in exploded.summary["warnings"][0]
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_table_in_another_encoding_is_refused_with_the_cure(encoding, tmp_path):
    (tmp_path / "t.csv").write_text("âge,y\n1,0\n2,1\n", encoding=encoding)
    with pytest.raises(dfl_dist.InputError, match=r"line 1 of t\.csv is not UTF-8\. Save it"):
        dfl_dist.train(dfl_dist.Config(dataset=tmp_path / "t.csv", target_column="y"))
