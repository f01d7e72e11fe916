"""`load_model`, `evaluate` and `predict` give the run's own numbers from raw arrays and images, or refuse."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from comparison import seeded
from odd_models import FAMILIES, ODD
from paths import RELEASE_1
from PIL import Image
from torch import nn
from torch.nn import functional
from using_runs import column, command, evaluate, pictures, predict, refusal, shared_with, train

import dfl_dist
from dfl_dist import InputError

NET = """import torch
class Net(torch.nn.Module):
    def __init__(self, input_shape, num_classes, width: int = 2):
        super().__init__()
        print("building")
        self.a, self.b = torch.nn.Linear(90, width), torch.nn.Linear(width, num_classes)
    def forward(self, x):
        return self.b(self.a(x.flatten(1)).tanh()).squeeze()
    def scalars(self, outputs, labels):
        return {"largest": outputs.max()}
"""


def ten_outputs(input_shape, num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(90, 10))


@pytest.mark.parametrize("precision", ["fp64", "fp32", "bf16"])
def test_raw_pixels_are_scaled_as_in_training(precision):
    data = pictures()
    result = train(dataset="pictures.npz", precision=precision)
    own = evaluate()
    assert own == pytest.approx(shared_with(own, result.metrics[-1])) and len(own) == 7
    os.remove("pictures.npz")
    model, x, known = dfl_dist.load_model("run"), data["x_test"], data["x_train"] / 255
    scaled = torch.from_numpy((x / 255 - known.mean((0, 1, 2))) / known.std((0, 1, 2))).permute(0, 3, 1, 2)
    wanted = result.model(scaled.to(next(result.model.parameters()).dtype))
    assert not model.training and model.classes == ["cat", "dog", "eel"]
    for given in (x, torch.from_numpy(x), x.transpose(0, 3, 1, 2)):
        torch.testing.assert_close(model(given), wanted)
    for wrong in (scaled, x / 255, x.astype(np.int64)):
        with pytest.raises(InputError, match="unscaled, as uint8"):
            model(wrong)
    for wrong in (x[0], x.transpose(0, 2, 1, 3)):
        with pytest.raises(InputError, match=r"\(N, 3, 6, 5\)"):
            model(wrong)


def test_new_arrays_and_images_keep_their_labels():
    data = pictures()
    train(dataset="pictures.npz")
    x, y = data["x_test"][data["y_test"] != "cat"], data["y_test"][data["y_test"] != "cat"]
    np.savez("few.npz", x=x, y=y)
    np.save("few.npy", x)
    for n, (image, label) in enumerate(zip(x, y, strict=True)):
        Path("photos/test", label.title()).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/test/{label.title()}/{n:02}.png")
    answers = predict("few.npy")
    assert answers == predict("few.npz")
    loss = -np.mean([np.log(float(row[f"p_{label}"])) for row, label in zip(answers, y, strict=True)])
    for source in ("few.npz", "photos", "photos/test"):
        found = evaluate(f"--dataset={source}")
        assert found["test_loss"] == pytest.approx(loss)
        assert found["test_accuracy"] == np.mean([row["prediction"] for row in answers] == y)
    of_files = sorted(predict("photos"), key=lambda row: Path(row["file"]).name)
    np.testing.assert_allclose(column(of_files, "p_dog"), column(answers, "p_dog"))
    Image.new("L", (50, 30), 99).save("grey.png")
    flat = dfl_dist.load_model("run")(np.full((1, 6, 5, 3), 99, np.uint8)).softmax(1)
    assert column(predict("grey.png"), "p_cat") == pytest.approx([flat[0, 0].item()])
    np.savez("fox.npz", x=x[:2], y=["dog", "fox"])
    assert "and not fox" in refusal("evaluate", "run", "--dataset=fox.npz")
    assert "no option --clinet. Did you mean client?" in refusal("evaluate", "run", "--clinet=1")


def test_another_built_in_data_set_is_read_as_in_training():
    line = train(rounds=1, batch_size=512).metrics[-1]
    assert (found := evaluate("--dataset=digits")) == pytest.approx(shared_with(found, line))


def test_labels_that_number_the_outputs_keep_their_place():
    data = pictures(names=np.array([2, 5, 7]))
    line = train(dataset="pictures.npz", model=f"{__name__}:ten_outputs").metrics[-1]
    answers = predict("pictures.npz")
    assert list(answers[0]) == ["prediction", *(f"p_{n}" for n in range(10))]
    assert np.mean(column(answers, "prediction") == data["y_test"]) == line["test_accuracy"] > 0
    assert (
        column(answers, "prediction").tolist()
        == dfl_dist.load_model("run")(data["x_test"]).argmax(1).tolist()
    )
    assert evaluate("--dataset=pictures.npz")["test_loss"] == pytest.approx(line["test_loss"])


def test_the_best_round_is_offered_and_given():
    data = pictures()
    np.savez("noise.npz", **data | {"y_train": np.random.default_rng(0).permutation(data["y_train"])})
    result = train(
        dataset="noise.npz", val_fraction=0.3, best_metric="val_loss", eval_every=1, rounds=4, lr=2
    )
    best = result.summary["best_round"]
    assert best < 4 and "--best" in command("evaluate", "run")[2]
    assert (found := evaluate("--best")) == pytest.approx(shared_with(found, result.metrics[best - 1]))
    assert "only for the last round" in refusal("evaluate", "run", "--best", "--client=0")


def test_a_users_model_is_rebuilt_unless_its_forward_has_changed(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    data = pictures()
    for name, text in (("net_first", NET), ("net_changed", NET.replace("tanh", "relu"))):
        Path(f"{name}.py").write_text(text)
    line = train(dataset="pictures.npz", model="net_first:Net", width=5).metrics[-1]
    _, out, err = command("evaluate", "run")
    assert "warning" not in err and "largest" in (found := json.loads(out))
    assert found == pytest.approx(shared_with(found, line))
    assert dfl_dist.load_model("run")(data["x_test"][:1]).shape == (1, 3)
    assert "forward is not the one" in refusal("evaluate", "run", "--model=net_changed:Net")
    assert "shapes differ in a.weight" in refusal("evaluate", "run", "--model=net_first:Net", "--width=3")


@pytest.mark.parametrize("name", ["scaffold", "dfedsam-mgs"])
def test_a_run_of_format_1_gives_its_stored_metrics(name):
    shutil.copytree(RELEASE_1, ".", dirs_exist_ok=True)
    line = json.loads(Path(name, "summary.json").read_text())["metrics"]
    found, y = evaluate(run=name), np.load("data.npz")["y_test"]
    for metric in ("test_loss", "test_accuracy", "balanced_accuracy", "train_accuracy"):
        assert found[metric] == pytest.approx(line[metric])
    shares = [float(row[f"p_{label}"]) for row, label in zip(predict("data.npz", run=name), y, strict=True)]
    assert -np.log(shares).mean() == pytest.approx(line["test_loss"])
    weights = dfl_dist.load_model(name, 3).module.state_dict()
    torch.testing.assert_close(dict(weights), dfl_dist.load_weights(name, 3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(ODD.keys() - FAMILIES.keys() - {"compiled"} | {"resnet"}))
def test_an_odd_model_from_python_gives_the_runs_loss(name):
    x, y = np.random.default_rng(0).normal(size=(16, 3, 8, 8)), np.arange(16) % 4
    data = {"x_train": x[:8], "y_train": y[:8], "x_test": x[8:], "y_test": y[8:]}
    result = train({"model": seeded(ODD[name]), "dataset": data}, clients=2, rounds=1)
    loss = functional.cross_entropy(
        dfl_dist.load_model("run", model=ODD[name]())(x[8:]), torch.from_numpy(y[8:])
    )
    assert loss.item() == pytest.approx(result.metrics[-1]["test_loss"], abs=1e-9)
    with pytest.raises(InputError, match="given from Python"):
        dfl_dist.load_model("run")


def test_token_arrays_are_shifted_as_in_training():
    tokens = np.random.default_rng(0).integers(0, 9, (24, 6)).astype(np.uint8)
    np.savez("tokens.npz", x_train=tokens[:18], x_test=tokens[18:])
    np.save("new.npy", tokens[18:])
    np.save("unknown.npy", tokens + 1)
    line = train(dataset="tokens.npz", model="transformer", rounds=1).metrics[-1]
    assert evaluate("--dataset=new.npy")["test_perplexity"] == pytest.approx(line["test_perplexity"])
    assert "need 10 outputs" in refusal("evaluate", "run", "--dataset=unknown.npy")
