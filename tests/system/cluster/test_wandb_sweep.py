"""The real `wandb sweep` and `wandb agent` on the shipped sweep file, against a loopback server."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from launching import wait_until
from paths import ROOT
from sweep_parts import summaries
from wandb_server import ENTITY, SWEEP, WandbServer, wandb_environment

from dfl_dist.store.folder import read_metrics

SHIPPED = ROOT / "configs/sweep_q_rho.yaml"
POINTS = [(1, 0.2), (4, 0.01)]  # a point takes ten seconds to start, so the server hands out two of the nine


def test_each_point_arrives_once_from_two_ranks_though_one_is_preempted(tmp_path):
    pytest.importorskip("wandb")
    with WandbServer(wanted=lambda point: (point["Q"], point["rho"]) in POINTS) as server:
        environment = wandb_environment(server.url, tmp_path)
        environment |= {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "CUDA_VISIBLE_DEVICES": "",
        }
        here = {"env": environment, "cwd": tmp_path}
        subprocess.run(["wandb", "sweep", SHIPPED], check=True, timeout=300, **here)
        with subprocess.Popen([ROOT / "launch/agent.sh", f"{ENTITY}/dfl-dist/{SWEEP}"], **here) as agent:
            try:
                wait_until(
                    lambda: agent.poll() is not None or any(map(read_metrics, tmp_path.glob("runs/*")))
                )
                (torchrun,) = [
                    p for p in psutil.Process(agent.pid).children() if "--standalone" in p.cmdline()
                ]
                # As Slurm does, signal wandb's helper too.
                for process in [torchrun, *torchrun.children(recursive=True)]:
                    process.send_signal(signal.SIGTERM)
                assert agent.wait(600) == 0
            finally:
                agent.terminate()

    # Before those, the dying helper may report an exit of its own.
    assert [run.exit_codes[-2:] for run in server.runs.values()] == [[75, 0], [0]]
    folders = {
        (s["resolved"]["Q"], s["resolved"]["rho"]): (f, s) for f, s in summaries(tmp_path / "runs").items()
    }
    metric = yaml.safe_load(SHIPPED.read_text())["metric"]["name"]
    for point, run in zip(POINTS, server.runs.values(), strict=True):
        folder, summary = folders[point]
        assert (run.config["Q"], run.config["rho"], run.config["momentum"]) == (*point, 0)
        assert (summary["status"], summary["world_size"]) == ("finished", 2)
        assert [line["round"] for line in run.history] == list(range(1, summary["resolved"]["rounds"] + 1))
        for name in ("train_loss", metric):
            assert [line.get(name) for line in run.history] == [
                line.get(name) for line in read_metrics(folder)
            ]
        assert run.history[-1][metric] > 0.5
