"""The torchrun that the launch scripts and the shipped sweep start."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from launching import wait_until
from paths import ROOT
from torch.distributed.run import parse_args

# A rank that never ends by itself, under a torchrun that passes on no timeout, as torch 2.11's.
RANK = "import signal, time; signal.signal(15, signal.SIG_IGN); open('ready', 'w'); time.sleep(100)"
OLD_TORCHRUN = """if True:
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
    LocalElasticAgent._shutdown = lambda self, death_sig=15, timeout=None: self._pcontext.close(death_sig)
    from torch.distributed.elastic.multiprocessing.api import SubprocessContext
    close = SubprocessContext._close
    def noting(self, death_sig, timeout):
        print("waits", timeout)
        close(self, death_sig, 0.1)
    SubprocessContext._close = noting
    from dfl_dist.comm.torchrun import main
    main()"""


def test_stopped_ranks_get_the_time_that_was_asked_for_and_an_agent_sees_no_failure():
    environment = os.environ | {
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "77",
        "WANDB_SWEEP_PARAM_PATH": "config.yaml",
    }
    command = [sys.executable, "-c", OLD_TORCHRUN, "--standalone", "--no-python", sys.executable, "-c", RANK]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as torchrun:
        wait_until(lambda: torchrun.poll() is not None or Path("ready").exists())
        torchrun.terminate()
        assert (torchrun.communicate()[0], torchrun.returncode) == ("waits 77\n", 0)


@pytest.mark.parametrize(
    "file", ["launch/quickstart.sh", "launch/multinode.sh", "slurm/train.sbatch", "configs/sweep_q_rho.yaml"]
)
def test_torchrun_leaves_users_keys_alone(file):
    text = (ROOT / file).read_text()
    if file.endswith(".yaml"):
        text = " ".join(yaml.safe_load(text)["command"]).replace("${program}", "dfl_dist")
    words = text[text.rindex(" -m ") :].split()
    found = parse_args([*words[: words.index("train") + 1], "--m=3", "--log", "x"])
    assert (found.training_script, found.training_script_args) == (
        "dfl_dist",
        ["train", "--m=3", "--log", "x"],
    )
