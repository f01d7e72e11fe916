"""GPUs that torch or NCCL cannot use. A script stands in for nvidia-smi."""

import os
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from paths import ROOT

from dfl_dist import Config
from dfl_dist.cluster.machine import visible_gpus
from dfl_dist.comm import gpus
from dfl_dist.comm import join as joining
from dfl_dist.comm.gpus import bound_by_slurm, unusable_gpus
from dfl_dist.comm.join import join
from dfl_dist.errors import InputError

OLD_DRIVER = "NVIDIA H100, 550.54.15\n" * 8


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def pretend(answer, cuda="13.0", capability=None, then=""):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{answer}'\n{then}")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)  # as NVML counts, whatever the driver
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla V100")

    return pretend


@pytest.mark.parametrize(
    ("answer", "cuda", "capability", "words"),
    [
        (OLD_DRIVER, "13.0", None, ["8 GPUs (NVIDIA H100)", "driver 580 or later", "550.54.15", "cu126"]),
        ("Tesla T4, 470.82.01", "12.6", None, ["GPU (Tesla T4)", "driver 525", "Update the driver."]),
        (OLD_DRIVER, None, None, ["without CUDA", "cu126"]),
        ("NVIDIA H100, 580.65.06", None, None, ["without CUDA", "pip install"]),
        ("NVIDIA H100, 580.65.06", "13.0", None, ["does not start", "torch.cuda.init()"]),
        ("Failed to initialize NVML: Driver/library version mismatch", "13.0", None, ["Reboot"]),
        ("", "13.0", (7, 0), ["Tesla V100", "compute capability 7.0", "cu126"]),
    ],
)
def test_unusable_gpus_are_named_with_their_cure(machine, answer, cuda, capability, words):
    machine(answer, cuda, capability)
    world = join("auto", 60)
    assert world.device.type == "cpu"
    assert [word for word in words if word not in world.unusable_gpus] == []
    with pytest.raises(InputError) as refusal:
        join("cuda", 60)
    assert world.unusable_gpus in str(refusal.value)


def test_gpus_that_work_are_absent_or_are_hidden_give_no_sentence(machine, monkeypatch):
    machine("NVIDIA H100, 580.65.06", capability=(7, 5))
    assert unusable_gpus() is None
    machine("No devices were found")
    assert unusable_gpus() is None
    machine(OLD_DRIVER)
    assert join("cpu", 60).unusable_gpus is None
    for visible, hidden in {"": True, "-1": True, "NoDevFiles": True, "0,1": False, "GPU-8f": False}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert (unusable_gpus() is None) == hidden


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE"])
@pytest.mark.parametrize(
    ("answer", "then", "quoted"),
    [
        ("NVIDIA-SMI has failed.\nMore", "exit 9", '"NVIDIA-SMI has failed."'),
        ("", "exit 9", '"exit code 9"'),
        ("", "exec sleep 60", '"no answer in 0.1 s"'),
    ],
)
def test_a_failing_driver_is_named_if_gpus_were_given(machine, monkeypatch, variable, answer, then, quoted):
    machine(answer, then=then)
    if "sleep" in then:
        monkeypatch.setattr(gpus, "_SMI_PATIENCE", 0.1)
    assert unusable_gpus() is None
    monkeypatch.setenv(variable, "1")
    assert quoted in join("auto", 60).unusable_gpus


@pytest.mark.parametrize("cuda", ["13.0", None])
def test_cu126_is_offered_with_its_command_but_not_for_blackwell(machine, cuda):
    for name in ("B200", "GB200", "GeForce RTX 5090", "RTX PRO 6000 Blackwell Server Edition"):
        machine(f"NVIDIA {name}, 570.124.06", cuda)
        assert (
            "Update the driver" in unusable_gpus() and "install torch's cu126" not in unusable_gpus().lower()
        )
    for name in ("RTX 5000 Ada Generation", "A100-SXM4-80GB", "GH200 480GB"):
        machine(f"NVIDIA {name}, 570.124.06", cuda)
        assert "cu126 wheel (docs/clusters.md" in unusable_gpus()
    assert "--force-reinstall torch torchvision --index-url" in (ROOT / "docs/clusters.md").read_text()


@pytest.mark.parametrize(
    ("capability", "last", "refused"),
    [((10, 0), "sm_90", True), ((10, 0), "compute_90", False), ((12, 1), "sm_120", False)],
)
def test_a_gpu_that_is_newer_than_the_wheel(machine, monkeypatch, capability, last, refused):
    machine("", capability=capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_50", "sm_90", last])
    reason = unusable_gpus()
    assert ("capability 10.0" in reason and "CUDA 13 wheel" in reason) if refused else reason is None


def test_a_sweep_counts_unusable_gpus_as_absent(machine, caplog):
    machine(OLD_DRIVER)
    assert visible_gpus([Config(device="cpu")]) == [] and not caplog.text
    assert visible_gpus([Config()]) == [] and "driver 580" in caplog.text
    with pytest.raises(InputError, match="driver 580"):
        visible_gpus([Config(device="cuda")])
    machine("", capability=(9, 0))
    assert len(visible_gpus([Config()])) == 8


def test_only_slurm_tasks_that_share_a_node_and_see_one_gpu_are_warned(monkeypatch):
    def warned(hosts, visible):
        return bool(bound_by_slurm([{"host": host, "visible_gpus": visible} for host in hosts]))

    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert not warned("aa", 1)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert [warned("aabb", 1), warned("ab", 1), warned("aa", 2), warned("aa", 0)] == [
        True,
        False,
        False,
        False,
    ]


def test_nccl_starts_after_the_warning_and_with_a_patient_watchdog(monkeypatch, caplog):
    started = {}
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="first"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(
        joining, "_meet", lambda timeout, hello, confined: (None, 0, [hello, hello | {"gpu": "second"}])
    )
    monkeypatch.setattr(joining.dist, "get_backend_config", lambda: "cuda:nccl")
    monkeypatch.setattr(
        joining.dist, "init_process_group", lambda backend, **given: started.update(given, said=caplog.text)
    )
    world = joining._initialise(torch.device("cuda", 0), 100, None, False)
    assert "--gpu-bind=none" in started["said"]
    assert started["timeout"] == timedelta(seconds=160) and world._nccl_timeout == 100
