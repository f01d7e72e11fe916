"""Reading samples on demand changes no result, and a file that is lost meanwhile loses no checkpoint."""

import os
import shutil
from pathlib import Path

import bundle_cases
import numpy as np
import on_demand_cases as cases
import pytest
import torch
from gpu_runs import assert_like_cpu
from on_demand_cases import train
from standing_ranks import on_ranks

import dfl_dist
from dfl_dist.cli import main
from dfl_dist.training.preparation.memory import estimate, total
from dfl_dist.training.preparation.plan import plan_run


@pytest.fixture(autouse=True)
def _arrays(_in_scratch_folder):
    cases.write_arrays()


def assert_same(ours, theirs):
    torch.testing.assert_close(dfl_dist.load_weights(ours), dfl_dist.load_weights(theirs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("engine", "keys"),
    [
        ("eager", {"augment": True, "val_fraction": 0.2}),
        ("batched", {"augment": True, "algorithm": "scaffold"}),
        ("fused", {"image_size": 9}),
        ("channels-last", {"model": "cnn", "local_epochs": 1}),
        ("native", {"augment": True, "algorithm": "dfedsam", "optimizer": "adam", "val_fraction": 0.2}),
        ("native", {"algorithm": "pooled"}),
    ],
)
def test_every_engine_gives_the_same_bits(engine, keys):
    keys = keys | {"engine": engine}
    held, read = (train(keys | {"in_memory": held, "out": str(held)}) for held in (True, False))
    assert read.summary["resolved"]["engine"] == engine
    assert_same(held.out, read.out)
    for ours, theirs in zip(read.metrics, held.metrics, strict=True):
        names = [name for name in theirs if "accuracy" in name or "loss" in name]
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], rel=1e-12)


def test_texts_on_demand():
    keys = {
        "dataset": "bundle_cases:classified",
        "model": "bundle_cases:reader",
        "partition": "iid",
        "clients": 3,
    }
    held, read = (train(keys | {"in_memory": held, "out": str(held)}) for held in (True, False))
    assert_same(held.out, read.out)


def test_on_a_gpu():
    with cases.small_windows():
        keys = {"dataset": "arrays", "model": "linear", "augment": True, "val_fraction": 0.2, "rounds": 1}
        assert_like_cpu(**keys, in_memory=False, engine="cuda-graph")
        assert_like_cpu(
            bundle_cases.untrimmed, data=bundle_cases.classified, in_memory=False, engine="cuda-graph"
        )


def test_a_rank_reads_only_its_own_clients_samples():
    on_ranks(2, cases.rows_read, {"in_memory": False, "out": "run", "rounds": 3})
    first, second = (set(cases.CLIENTS[np.load(f"rows-{rank}.npy")].tolist()) for rank in range(2))
    assert (first, second) == ({0}, {1, 2, 3})


@pytest.mark.parametrize(
    ("ranks", "engine", "spoil", "words"),
    [
        (1, "native", cases.cut_short, "has changed"),
        (1, "eager", cases.overwrite, "has changed"),
        (2, "eager", os.remove, "can no longer be read"),
    ],
)
def test_a_file_that_is_lost_in_mid_run_is_named_and_the_checkpoint_stands(ranks, engine, spoil, words):
    keys = {"engine": engine, "rounds": 4, "checkpoint_every": 1, "out": "run"}
    shutil.copy("arrays/x_train.npy", "spare.npy")
    message = on_ranks(ranks, cases.failure, keys | {"in_memory": False}, spoil)
    assert f"{Path.cwd()}/arrays/x_train.npy {words}" in message
    shutil.copy("spare.npy", "arrays/x_train.npy")
    resumed = train(keys | {"in_memory": True})
    assert "resuming after round 2" in Path("run", dfl_dist.store.folder.LOG).read_text()
    wanted = dfl_dist.load_weights(train(keys | {"out": "whole"}).out)
    torch.testing.assert_close(dfl_dist.load_weights(resumed.out), wanted, rtol=0, atol=1e-13)


def test_stored_runs_are_analysed_on_demand(capsys):
    result = train({"in_memory": False, "out": "run"})
    assert not main(["hessian", "run"]) and not main(["evaluate", "run"])
    assert f'"test_accuracy": {result.metrics[-1]["test_accuracy"]}' in capsys.readouterr().out


def test_the_memory_check_counts_only_samples_that_are_held():
    def need(count, in_memory):
        np.lib.format.open_memmap("arrays/x_train.npy", "w+", np.uint8, (count, 3, 64, 64))
        np.save("arrays/y_train", np.arange(count) % 2)
        config = dfl_dist.Config(
            dataset="arrays", model="linear", clients=2, normalize="none", in_memory=in_memory
        )
        return total(need for need in estimate(plan_run(config), ranks=1)[0] if need.certain)

    for name in ("x_test", "y_test", "client_train"):
        os.remove(f"arrays/{name}.npy")
    size = 1500 * 3 * 64 * 64
    assert need(3000, True) - need(1500, True) > 0.75 * size  # the training samples, once
    assert need(3000, False) - need(1500, False) < 0.1 * size
