"""Real tables train to what their problems allow."""

from pathlib import Path

import numpy as np
import pytest
from leaves import load_dataset
from sklearn.datasets import load_breast_cancer, load_diabetes

import dfl_dist

HEART = Path(__file__).parents[3] / "examples" / "heart.csv"


def test_four_hospitals_on_a_ring_rank_their_patients(tmp_path):
    columns = {"target_column": "disease", "client_column": "site", "split_column": "split"}
    config = dfl_dist.Config(
        dataset=HEART, **columns, model="linear", topology="ring", rounds=20, out=tmp_path, device="cpu"
    )
    assert dfl_dist.train(config).metrics[-1]["test_auroc"] >= 0.88


def test_a_regression_comes_near_least_squares_in_the_targets_units(tmp_path):
    diabetes, file = load_diabetes(scaled=False), tmp_path / "diabetes.csv"
    header = ",".join([*diabetes.feature_names, "progress"])
    np.savetxt(file, np.column_stack([diabetes.data, diabetes.target]), "%g", ",", header=header, comments="")
    keys = {"model": "linear", "device": "cpu", "rounds": 20}
    config = dfl_dist.Config(dataset=file, target_column="progress", out=tmp_path / "run", **keys)
    data = load_dataset(config)
    train, test = (np.column_stack([part.x, np.ones(len(part.x))]) for part in (data.train, data.test))
    errors = test @ np.linalg.lstsq(train, data.train.y.numpy(), rcond=None)[0] - data.test.y.numpy()
    best, rmse = np.sqrt(np.mean(errors**2)), dfl_dist.train(config).metrics[-1]["test_rmse"]
    assert 40 < best < 70 and abs(rmse / best - 1) < 0.05


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_a_regression_on_correlated_inputs_does_not_diverge_at_the_default_rate(model, tmp_path):
    x, file = load_breast_cancer().data, tmp_path / "tumours.csv"
    np.savetxt(file, x, "%g", ",", header=",".join(f"x{n}" for n in range(30)), comments="")
    config = dfl_dist.Config(
        dataset=file, target_column="x23", model=model, rounds=6, out=tmp_path / "a", device="cpu"
    )
    assert dfl_dist.train(config).metrics[-1]["test_r2"] > 0.85
    as_asked = dfl_dist.train(config.replace(lr=0.1, out=tmp_path / "b"))
    assert as_asked.status == "diverged" or as_asked.metrics[-1]["test_r2"] < 0
