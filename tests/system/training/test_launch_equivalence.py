"""One command gives one model, alone and under a real torchrun."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
from comparison import assert_same_run, pictures
from launching import Forked

from dfl_dist import cli
from dfl_dist.store import folder


def stored(out):
    return SimpleNamespace(out=out, lines=folder.read_metrics(out), summary=folder.read_summary(out))


def test_one_rank_and_eight_give_one_model():
    data = pictures([9] * 20)
    np.savez("data.npz", **{name: array for name, array in data.items() if name != "client_train"})
    command = ["train", "--dataset=data.npz", "--clients=20", "--topology=random", "--neighbors=4"]
    command += ["--model=cnn", "--augment=True", "--batch_size=4", "--local_epochs=1", "--rounds=3"]
    command += ["--precision=fp64", "--device=cpu"]
    assert cli.main([*command, "--out=one"]) == 0
    torchrun = ["torch.distributed.run", "--standalone", "--nproc_per_node=8"]
    with Forked([*torchrun, "-m", "dfl_dist", *command, "--out=eight"]) as launch:
        assert launch.wait() == 0, launch.output()
    one, eight = stored(Path("one")), stored(Path("eight"))
    assert (one.summary["world_size"], eight.summary["world_size"]) == (1, 8)
    assert_same_run(eight, one)
