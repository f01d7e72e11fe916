"""Two hosts, as network namespaces on a veth pair, started through launch/multinode.sh."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import fault_parts as runs
import pytest
from fault_parts import assert_same_run, command, part
from launching import Forked, Launched
from paths import ROOT
from ranks import run_ranks

import dfl_dist
from dfl_dist.training.preparation import sites

SCRIPT = ROOT / "launch" / "multinode.sh"
ADDRESSES = ("192.0.2.1", "192.0.2.2")


@pytest.fixture(autouse=True)
def _data(_in_scratch_folder):
    runs.write_data()


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Hosts:
    def __init__(self, names):
        self.names = names

    def link(self, state):
        ip("-n", self.names[1], "link", "set", "wire", state)

    def launched(self, host, ranks, cwd="."):
        environment = os.environ | {"PYTHON": sys.executable}
        environment.pop("GLOO_SOCKET_IFNAME", None)
        arguments = ["ip", "netns", "exec", self.names[host], *script(host, ranks), *runs.flags()]
        return Launched(arguments, f"host{host}", env=environment, cwd=cwd)

    def forked(self, host, ranks, keys, restarts=0):
        """Runs the torchrun that the script would, which it prints if `echo` is its Python."""
        environment = os.environ | {
            "PYTHON": "echo",
            "MAX_RESTARTS": str(restarts),
            "GLOO_SOCKET_IFNAME": "wire",
        }
        _, *torchrun = subprocess.check_output(script(host, ranks), env=environment, text=True).split()
        network = f"/run/netns/{self.names[host]}"
        return Forked([*torchrun, *runs.flags(**keys)], f"host{host}", environment, network=network)


def script(host, ranks):
    return [SCRIPT, f"{ADDRESSES[0]}:29611", "2", str(host), str(ranks)]


@pytest.fixture
def hosts():
    if not shutil.which("ip"):
        pytest.skip("network namespaces need `ip`, from iproute2")
    names = [f"dfl-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with ExitStack() as stack:
        for name in names:
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError:
                pytest.skip("network namespaces need root")
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", device, "up")
        yield Hosts(names)


def test_a_cut_link_ends_both_hosts_and_the_run_resumes_to_the_one_host_result(hosts):
    keys = {"algorithm": part("Gated")}
    runs.hold(3, 5)
    hasty, patient = keys | {"timeout": 5}, keys | {"timeout": 40}
    with hosts.forked(0, 2, hasty) as first, hosts.forked(1, 2, hasty) as second:
        workers = runs.arrivals(3, 4, first, second)
        hosts.link("down")
        runs.release(3)
        for launch in (first, second):
            assert launch.wait() != 0
            assert "lost contact with a peer" in launch.output(), launch.output()
    assert all(map(runs.is_gone, workers))
    hosts.link("up")
    with hosts.forked(0, 2, patient, restarts=1) as first, hosts.forked(1, 2, patient, restarts=1) as second:
        os.kill(runs.arrivals(5, 4, first, second)[3], signal.SIGKILL)
        runs.release(5)
        assert (first.wait(), second.wait()) == (0, 0), first.output()
    assert all(f"resuming after round {round}" in first.output() for round in (2, 4))
    assert "test accuracy" not in second.output()
    assert runs.summary()["world_size"] == 4
    command(keys, out="one-host")
    assert_same_run("run", "one-host", 1e-9)


def test_without_shared_storage_the_run_is_refused_at_the_start(hosts):
    Path("other").mkdir()
    runs.write_data("other/data.npz")
    with hosts.launched(0, 1) as first, hosts.launched(1, 1, cwd="other") as second:
        assert first.wait() != 0 and second.wait() != 0
    assert "error: out: rank 1 does not see the folder" in first.output()
    assert [file.name for file in Path("run").iterdir()] == [".lock"] and not Path("other/run").exists()


def differing(difference):
    keys = {}
    if os.environ["RANK"] == "1":
        if difference == "version":
            sites.__version__ = "0.0.1"
        else:
            keys = difference
    return command(keys)


@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ({"lr": 0.2}, "lr is 0.1 on rank 0, but 0.2 on rank 1"),
        ({"dataset": "other.npz"}, "the content of dataset"),
        ("version", f"dfl_dist's version is {dfl_dist.__version__} on rank 0, but 0.0.1"),
        ({"dataset": "missing.npz"}, "on rank 1: "),
    ],
)
def test_ranks_that_disagree_are_refused_once(difference, named):
    runs.write_data("other.npz", seed=1)
    (code, said), other = run_ranks(2, differing, difference)
    assert code == 2 and named in said and other == (2, "")
    assert not Path("run").exists()


def test_hosts_may_keep_the_same_data_under_two_names():
    runs.write_data("copy.npz")
    assert [code for code, _ in run_ranks(2, differing, {"dataset": "copy.npz"})] == [0, 0]


def test_a_bad_flag_on_one_host_ends_the_others_at_once(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    (code, said), other = run_ranks(2, differing, {"lr": "fast"})
    assert code == 2 and said.startswith("error: on rank 1: lr must be") and other == (2, "")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "usage"),
        (["h", "2", "2", "1"], "usage"),
        (["h", "2", "x", "1"], "usage"),
        (["127.0.0.1", "2", "0", "1"], "loopback"),
    ],
)
def test_the_script_refuses_bad_arguments(arguments, named, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("PYTHON", sys.executable)
    ended = subprocess.run([SCRIPT, *arguments], capture_output=True, text=True)
    assert ended.returncode == 2 and named in ended.stderr
