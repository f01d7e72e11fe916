"""What a checkpoint holds, when it is written, and what damage, a full disk and divergence do to it."""

import hashlib
import json
import os
import resource
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import fault_parts as runs
import numpy as np
import pytest
import torch
from fault_parts import assert_same_run, checkpoints, command, contents, stop_after, summary, train
from ranks import run_ranks
from safetensors.torch import load_file

import dfl_dist
from dfl_dist.training import rounds

NEWEST = Path("run/checkpoints/round-000003")


@pytest.fixture(autouse=True)
def _data(_in_scratch_folder):
    runs.write_data()


class Numbered(dfl_dist.Algorithm):
    """Client c's weights are all c."""

    def round(self, fed, state):
        state.clients["x"].copy_(torch.tensor(fed.clients)[:, None])


def test_files_are_plain_safetensors_keyed_by_client_under_checksums():
    run_ranks(2, command, {"algorithm": f"{__file__}:Numbered", "rounds": 3})
    manifest = json.loads((NEWEST / "manifest.json").read_text())
    assert manifest["format_version"] == 2
    assert sorted(manifest["files"]) == [
        "clients-0-2.safetensors",
        "clients-3-5.safetensors",
        "shared.safetensors",
    ]
    for name, file in manifest["files"].items():
        assert hashlib.sha256((NEWEST / name).read_bytes()).hexdigest() == file["sha256"]
    stored = load_file(NEWEST / "clients-3-5.safetensors")
    assert torch.equal(stored["4/state/x/0.weight"], torch.full((6, 4), 4.0, dtype=torch.float64))
    for client in np.arange(6):
        module = runs.normed((4,), 3)
        module.load_state_dict(dfl_dist.load_weights("run", client))
        assert all((parameter == client).all() for parameter in module.parameters())
    with pytest.raises(dfl_dist.InputError, match="from 0 to 5"):
        dfl_dist.load_weights("run", 6)


def test_a_rank_splits_its_clients_over_files_of_bounded_size(monkeypatch):
    monkeypatch.setattr("dfl_dist.training.saving.checkpoints._FILE_BYTES", 1)
    stop_after(3)
    assert len(list(NEWEST.glob("clients-*"))) == 6
    run_ranks(2, command)
    train(out="whole")
    assert_same_run("run", "whole", 1e-9)


@pytest.mark.parametrize(("keep", "left"), [("checkpoint", ["round-000007"]), ("model", [])])
def test_two_are_kept_while_running_and_then_what_keep_says(keep, left):
    seen = []
    train(lambda line: seen.append(checkpoints()), checkpoint_every=2, rounds=7, keep=keep)
    assert [[int(name[-6:]) for name in names] for names in seen] == [
        [],
        [],
        [2],
        [2],
        [2, 4],
        [2, 4],
        [6, 7] if keep == "checkpoint" else [4, 6],  # the last round is saved before it is evaluated
    ]
    assert checkpoints() == left


@pytest.mark.parametrize("cost", [0.1, 2.0, 10.0])
def test_by_the_clock_saving_takes_under_5_percent_and_risks_minutes(cost, monkeypatch):
    clock, saves, save = SimpleNamespace(now=0.0), [0.0], rounds.save_checkpoint

    def slow_save(*arguments):
        save(*arguments)
        clock.now += cost
        saves.append(clock.now)

    monkeypatch.setattr(rounds, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(rounds, "save_checkpoint", slow_save)
    keys = {"checkpoint_every": None, "rounds": 60, "eval_every": 0, "model": "linear", "keep": "model"}
    train(lambda _: setattr(clock, "now", clock.now + 20), **keys)
    assert len(saves) > 4 and cost / np.diff(saves[1:]).min() < 0.05
    assert np.diff(saves).max() < 300


def test_any_damage_to_the_newest_gives_a_warning_and_the_one_before():
    train(out="whole", rounds=4)
    stop_after(3)
    shutil.move("run", "intact")
    rng = np.random.default_rng(0)
    for name in sorted(os.listdir("intact/checkpoints/round-000003")):
        for damage in ("a bit", "a bit", "cut", "empty", "gone"):
            shutil.copytree("intact", "run")
            data = bytearray((NEWEST / name).read_bytes())
            data[rng.integers(len(data))] ^= 1 << rng.integers(8)
            (NEWEST / name).write_bytes({"a bit": data, "cut": data[:-1]}.get(damage, b""))
            if damage == "gone":
                (NEWEST / name).unlink()
            code, said = command(rounds=4)
            assert code == 0 and f"round-000003 is damaged: {name}" in said and "after round 2" in said
            assert_same_run("run", "whole")
            shutil.rmtree("run")


def test_damage_that_one_rank_finds_sends_all_ranks_back():
    keys = {"algorithm": runs.part("Awkward")}
    run_ranks(2, stop_after_round_3, keys)
    (NEWEST / "clients-3-5.safetensors").write_bytes(b"")
    assert "resuming after round 2" in run_ranks(2, command, keys)[0][1]
    train(**keys, out="whole")
    assert_same_run("run", "whole", 1e-9)


def stop_after_round_3(keys):
    with pytest.raises(dfl_dist.RunError, match="ZeroDivisionError"):
        train(lambda line: 1 / (line["round"] - 3), **keys)


def test_when_all_are_damaged_nothing_is_touched():
    stop_after(3)
    for file in Path("run/checkpoints").glob("*/shared.safetensors"):
        file.write_bytes(b"")
    before = contents()
    code, said = command()
    assert code == 2 and "every checkpoint in run is damaged" in said and contents() == before


@pytest.mark.parametrize(
    "file", [NEWEST / "manifest.json", Path("run/summary.json")], ids=lambda file: file.name
)
def test_a_later_format_is_refused(file):
    stop_after(3)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 3}))
    before = contents()
    code, said = command()
    assert code == 2 and "format 3" in said and "Upgrade" in said and contents() == before


class Unsavable(dfl_dist.Algorithm):
    def __init__(self, fault: str):
        self.fault = fault

    def round(self, fed, state):
        name, value = {
            "list": ("odd", [1]),
            "complex": ("odd", torch.zeros(len(fed.clients), dtype=torch.complex128)),
            "slash": ("x/0.bias", torch.zeros(len(fed.clients), 6)),
            "uneven": ("odd", torch.zeros(len(fed.clients), fed.clients[0])),
        }[self.fault]
        state.clients[name] = value


@pytest.mark.parametrize("fault", ["list", "complex", "slash", "uneven"])
def test_state_that_could_not_be_resumed_is_never_saved(fault):
    (code, said), other = run_ranks(2, command, {"algorithm": f"{__file__}:Unsavable", "fault": fault})
    assert code == 2 and "error: algorithm: " in said and other == (2, "") and checkpoints() == []


def assert_spared_and_resumes(said, saved, make_room=lambda: None):
    assert "The disk is full" in said and "Traceback" not in said and said.count("error: ") == 1
    assert contents("run/checkpoints") == saved
    make_room()
    assert "resuming after round 3" in command()[1]
    train(out="whole")
    assert_same_run("run", "whole", 1e-9)


def with_small_files_on_rank_1():
    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    return command()


def test_a_quota_on_one_rank_ends_all_and_spares_the_checkpoints():
    stop_after(3)
    saved = contents("run/checkpoints")
    (code, said), other = run_ranks(2, with_small_files_on_rank_1)
    assert code == 1 and other == (1, "") and "on rank 1: cannot write" in said
    assert summary()["status"] == "failed"
    assert_spared_and_resumes(said, saved)


@pytest.mark.parametrize("room", [0, 16_000])
def test_a_full_disk_spares_the_checkpoints(room):
    os.mkdir("run")
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "run"], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        stop_after(3)
        saved = contents("run/checkpoints")
        Path("run/ballast").write_bytes(bytes(shutil.disk_usage("run").free - room))
        code, said = command()
        assert code == 1
        assert_spared_and_resumes(said, saved, Path("run/ballast").unlink)
    finally:
        subprocess.run(["umount", "run"], check=True)


class Poisoned(dfl_dist.Algorithm):
    def __init__(self, after_mixing: bool):
        self.after_mixing = after_mixing

    def round(self, fed, state):
        if self.after_mixing:
            super().round(fed, state)
        if fed.round == 3 and 4 in fed.clients:
            state.clients["x"][fed.clients.index(4), 0] = torch.nan
        if not self.after_mixing:
            super().round(fed, state)


@pytest.mark.parametrize("after_mixing", [False, True])
def test_divergence_names_the_round_and_the_client_and_spares_the_checkpoints(after_mixing):
    keys = {"algorithm": f"{__file__}:Poisoned", "after_mixing": after_mixing}
    (code, said), other = run_ranks(2, command, keys)
    assert code == 3 and other == (3, "") and "diverged in round 3" in said and "client 4" in said
    assert summary()["status"] == "diverged" and "client 4" in summary()["message"]
    assert checkpoints() == ["round-000001", "round-000002"]
    assert all(tensor.isfinite().all() for tensor in dfl_dist.load_weights("run", 4).values())


@pytest.mark.parametrize("keep", ["checkpoint", "model"])
@pytest.mark.parametrize(
    "keys", [{"lr": 1e38}, {"algorithm": "fedavg", "lr": 1e3, "server_lr": 1e38}], ids=["lr", "server"]
)
def test_a_diverged_run_leaves_strict_json_and_no_model(keys, keep):
    result = train(**keys, model="mlp", precision="fp32", rounds=1, keep=keep)
    assert result.status == "diverged" and result.model is None
    assert checkpoints() == [] and not Path("run/model.safetensors").exists()
    for text in [*Path("run/metrics.jsonl").read_text().splitlines(), Path("run/summary.json").read_text()]:
        json.loads(text, parse_constant=pytest.fail)
