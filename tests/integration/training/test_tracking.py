"""W&B, with the real client and a loopback server, and TensorBoard."""

import os
import signal
import socket
import sys
from unittest.mock import patch

import psutil
import pytest
from launching import wait_until
from sweep_parts import flags
from wandb_server import WandbServer, wandb_environment

from dfl_dist import Config
from dfl_dist.cli import main
from dfl_dist.training.logs.tracking import Trackers
from dfl_dist.training.signals import StopRequest

LINES = [{"round": n, "train_loss": 1 / n, "test_loss": None if n == 2 else n / 8} for n in range(1, 7)]


@pytest.fixture
def server(tmp_path):
    wandb = pytest.importorskip("wandb")
    with WandbServer() as server, patch.dict(os.environ, wandb_environment(server.url, tmp_path), clear=True):
        yield server
        wandb.teardown()


def track(out, history, lines, status="finished", **keys):
    out.mkdir(exist_ok=True)
    config = Config(**{"wandb": True} | keys)
    trackers = Trackers(config, config.to_dict() | {"Q": 4}, out, history)
    for line in lines:
        trackers.log(line)
    trackers.close(status)


def losses(history):
    return [(line["round"], line["train_loss"]) for line in history]


def offline_histories(out):
    """The rounds in each offline folder, oldest first, from the records that `wandb sync` would upload."""
    from wandb.proto.wandb_internal_pb2 import Record

    histories = []
    for file in sorted(out.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime):
        data, records = file.read_bytes()[7:], []  # a header, then for each record 7 bytes and its content
        while data:
            end = 7 + int.from_bytes(data[4:6], "little")
            records.append(Record.FromString(data[7:end]))
            data = data[end:]
        items = [item for record in records for item in record.history.item]
        histories.append([int(item.value_json) for item in items if "round" in (item.key, *item.nested_key)])
    return histories


def test_one_wandb_run_gets_each_round_once_across_resumes(server, tmp_path):
    track(tmp_path / "a", [], LINES[:4], "interrupted")
    track(tmp_path / "a", LINES[:2], LINES[2:])  # from a checkpoint older than what W&B has
    track(tmp_path / "a", LINES, [])
    (run,) = server.runs.values()
    assert losses(run.history) == losses(LINES)
    assert run.exit_codes == [75, 0, 0]
    assert "test_loss" not in run.history[1]
    assert (run.config["Q"], run.fields["displayName"], run.fields["project"]) == (4, "a", "dfl-dist")
    metrics = run.config["_wandb"]["m"]  # "1" is a metric's name, "2" its pattern, "5" its x axis, from 1
    assert {metrics[metric["5"] - 1]["1"] for metric in metrics if "5" in metric} == {"round"}


def test_seeds_share_a_group(server, tmp_path):
    for name, keys in {"a": {"seed": 0}, "b": {"seed": 1}, "c": {"seed": 0, "rho": 0.5}}.items():
        track(tmp_path / name, [], [], **keys)
    groups = {run.fields["displayName"]: run.fields["groupName"] for run in server.runs.values()}
    assert groups["a"] == groups["b"] != groups["c"]


def test_an_agent_turns_wandb_on_and_a_finished_run_delivers_its_history(server, tmp_path):
    os.environ.update(WANDB_SWEEP_ID="sweep1", WANDB_RUN_ID="again", WANDB_PROJECT="theirs")
    track(tmp_path / "a", LINES, [], wandb=False)
    assert losses(server.runs["again"].history) == losses(LINES)
    assert (server.runs["again"].fields["sweep"], server.runs["again"].fields["project"]) == (
        "sweep1",
        "theirs",
    )


@pytest.mark.parametrize("rounds_before", [2, 6])
def test_a_killed_helper_loses_no_round_and_preemption_is_still_reported(server, tmp_path, rounds_before):
    os.environ.update(WANDB_SWEEP_ID="sweep1", WANDB_RUN_ID="run0")
    server.points["run0"] = {}
    earlier = set(psutil.Process().children())
    trackers = Trackers(Config(), {}, tmp_path, LINES[:rounds_before])
    (helper,) = set(psutil.Process().children()) - earlier
    helper.terminate()
    helper.wait(30)
    for line in LINES[rounds_before:]:
        trackers.log(line)
    trackers.close("interrupted")
    assert losses(server.runs["run0"].history) == losses(LINES)
    assert server.due == ["run0"]


@pytest.mark.parametrize(("stopped", "code", "due"), [(True, 255, []), (False, 75, ["run0"])])
def test_a_run_that_its_sweep_stopped_is_not_handed_out_again(server, tmp_path, stopped, code, due):
    os.environ.update(WANDB_SWEEP_ID="sweep1", WANDB_RUN_ID="run0")
    server.points["run0"] = {}
    trackers = Trackers(Config(), {}, tmp_path, LINES)
    server.runs["run0"].stopped = stopped  # the agent's SIGTERM comes before the run hears of this
    trackers.close("interrupted")
    assert (server.runs["run0"].exit_codes, server.due) == ([code], due)


def test_wandbs_stop_button_interrupts_a_run_and_is_no_preemption(server, tmp_path, monkeypatch):
    from wandb.sdk.lib.run_stopping import RunStopChecker

    monkeypatch.setitem(RunStopChecker.__init__.__kwdefaults__, "poll_interval", 0.1)
    os.environ.update(WANDB_RUN_ID="run0")
    server.points["run0"] = {}
    server.runs["run0"].fields["config"], server.runs["run0"].stopped = "{}", True
    with StopRequest().listening(signal.SIGINT) as stop:
        trackers = Trackers(Config(wandb=True), {}, tmp_path, LINES)
        wait_until(lambda: stop.signal, seconds=120)
    trackers.close("interrupted")
    assert (server.runs["run0"].exit_codes, server.due) == ([255], [])


def test_divergence_is_reported_to_wandb_but_is_no_failure_for_its_agent(server, tmp_path):
    command = ["train", *flags(lr=1e38, precision="fp32", engine="eager")]
    assert main(command) == 3
    os.environ.update(WANDB_SWEEP_ID="sweep1", WANDB_RUN_ID="run0", WANDB_SWEEP_PARAM_PATH="config.yaml")
    (tmp_path / "config.yaml").write_text("lr: {value: 1.0e+38}")
    assert main(command) == 0
    assert server.runs["run0"].exit_codes == [3]
    assert main([*command, "--rho=-1"]) == 2


def test_offline_the_newest_folder_holds_the_whole_run(server, tmp_path):
    os.environ["WANDB_MODE"] = "offline"
    track(tmp_path / "a", [], LINES[:3], "interrupted")
    track(tmp_path / "a", LINES[:3], LINES[3:])
    assert offline_histories(tmp_path / "a") == [[1, 2, 3], [1, 2, 3, 4, 5, 6]]
    assert not server.runs


@pytest.mark.parametrize("missing", ["account", "network"])
def test_wandb_falls_back_to_offline(server, tmp_path, caplog, missing):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        if missing == "account":
            del os.environ["WANDB_API_KEY"]
        else:
            os.environ.update(
                WANDB_BASE_URL=f"http://127.0.0.1:{closed.getsockname()[1]}", WANDB_HTTP_TIMEOUT="1"
            )
        track(tmp_path / "a", [], LINES)
    assert "W&B runs offline" in caplog.text
    assert offline_histories(tmp_path / "a") == [[1, 2, 3, 4, 5, 6]]


def test_a_server_that_goes_away_does_not_hold_the_run(server, tmp_path):
    os.environ["WANDB_FINISH_TIMEOUT"] = "1"
    trackers = Trackers(Config(wandb=True), {}, tmp_path, [])
    server.__exit__()
    trackers.log(LINES[0])
    trackers.close("finished")
    (run,) = server.runs.values()
    assert not run.exit_codes


def test_missing_packages_give_a_warning_each(tmp_path, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    track(tmp_path, [], LINES, tensorboard=True)
    assert [record.getMessage().split(" is off")[0] for record in caplog.records] == ["W&B", "TensorBoard"]


def test_tensorboard_shows_each_round_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    track(tmp_path, [], LINES[:4], "interrupted", wandb=False, tensorboard=True)
    track(tmp_path, LINES[:2], LINES[2:], wandb=False, tensorboard=True)
    board = events.EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [(event.step, event.value) for event in board.Scalars("test_loss")] == [
        (n, n / 8) for n in (1, 3, 4, 5, 6)
    ]
