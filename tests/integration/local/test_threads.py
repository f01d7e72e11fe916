"""A rank's threads: results that do not depend on their number, and torch's number on a busy machine."""

import subprocess
import sys
import threading

import pytest
import torch
from comparison import assert_same_run, convolutional, pictures, run, seeded
from torch import nn

import dfl_dist
from dfl_dist.config.keys import BUILT_IN
from dfl_dist.local import choose, threads
from dfl_dist.local.threads import Threads


@pytest.fixture(autouse=True)
def _one_thread_afterwards():
    yield
    torch.set_num_threads(1)


@pytest.fixture
def by_default(monkeypatch):
    """As on a machine of four cores, where nobody has set the number of threads."""
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "usable_cpus", lambda: set(range(4)))
    monkeypatch.setattr(threads.psutil, "cpu_count", lambda logical=True: 4)
    torch.set_num_threads(4)


def rectified():
    return nn.Sequential(nn.Flatten(), nn.Linear(60, 8), nn.ReLU(), nn.Linear(8, 3))


@pytest.mark.parametrize("algorithm", BUILT_IN["algorithm"])
def test_native_gives_the_same_bits_on_any_number_of_threads(algorithm):
    results = []
    for count in (1, 3):
        torch.set_num_threads(count)
        keys = {"algorithm": algorithm, "engine": "native", "rounds": 2, "local_epochs": 1, "eval_every": 1}
        config = dfl_dist.Config(**keys, partition="natural", batch_size=4, out=f"on-{count}")
        results.append(dfl_dist.train(config, model=seeded(rectified), dataset=pictures()))
        assert results[-1].summary["hardware"]["threads"] == count
    one, three = results
    torch.testing.assert_close(one.model.state_dict(), three.model.state_dict(), rtol=0, atol=0)
    assert [line | {"seconds": 0} for line in one.metrics] == [
        line | {"seconds": 0} for line in three.metrics
    ]


def test_every_thread_takes_pieces_and_an_error_reaches_the_caller():
    torch.set_num_threads(3)
    pool, together, seen = Threads(), threading.Barrier(3, timeout=60), []
    pool.run(lambda piece: (together.wait(), seen.append((piece, torch.get_num_threads()))), range(6))
    assert sorted(seen) == [(piece, 1) for piece in range(6)]
    with pytest.raises(ZeroDivisionError):
        pool.run(lambda piece: 1 / piece, range(6))


def counts_by_round(**keys):
    counts = []
    config = dfl_dist.Config(**{"rounds": 3, "clients": 4, "local_steps": 1, "topology": "ring"} | keys)
    dfl_dist.train(config, callback=lambda _: counts.append(torch.get_num_threads()))
    return counts


@pytest.mark.parametrize("engine", ["eager", "batched", "fused", "channels-last", "native"])
def test_a_small_run_keeps_torch_on_one_thread_and_gives_the_number_back(by_default, engine):
    assert counts_by_round(engine=engine) == [1, 1, 1]
    assert torch.get_num_threads() == 4


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "MKL_NUM_THREADS"])
def test_a_number_from_the_environment_stands(by_default, monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    assert counts_by_round() == [4, 4, 4]


def test_a_number_from_python_stands(by_default):
    torch.set_num_threads(3)
    assert counts_by_round() == [3, 3, 3]
    assert torch.get_num_threads() == 3


def test_a_large_run_gives_torch_the_free_cores(by_default, monkeypatch, caplog):
    monkeypatch.setattr(choose, "_WORTH_THREADS_SECONDS", 0)
    free = iter([4, 2, 4])
    monkeypatch.setattr(threads._LoadMeter, "free_cores", lambda _: next(free, None))
    caplog.set_level("INFO", "dfl_dist")
    assert counts_by_round(engine="eager", clients=1) == [4, 2, 4]
    assert caplog.text.count("torch uses 2 of its 4 threads") == 1


def test_the_meter_counts_another_process_and_not_this_one(monkeypatch):
    meter = threads._LoadMeter()
    before = meter._seconds_of_others()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"], check=True)
    assert meter._seconds_of_others() - before > 0.3
    monkeypatch.setattr(threads.psutil, "cpu_times", lambda percpu: [])
    before = meter._seconds_of_others()
    sum(range(10**6))
    assert meter._seconds_of_others() < before


def test_the_number_of_torchs_threads_changes_rounding_only():
    keys = {"engine": "channels-last", "topology": "ring", "local_epochs": 1}
    one = run(keys, build=convolutional)
    torch.set_num_threads(2)
    assert_same_run(run(keys, build=convolutional), one)
