"""The estimate of a run's memory, and the refusals that rest on it."""

import logging
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import run_ranks

import dfl_dist
from dfl_dist import cli
from dfl_dist.cluster import memory_check as room
from dfl_dist.cluster.checks import check_points
from dfl_dist.cluster.points import Point
from dfl_dist.cluster.profile import read_profile
from dfl_dist.cluster.status import read_statuses
from dfl_dist.comm.join import join
from dfl_dist.comm.mixer import Mixer
from dfl_dist.comm.placement import Placement
from dfl_dist.errors import InputError
from dfl_dist.machine import MemoryLimit
from dfl_dist.training.preparation import memory
from dfl_dist.training.preparation.plan import plan_run

MB = 10**6


def megabyte(input_shape, num_classes):
    return torch.nn.Sequential(torch.nn.Linear(2, 50_000), torch.nn.Linear(50_000, 2, bias=False))


def tiny(input_shape, num_classes):
    return torch.nn.Linear(2, 2)


def config(model="megabyte", **keys):
    x, y = np.random.default_rng(0).normal(size=(1000, 2)).astype(np.float32), np.arange(1000) % 2
    np.savez("data.npz", x_train=x, y_train=y, x_test=x[:4], y_test=y[:4])
    common = {"dataset": "data.npz", "model": f"{__file__}:{model}", "partition": "iid", "clients": 500}
    common |= {"algorithm": "dfedavg", "rounds": 1, "local_steps": 1, "device": "cpu", "out": "run"}
    return dfl_dist.Config(**common | keys)


def needed(plan, ranks=1, **options):
    needs = memory.estimate(plan, ranks, **options)
    return memory.total(need for of_rank in needs for need in of_rank if need.certain and not need.loaded)


def limit_to(monkeypatch, size, pool="job"):
    for module in (memory, room):
        monkeypatch.setattr(
            module, "memory_limits", lambda: [MemoryLimit("the test's limit", size, size, pool)]
        )


@pytest.mark.parametrize(
    ("algorithm", "models"), [("dfedavg", 500), ("kgt", 1500), ("fedavg", 50), ("scaffold", 650)]
)
def test_the_state_is_counted_once_on_any_number_of_ranks(algorithm, models):
    plan = plan_run(config(algorithm=algorithm))
    for ranks in (1, 4):
        assert needed(plan, ranks) == pytest.approx((models + 8 * ranks) * MB, abs=4 * MB)


def test_buffers_and_native_threads_are_counted():
    layers = torch.nn.Linear(2, 1000), torch.nn.BatchNorm1d(1000, affine=False), torch.nn.Linear(1000, 2)
    keys = config(clients=100)
    normed, plain = (plan_run(keys, model=torch.nn.Sequential(*chain)) for chain in (layers, layers[::2]))
    assert needed(normed) - needed(plain) == 100 * (2 * 4000 + 8)
    native = plan_run(config(engine="native", algorithm="dfedsam"))
    assert needed(native, threads=33) - needed(native) == 32 * 2 * MB


@pytest.mark.parametrize(
    "keys",
    [
        {"topology": "full", "link_failure": 0.3, "rounds": 4},
        {"topology": "grid", "chebyshev": True, "Q": 1000},
        {"topology": "random", "mgs": "fused", "Q": 4, "rounds": 4},
    ],
    ids=lambda keys: keys["topology"],
)
def test_the_estimate_of_the_matrices_is_near_the_traced_peak(keys):
    keys = config("tiny", precision="fp64", engine="eager", clients=500, eval_clients=1, keep="model", **keys)
    plan = plan_run(keys)
    mixer = Mixer(join("cpu", 60), Placement((0, 500)), mgs=keys.mgs)
    tracemalloc.start()
    for round in range(1, keys.rounds + 1):
        mixer.mix([torch.zeros(500, 6, dtype=torch.float64)], plan.topology.accelerated(round))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.6 * peak < needed(plan) < 1.15 * peak


@pytest.mark.parametrize(
    ("keys", "size", "said"),
    [
        ({}, 400 * MB, r"0.51 GB on host .* the test's limit allows 0.40 GB.* clients=500.* fewer clients"),
        ({"model": "tiny", "topology": "grid", "chebyshev": True, "Q": 1000}, 20 * MB, "a lower Q"),
    ],
)
def test_a_refusal_names_the_limit_and_the_largest_need(monkeypatch, keys, size, said):
    limit_to(monkeypatch, size)
    with pytest.raises(InputError, match=said):
        dfl_dist.train(config(**keys))


def test_activations_only_warn(monkeypatch, caplog):
    limit_to(monkeypatch, 30 * MB)
    monkeypatch.setattr(memory, "log", logging.getLogger("test"))
    memory.check_memory(plan_run(config(clients=2, batch_size=500, topology="ring")), join("cpu", 60), 1)
    assert "may need" in caplog.text and "Lower batch_size" in caplog.text


def _refusals(keys):
    world, plan, refused = join("cpu", 60), plan_run(dfl_dist.Config(**keys)), []
    for pool in ("job", f"job {world.rank}", None):
        with pytest.MonkeyPatch.context() as monkeypatch:
            limit_to(monkeypatch, 400 * MB, pool)
            try:
                memory.check_memory(plan, world, 1)
            except InputError:
                refused.append(pool)
    return refused


def test_ranks_share_a_cgroup_but_not_an_rlimit():
    keys = config().to_dict() | {"dataset": str(Path("data.npz").absolute())}
    assert run_ranks(2, _refusals, keys) == [["job"], ["job"]]


@pytest.mark.parametrize("flags", [["--dry-run"], []])
def test_a_sweep_refuses_a_point_that_cannot_fit_before_any_starts(monkeypatch, capsys, flags):
    limit_to(monkeypatch, 600 * MB)
    Path("sweep.yaml").write_text("method: grid\nparameters:\n  clients:\n    values: [20, 500]\n")
    keys = ["--dataset=data.npz", f"--model={config().model}", "--partition=iid", "--device=cpu"]
    assert cli.main(["sweep", "sweep.yaml", "--out", "out", *keys, *flags]) == 2
    assert "clients=500" in capsys.readouterr().err and not Path("out").exists()


def profile_of(text):
    Path("profile.yaml").write_text(text)
    return read_profile("profile.yaml")


def test_a_slurm_sweep_is_held_to_its_profile_and_not_to_this_machine(monkeypatch):
    limit_to(monkeypatch, MB)
    statuses = read_statuses([Point(config(device="auto"))])
    for text in ("mem_gb: 1", "nodes: 1", "mem_gb: 0.6\nnodes: 2", "mem_gb: 0.6\ngpus_per_node: 1"):
        profile = profile_of(text)
        check_points(statuses, profile.ranks, profile=profile)
    for text in ("mem_gb: 0.6", "mem_gb: 1\ntasks_per_node: 2"):
        profile = profile_of(text)
        with pytest.raises(InputError, match=r"on a node, where profile\.yaml allows"):
            check_points(statuses, profile.ranks, profile=profile)


def test_a_finished_point_needs_no_memory(monkeypatch):
    keys = config("tiny", clients=4, topology="ring")
    (cost,) = check_points(read_statuses([Point(keys)]), 2)
    assert cost.memory_bytes == memory.total(
        need for own in memory.estimate(plan_run(keys), 2) for need in own
    )
    dfl_dist.train(keys)
    limit_to(monkeypatch, MB)
    assert check_points(read_statuses([Point(keys)]), 1)[0].memory_bytes == 0


@pytest.mark.parametrize(
    ("text", "mebibytes"),
    [
        ("mem_gb: 1.5", 1536),
        ("slurm_mem: 32G", 32768),
        ("slurm_mem: 4000", 4000),
        ("slurm_mem_per_cpu: 2GB\ncpus_per_task: 4\ntasks_per_node: 2", 16384),
        ("slurm_mem_per_gpu: 1g\ngpus_per_node: 2", 2048),
        ("slurm_additional_parameters:\n  mem: 1T", 2**20),
        ("mem_gb: 0", None),
        ("slurm_mem: 0", None),
    ],
)
def test_a_profiles_memory_is_read_as_slurm_reads_it(text, mebibytes):
    assert room.node_bytes(profile_of(text)) == (mebibytes and mebibytes * 2**20)
