"""Four hospitals as network namespaces on a bridge. Each sees only its own folder, and the wire is recorded."""

import csv
import ctypes
import os
import secrets
import signal
import socket
import struct
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import fault_parts as runs
import numpy as np
import pytest
import torch
from launching import Forked, wait_until
from paths import ROOT

import dfl_dist
from dfl_dist.store import folder

HOSPITALS = ["switzerland", "cleveland", "va", "hungarian"]  # by rank
MARKED = {"age": "61.73914", "resting_bp": "133.58267", "cholesterol": "287.41953"}
KEYS = {"target_column": "disease", "client_column": "site", "split_column": "split", "model": "linear"}
KEYS |= {"topology": "ring", "precision": "fp64", "rounds": 8, "checkpoint_every": 1, "val_fraction": 0.1}
KEYS |= {"algorithm": runs.part("Gated"), "engine": "eager", "timeout": 30}


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def network():
    """The namespaces of the bridge and of the hospitals."""
    hub, *sites = names = [f"dfl-{secrets.token_hex(4)}" for _ in range(5)]
    with ExitStack() as stack:
        for name in names:
            try:
                ip("netns", "add", name)
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("network namespaces need root, and `ip` from iproute2")
            stack.callback(ip, "netns", "delete", name)
        ip("-n", hub, "link", "add", "bridge", "up", "type", "bridge")
        for rank, site in enumerate(sites):
            ip("-n", hub, "link", "add", f"port{rank}", "type", "veth", "peer", "name", "wire", "netns", site)
            ip("-n", hub, "link", "set", f"port{rank}", "master", "bridge", "up")
            ip("-n", site, "address", "add", f"192.0.2.{rank + 1}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", site, "link", "set", device, "up")
        yield [f"/run/netns/{name}" for name in names]


@contextmanager
def recording(namespace):
    """Every frame on the bridge's ports."""
    frames, is_listening, is_done = [], threading.Event(), threading.Event()

    def listen():
        with open(namespace) as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0  # for this thread alone
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as wire:
            wire.setsockopt(socket.SOL_SOCKET, 33, 2**28)  # SO_RCVBUFFORCE, so that no frame is dropped
            wire.settimeout(0.1)
            is_listening.set()
            while True:
                try:
                    frames.append(wire.recv(2**17))
                except TimeoutError:
                    if is_done.is_set():
                        return

    (thread := threading.Thread(target=listen)).start()
    try:
        assert is_listening.wait(10)
        yield frames
    finally:
        is_done.set()
        thread.join()


def write_hospitals():
    with open(ROOT / "examples" / "heart.csv") as file:
        rows = list(csv.DictReader(file))
    assert sorted({row["site"] for row in rows}) == sorted(HOSPITALS)
    for split in ("train", "test"):
        next(row for row in rows if (row["site"], row["split"]) == ("va", split)).update(MARKED)
    for name in ("all", *HOSPITALS):
        Path("sites", name).mkdir(parents=True)
        with open(f"sites/{name}/patients.csv", "w", newline="") as file:
            (writer := csv.DictWriter(file, rows[0])).writeheader()
            writer.writerows(row for row in rows if name in ("all", row["site"]))


@contextmanager
def started(namespaces):
    with ExitStack() as stack:
        flags = [f"--{name}={value}" for name, value in KEYS.items()]
        words = ["dfl_dist", "train", "--data_access=own", "--dataset=patients.csv", "--out=run", *flags]
        place = {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500", "WORLD_SIZE": "4"}
        outside = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
        yield [
            stack.enter_context(
                Forked(
                    words,
                    name,
                    outside | place | {"RANK": str(rank)},
                    f"sites/{name}",
                    namespaces[rank],
                    alone=True,
                )
            )
            for rank, name in enumerate(HOSPITALS)
        ]


def listening(pid):
    lines = [
        line.split()
        for name in ("tcp", "tcp6")
        for line in Path(f"/proc/{pid}/net/{name}").read_text().splitlines()
    ]
    return {line[1].partition(":")[0] for line in lines if line[3] == "0A"}


def test_four_hospitals_reach_the_one_machine_result_across_a_kill_and_send_no_row(network):
    write_hospitals()
    hub, *namespaces = network
    gates = [Path("sites", name, "hold-5") for name in HOSPITALS]
    with recording(hub) as frames:
        for gate in gates:
            gate.touch()
        with started(namespaces) as sites:
            wait_until(
                lambda: (
                    all(any(gate.parent.glob("at-5-*")) for gate in gates)
                    or any(s.has_ended() for s in sites)
                )
            )
            assert not any(site.has_ended() for site in sites), [site.output() for site in sites]
            for rank, site in enumerate(sites):
                assert listening(site.pid) == {socket.inet_aton(f"192.0.2.{rank + 1}")[::-1].hex().upper()}
                assert "hungarian" not in os.listdir(f"/proc/{site.pid}/root{Path('sites').absolute()}")
            os.kill(sites[2].pid, signal.SIGKILL)
            for gate in gates:
                gate.unlink()
            assert all(site.wait() != 0 for site in sites)
        with started(namespaces) as sites:
            assert [site.wait() for site in sites] == [0] * 4, [site.output() for site in sites]
            assert all("resuming after round 4" in site.output() for site in sites)

    whole = dfl_dist.train(dfl_dist.Config(**KEYS, dataset="sites/all/patients.csv", out="whole"))
    for name in HOSPITALS:
        out = Path("sites", name, "run")
        torch.testing.assert_close(
            dfl_dist.load_weights(out), dfl_dist.load_weights("whole"), rtol=0, atol=1e-9
        )
        assert folder.read_metrics(out)[-1]["test_auroc"] == pytest.approx(
            whole.metrics[-1]["test_auroc"], abs=1e-3
        )
        assert [line.partition(",")[0] for line in (out / folder.CLIENTS).read_text().split()] == [
            "client",
            name,
        ]

    wire, model = b"".join(frames), dfl_dist.load_model("whole")
    weight = dfl_dist.load_weights("sites/va/run")["1.weight"][0, 0].item()
    assert b"non-anginal" in wire and struct.pack("d", weight) in wire  # names and models do travel
    with open("sites/va/patients.csv") as file:
        marked = [row for row in csv.DictReader(file) if row["age"] == MARKED["age"]]
    rows = {name: [row[name] for row in marked] for name in marked[0]}
    columns = [place for place, same in enumerate(np.equal(*model.form.read(rows).numpy())) if same]
    inputs = [value for value in model.form.read(rows)[0, columns].tolist() if value % 1]
    assert len(marked) == 2 and len(inputs) >= len(MARKED)
    for value in [*map(float, MARKED.values()), *inputs, *model(rows).flatten().tolist()]:
        assert f"{value!r:.8}".encode() not in wire and struct.pack("d", value)[2:] not in wire
