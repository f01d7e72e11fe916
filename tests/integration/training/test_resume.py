"""What the same command does in a folder that has been used."""

import os
import shutil
import sys
from pathlib import Path

import fault_parts as runs
import networkx as nx
import pytest
import torch
from fault_parts import assert_same_run, command, contents, part, stop_after, summary, train
from ranks import Ranks, run_ranks

import dfl_dist
from dfl_dist.store import folder

OWN_MODEL = "from torch import nn\n\n\ndef net(shape, classes):\n    return nn.Linear(shape[0], classes{})\n"


@pytest.fixture(autouse=True)
def _data(_in_scratch_folder):
    runs.write_data()


@pytest.mark.parametrize(
    "algorithm", ["dfedsam-mgs", "scaffold", part("Awkward")], ids=["gossip", "server", "own"]
)
def test_sam_with_momentum_and_decay_for_2_and_2_rounds_is_4_rounds(algorithm):
    keys = {"algorithm": algorithm, "rho": 0.05, "momentum": 0.9, "lr_decay": 0.9, "weight_decay": 0.01}
    train(**keys, rounds=2)
    seen = []
    result = train(seen.append, **keys, rounds=4)
    assert [line["round"] for line in seen] == [3, 4] and len(result.metrics) == 4
    train(**keys, rounds=4, out="whole")
    assert_same_run("run", "whole")


def test_a_finished_run_returns_at_once_and_changes_nothing():
    first = train()
    before = contents()
    again = train(pytest.fail, eval_every=1, engine="eager")
    assert (again.status, again.metrics) == ("finished", first.metrics)
    torch.testing.assert_close(again.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)
    code, said = command(rounds=3)
    assert code == 0 and "this result is of 6" in said
    assert contents() == before


def test_rounds_may_be_lowered_to_the_checkpoint_but_not_below():
    stop_after(3)
    code, said = command(rounds=2)
    assert code == 2 and "has done 3 already" in said
    train(rounds=3)
    train(rounds=3, out="whole")
    assert_same_run("run", "whole")


@pytest.mark.parametrize(
    ("first", "then", "named"),
    [
        ({}, {"lr": 0.2}, "lr was 0.1, and is now 0.2"),
        ({}, {"algorithm": "dfedavg"}, "algorithm was dfedsam-mgs"),
        ({}, {"precision": "fp32", "seed": 1}, "seed was 0, and is now 1; precision was fp64"),
        ({"algorithm": "dispfl"}, {"rounds": 9}, "schedule depends on it"),
        ({"keep": "model"}, {"rounds": 9}, "no checkpoint to go on from"),
    ],
)
def test_another_run_is_refused_by_name(first, then, named):
    train(**first)
    before = contents()
    code, said = command(first | then)
    assert code == 2 and named in said and "--overwrite" in said and contents() == before


def test_a_lost_model_that_no_checkpoint_restores_is_named():
    train(keep="model")
    Path("run/model.safetensors").unlink()
    before = contents()
    code, said = command(keep="model")
    assert code == 2 and "model.safetensors is missing or damaged" in said and contents() == before


def test_an_algorithms_default_may_be_spelt_out():
    stop_after(2)
    assert "resuming after round 2" in command(Q=4, rho=0.01)[1]


def test_files_count_by_their_content():
    nx.write_edgelist(nx.cycle_graph(6), "graph.txt", data=False)
    stop_after(2, topology="graph.txt")
    shutil.copy("data.npz", "moved.npz")
    shutil.copy("graph.txt", "moved.txt")
    runs.write_data(seed=1)
    nx.write_edgelist(nx.path_graph(6), "graph.txt", data=False)
    code, said = command(topology="graph.txt")
    assert (
        code == 2 and "data.npz: the data have changed" in said and "graph.txt: the graph has changed" in said
    )
    assert "resuming after round 2" in command(dataset="moved.npz", topology="moved.txt")[1]


@pytest.mark.parametrize("finished", [False, True])
def test_a_changed_source_file_warns_and_changed_tensors_are_refused(finished, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def with_source(text, **keys):
        Path("edited_net.py").write_text(text)
        sys.modules.pop("edited_net", None)
        return command(keys, model="edited_net:net")

    with_source(OWN_MODEL.format(""), rounds=2)
    rounds = 2 if finished else 4
    code, said = with_source(OWN_MODEL.format(", bias=False"), rounds=rounds)
    assert code == 2 and "the model's forward has changed" in said
    code, said = with_source(OWN_MODEL.format("") + "# a note\n", rounds=rounds)
    assert code == 0 and "the model's source file differs" in said and "--overwrite" in said


def test_an_unseeded_module_resumes_from_the_stored_start_and_frozen_weights():
    def run(seed, rounds, out):
        torch.manual_seed(seed)
        module = runs.normed((4,), 3)
        module[0].requires_grad_(False)
        config = dfl_dist.Config(**runs.TINY | {"algorithm": part("Awkward"), "rounds": rounds, "out": out})
        dfl_dist.train(config, model=module)

    run(1, 2, "run")
    run(2, 4, "run")
    run(1, 4, "whole")
    assert_same_run("run", "whole")


def test_a_second_run_is_refused_and_leaves_the_live_one_untouched():
    keys = {"algorithm": part("Gated")}
    runs.hold(3)
    with Ranks(2, command, keys) as live:
        runs.arrivals(3, 2)
        before = contents()
        assert folder.is_live(Path("run"))
        for code, said in (command(keys), run_ranks(2, command, keys | {"overwrite": True})[0]):
            assert code == 2 and "another run is using run" in said
        assert contents() == before
        runs.release(3)
        assert live.result(0)[0] == 0
    assert not folder.is_live(Path("run"))
    command(keys, out="whole")
    assert_same_run("run", "whole", 1e-9)


def test_overwrite_removes_the_earlier_results_and_nothing_else():
    train(lr=0.5, rounds=8)
    ours = ["hessian.json", "landscape-2d.png", "wandb/run-id", "tensorboard/events.out.tfevents.1"]
    theirs = ["notes.txt", "wandb/offline-run/log", "checkpoints/round-000003-best/manifest.json"]
    for name in ours + theirs:
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text("text")
    train(overwrite=True)
    assert [name for name in ours + theirs if Path("run", name).exists()] == theirs
    train(out="whole")
    assert_same_run("run", "whole")


def test_a_failed_run_says_that_overwrite_would_erase_it(caplog):
    stop_after(2, overwrite=True)
    assert "leave out --overwrite" in caplog.text


def test_overwrite_holds_for_a_launch_but_not_for_its_requeue(monkeypatch):
    def first_round(job, restarts):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        seen = []
        train(seen.append, overwrite=True)
        return seen[0]["round"] if seen else None

    assert first_round("1", "0") == 1
    assert first_round("1", "0") == 1  # a second call in one job
    assert first_round("1", "1") is None
    assert first_round("2", "1") == 1  # requeued before it had started


def test_a_users_files_are_not_overwritten():
    os.mkdir("run")
    Path("run/config.yaml").write_text("lr: 0.1  # mine\n")
    Path("run/summary.json").write_text("{}")
    code, said = command()
    assert code == 2 and "damaged or not ours" in said
    os.remove("run/summary.json")
    assert command()[0] == 0 and Path("run/config.before.yaml").read_text() == "lr: 0.1  # mine\n"


@pytest.mark.parametrize("damage", ["deleted", "cut short"])
@pytest.mark.parametrize("name", ["summary.json", "model.safetensors", "config.yaml", "metrics.jsonl"])
def test_the_checkpoint_alone_is_enough(name, damage):
    for out in ("run", "whole"):
        train(out=out, rounds=4)
    file = Path("run", name)
    file.unlink() if damage == "deleted" else file.write_bytes(file.read_bytes()[:-20])
    if name != "metrics.jsonl":
        train(rounds=4)
        assert_same_run("run", "whole")
    ours, theirs = (train(out=out).model.state_dict() for out in ("run", "whole"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert summary()["round"] == runs.metrics()[-1]["round"] == 6


def test_without_a_checkpoint_the_run_says_that_it_starts_again():
    stop_after(3, checkpoint_every=0)
    code, said = command()
    assert code == 0 and "starts again from round 1" in said and len(runs.metrics()) == 6
