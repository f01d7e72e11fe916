"""FedAvg on the heart data gives the accuracies that FLamby has published (Ogier du Terrail et al., NeurIPS 2022)."""

import csv

import numpy as np
import pytest
import torch
from paths import ROOT
from torch import nn

import dfl_dist

SITES = ("cleveland", "hungarian", "switzerland", "va")
PUBLISHED = {  # each site's test accuracy, by seed
    42: (0.7596, 0.6966, 0.6875, 0.6222),
    43: (0.7212, 0.7416, 0.7500, 0.6667),
    45: (0.7308, 0.6742, 0.7500, 0.6222),
}
PROTOCOL = {"algorithm": "fedavg", "participation": 1, "rounds": 15, "local_steps": 100, "batch_size": 4}
PROTOCOL |= {"lr": 0.001, "lr_decay": 1, "weight_decay": 0, "partition": "natural"}
NUMBERS = ("resting_bp", "cholesterol", "high_sugar", "max_heart_rate", "exercise_angina", "st_depression")
INDICATORS = [("chest_pain", kind) for kind in ("atypical", "non-anginal", "none")]
INDICATORS += [("resting_ecg", kind) for kind in ("st-t", "hypertrophy")]


def features(row):
    numbers = [float(row["age"]), row["sex"] == "male", *(float(row[name]) for name in NUMBERS)]
    return [*numbers, *(row[name] == kind for name, kind in INDICATORS)]


def flamby_s_data():
    """The complete rows of ten columns, as 13 features that each site standardises by its own training rows."""
    with open(ROOT / "examples/heart.csv", newline="") as file:
        left_out = {"st_slope", "vessels", "thallium"}
        rows = [row for row in csv.DictReader(file) if all(row[name] for name in row.keys() - left_out)]
    x = np.array([features(row) for row in rows])
    y, sites, splits = (np.array([row[name] for row in rows]) for name in ("disease", "site", "split"))
    for site in SITES:
        own = x[(sites == site) & (splits == "train")]
        x[sites == site] = (x[sites == site] - own.mean(0)) / (own.std(0, ddof=1) + 1e-9)
    columns = {"x": x.astype(np.float32), "y": (y == "yes").astype(int), "client": sites}
    return {f"{name}_{part}": v[splits == part] for name, v in columns.items() for part in ("train", "test")}


@pytest.mark.parametrize("seed", PUBLISHED)
def test_each_site_is_within_one_sample_of_flamby(seed):
    data = flamby_s_data()
    assert (data["x_train"].shape, data["x_test"].shape) == ((486, 13), (254, 13))
    torch.manual_seed(seed)
    model = nn.Linear(13, 1)
    config = dfl_dist.Config(**PROTOCOL, seed=seed, device="cpu", eval_every=0)
    trained = dfl_dist.train(config, model=model, dataset=data).model
    right = (trained(torch.from_numpy(data["x_test"]))[:, 0] > 0).numpy() == data["y_test"]
    for site, accuracy in zip(SITES, PUBLISHED[seed], strict=True):
        own = right[data["client_test"] == site]
        assert abs(own.sum() - round(accuracy * len(own))) <= 1, site
