"""The doctor's check of the engines on the pretended GPU, with faults planted in captures and streams."""

import json
from pathlib import Path

import pytest
import torch
from engine_cases import convolutional, dense
from gpu_runs import KEYS, arrays, assert_like_cpu
from odd_models import Wired
from pretended_gpu import DEVICE, PretendedGpu

from dfl_dist import Config, cli
from dfl_dist.comm.world import World
from dfl_dist.doctor import examine
from dfl_dist.doctor.engines import EngineCheck
from dfl_dist.doctor.findings import Finding
from dfl_dist.local import engine
from dfl_dist.local.replay import ReplayEngine
from dfl_dist.local.step import Step
from dfl_dist.training.preparation.plan import plan_run
from dfl_dist.training.preparation.rank import set_up_rank


def finding(build, clients=4):
    torch.manual_seed(0)
    plan = plan_run(Config(**KEYS | {"clients": clients}, engine="eager"), model=build(), dataset=arrays())
    with PretendedGpu(), torch.no_grad():
        return EngineCheck(set_up_rank(plan, World(DEVICE)).work, "auto", False).check("cuda-graph")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("CUDA error")])
def test_a_capture_that_crashes_fails_the_check_but_not_the_run(monkeypatch, error):
    right = Step.__call__

    def crashing(*given):
        if torch.cuda.is_current_stream_capturing():
            raise error
        right(*given)

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(Step, "__call__", crashing)
    found = finding(dense)
    assert found.status == "failed" and str(error) in found.text
    assert_like_cpu(expected="batched", rounds=1)


def test_a_model_that_cannot_be_captured_is_skipped():
    found = finding(lambda: Wired(lambda m, x: m.both(x / 255 if x.max() > 100 else x)))
    assert found.status == "skipped" and "call of max" in found.text


@pytest.mark.parametrize(("build", "clients"), [(convolutional, 8), (dense, 16)])
def test_the_last_streams_second_group_is_compared(monkeypatch, build, clients):
    right, groups = ReplayEngine._run_group, []

    def spoiling(self, space, call, members, losses):
        right(self, space, call, members, losses)
        groups.extend([members] * (space.stream is self._streams[3]))
        if len(groups) == 2:
            call.results[members[-1]].zero_()

    monkeypatch.setattr(engine, "MAX_SLOTS", 2)
    monkeypatch.setattr(ReplayEngine, "_run_group", spoiling)
    assert finding(build, clients).text.startswith("wrong numbers")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ["engine compiled, cnn"]),
        (["--engine=compiled"], ["engine compiled"]),
        (["--deterministic"], []),
    ],
)
def test_it_compiles_once_at_most(monkeypatch, flags, expected):
    for name in ("check_route", "check_checkpoint", "_Examination._estimates"):
        monkeypatch.setattr(f"{examine.__name__}.{name}", lambda *_: Finding("ok", ""))
    monkeypatch.setattr(examine, "ENGINES", ["compiled"])
    monkeypatch.setattr(EngineCheck, "_compare", lambda *_: Finding("ok", "compared"))
    with PretendedGpu():
        assert cli.main(["doctor", "--clients=12", *flags]) == 0
    checks = json.loads(Path("doctor.json").read_text())["checks"]
    assert [check["part"] for check in checks if check["text"] == "compared"] == expected
