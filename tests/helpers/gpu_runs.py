"""Whole runs on the pretended GPU, compared with the CPU's `eager` in fp64.

    assert_like_cpu(algorithm="scaffold", momentum=0.9)               any keys, over those of KEYS
    assert_like_cpu(build, data=arrays, ranks=2)                      your own model and data
    assert_like_cpu(devices=("cuda", "cpu", "cuda"))                  a round on each, with resumes between
    assert_like_cpu(engine="compiled")                                another engine
    assert_like_cpu(build, expected="eager")                          a model that must not be captured

`build` and `data` are functions without arguments, at the top level of a module if there are several ranks. With
`model="..."` or `dataset="..."` among the keys they are not used. A key that is None is left out.
"""

import re
import signal
import tempfile
from contextlib import nullcontext
from types import SimpleNamespace

import engine_cases
import pytest
import torch
from engine_cases import dense
from pretended_gpu import PretendedGpu
from standing_ranks import on_ranks

import dfl_dist
from dfl_dist.store import folder

KEYS = {
    "precision": "fp64",
    "partition": "iid",
    "clients": 4,
    "topology": "ring",
    "rounds": 2,
    "local_epochs": 1,
    "batch_size": 8,
    "lr": 0.05,
    "lr_decay": 0.8,  # a rate that a graph has frozen shows in the second round
}


def arrays():
    return {name: values for name, values in engine_cases.arrays().items() if name != "client_train"}


def train(device, build=dense, data=arrays, keys=None, stop_after=None):
    """One run, which a signal may stop after a round. On "cuda", the result also has the pretended GPU's counts."""
    keys = {name: value for name, value in (KEYS | (keys or {})).items() if value is not None}
    config, gpu = dfl_dist.Config(**keys, device=device), PretendedGpu()

    def stop(metrics):
        if metrics["round"] == stop_after:
            signal.raise_signal(signal.SIGTERM)

    with gpu if device == "cuda" else nullcontext():
        torch.manual_seed(0)
        objects = {name: make() for name, make in (("model", build), ("dataset", data)) if name not in keys}
        try:
            result = dfl_dist.train(config, **objects, callback=stop)
        except dfl_dist.Interrupted as stopped:
            result = stopped.result
    assert result.status == ("interrupted" if stop_after else "finished")
    assert result.summary["resolved"]["device"] == device
    counts = {name: getattr(gpu, name) for name in ("captures", "replays", "waits", "tuned", "compiled")}
    log = (result.out / folder.LOG).read_text()
    return SimpleNamespace(out=result.out, metrics=result.metrics, summary=result.summary, log=log, **counts)


def assert_like_cpu(build=dense, *, data=arrays, ranks=1, devices=("cuda",), expected=None, **keys):
    """Compare the weights and the metrics, and return the last run. `expected` is the engine that must train."""
    place, engine = tempfile.mkdtemp(dir="."), keys.get("engine", "auto")
    expected = expected or ("cuda-graph" if engine == "auto" else engine)
    keys = {"rounds": max(KEYS["rounds"], len(devices))} | keys
    plain = train("cpu", build, data, keys | {"engine": "eager", "out": f"{place}/cpu"})
    for device, stop_after in zip(devices, [*range(1, len(devices)), None], strict=True):
        mine = {"out": f"{place}/gpu"} | ({} if device == "cuda" else {"engine": "eager"})
        run = on_ranks(ranks, train, device, build, data, keys | mine, stop_after)
        assert run.summary["round"] == (stop_after or plain.summary["round"])
        if device == "cuda":
            assert run.summary["resolved"]["engine"] == expected
            assert run.replays or expected not in ("cuda-graph", "compiled")
    assert_same_result(run, plain)
    return run


def assert_same_result(run, plain):
    torch.testing.assert_close(
        *(dfl_dist.load_weights(each.out) for each in (run, plain)), rtol=0, atol=1e-10
    )
    for ours, theirs in zip(run.metrics, plain.metrics, strict=True):
        for name, value in theirs.items():
            if name in ours and not re.search("seconds|per_second|bytes", name):  # these depend on the launch
                assert ours[name] == (value and pytest.approx(value, rel=1e-8)), name
    assert run.metrics[-1].keys() == plain.metrics[-1].keys()
