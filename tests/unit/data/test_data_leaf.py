"""LEAF's JSON, as its scripts and FedProx's write it."""

import json

import numpy as np
import pytest
from leaves import load_dataset

from dfl_dist.config import Config
from dfl_dist.config.keys import FROM_PYTHON
from dfl_dist.errors import InputError

ANN = {"x": [[0.5, 1], [2, 3]], "y": [1.0, 0.0]}
BO = {"x": [[4, 5]], "y": [2]}
TRAIN = {"bo": BO, "idle": {"x": [], "y": []}, "ann": ANN}


@pytest.fixture
def load(tmp_path):
    def load(files, name=".", **keys):
        for file, users in files.items():
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            text = users if isinstance(users, str) else json.dumps({"users": list(users), "user_data": users})
            (tmp_path / file).write_text(text, encoding="utf-8")
        return load_dataset(Config(dataset=tmp_path / name, **keys))

    return load


@pytest.mark.parametrize(
    "files",
    [
        {"train/a.json": TRAIN, "test/a.json": {"bo": BO}, "all_data/a.json": {"cy": BO}},
        {"data/Train/0.json": {"bo": BO}, "data/Train/1.JSON": {"ann": ANN}, "data/test/0.json": {"bo": BO}},
        {"train.json": TRAIN, "my_test.json": {"bo": BO}, "val.json": {"ann": ANN}, "._train.json": "junk"},
    ],
)
def test_folders_equal_their_arrays(load, files):
    arrays = {
        "x_train": np.array([[0.5, 1], [2, 3], [4, 5]], np.float32),
        "y_train": [1, 0, 2],
        "client_train": [0, 0, 1],
        "x_test": np.array([[4, 5]], np.float32),
        "y_test": [2],
        "client_test": [1],
    }
    assert load(files).fingerprint == load_dataset(Config(), arrays).fingerprint


@pytest.mark.parametrize("name", ["all.json", "."])
def test_one_file_holds_out_a_fifth_of_each_user_by_class(load, name, caplog):
    users = {"a": {"x": list(range(10)), "y": [0, 1] * 5}, "b": {"x": [10], "y": [0]}}
    dataset = load({"all.json": users}, name)
    assert sorted(dataset.test.y.tolist()) == [0, 1] and dataset.test.client.tolist() == [0, 0]
    assert sorted(dataset.train.x.ravel().tolist() + dataset.test.x.ravel().tolist()) == list(range(11))
    assert (dataset.train.x.ravel() % 2).tolist() == dataset.train.y.tolist() and "held out" in caplog.text


def test_femnist_becomes_images(load):
    users = {"f0": {"x": [list(range(784))], "y": [3]}}
    dataset = load({"train/0.json": users, "test/0.json": users})
    assert dataset.input_shape == (1, 28, 28) and dataset.train.x[0, 0, 1, 2] == 30


def test_shakespeare_becomes_tokens_with_its_spaces(load):
    text = "ab ba ab"
    users = {"LEAR": {"x": [text[i : i + 3] for i in range(5)], "y": list(text[3:])}}
    dataset = load({"all.json": users}, model=FROM_PYTHON)
    assert dataset.train.x.tolist() == [[1, 2, 0], [2, 0, 2], [0, 2, 1], [2, 1, 0]]
    assert dataset.train.y.tolist() == [2, 1, 0, 1]
    assert dataset.test.x.tolist() == [[1, 0, 1]] and dataset.test.y.tolist() == [2]


def test_json_beside_images_is_not_taken_for_leaf(load, tmp_path):
    for part in ("train", "test"):
        (tmp_path / part / "cat").mkdir(parents=True)
        (tmp_path / part / "cat/0.pgm").write_bytes(b"P5 1 1 255\n\7")
    assert load({"notes.json": "{}", "train/boxes.json": "{}"}).train.x.item() == 7


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.json": '{"users": ['}, "a.json is not valid JSON"),
        ({"a.json": "[1]"}, "a.json has no user_data"),
        ({"a.json": {"bo": {"x": [[1], [2]], "y": [0]}}}, "user bo of .* needs lists x and y of one length"),
        ({"a.json": {"bo": {"x": ["000001.jpg"], "y": [0]}}}, "000001.jpg.* data function"),
        ({"a.json": {"bo": {"x": [[1], [2, 3]], "y": [0, 1]}}}, "neither numbers of one shape"),
        ({"a.json": {"bo": BO}}, "holds out nothing"),
        ({"test.json": TRAIN}, "only test files"),
        ({"train/a.json": TRAIN, "test/a.txt": ""}, "test must too"),
        (
            {"train.json": TRAIN, "test.json": {"bo": {"x": [[1]], "y": [2]}}},
            r"bo has inputs of shape \(1,\)",
        ),
    ],
)
def test_refusals(load, files, cause):
    with pytest.raises(InputError, match=cause):
        load(files)
