"""Samples that are read on demand: more of them than memory allows, what reading costs, and a cached image folder."""

import argparse
import logging
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import dfl_dist
from dfl_dist.config.settings import select
from dfl_dist.data.sources.loading import DataSettings, load_dataset

# The model, the engine, and the shape and share of the samples. Cheap steps show the cost of reading the most.
CASES = [
    ("mlp", "native", (1, 28, 28), 1),
    ("mlp", "fused", (1, 28, 28), 1),
    ("cnn", "native", (3, 32, 32), 0.2),
]


def write_arrays(folder: Path, count: int, shape: tuple[int, ...]) -> Path:
    """Ten classes of noise, each with its own pattern. A thousand images are repeated, so that writing is quick."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(32, size=(10, *shape), dtype=np.uint8)
    block = rng.integers(224, size=(1000, *shape), dtype=np.uint8) + patterns[np.arange(1000) % 10]
    folder.mkdir()
    for part, size in (("train", count), ("test", 1000)):
        np.save(folder / f"y_{part}", np.arange(size) % 10)
        with open(folder / f"x_{part}.npy", "wb") as stream:
            header = {"descr": "|u1", "fortran_order": False, "shape": (size, *shape)}
            np.lib.format.write_array_header_1_0(stream, header)
            for first in range(0, size, 1000):
                stream.write(block[: size - first])
    return folder


def under_a_cap(scratch: Path, gigabytes: float, cap: float) -> None:
    shape = 3, 64, 64
    data = write_arrays(scratch / "large", int(gigabytes * 1e9 / np.prod(shape)), shape)
    keys = {"dataset": data, "model": "linear", "lr": 0.001, "rounds": 1, "local_epochs": 1, "device": "cpu"}
    command = [
        sys.executable,
        "-m",
        "dfl_dist",
        "train",
        *(f"--{key}={value}" for key, value in keys.items()),
    ]
    for in_memory in ("auto", "true"):
        start = time.perf_counter()
        done = subprocess.run(
            [*command, f"--in_memory={in_memory}", f"--out={scratch / in_memory}"],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (int(cap * 1e9),) * 2),
            capture_output=True,
            text=True,
        )
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
        print(
            f"{gigabytes} GB under a cap of {cap} GB, in_memory={in_memory}: exit code {done.returncode} after "
            f"{time.perf_counter() - start:.1f} s, at most {peak:.2f} GB resident\n"
            f"    {(done.stdout + done.stderr).splitlines()[-1]}",
            flush=True,
        )


def cost_of_reading(scratch: Path, samples: int, repeats: int) -> None:
    """Whole runs of three rounds of one epoch, each evaluated. The quickest of the repeats counts."""
    print(
        "| Model | Engine | Samples | In memory, s | On demand, s | Ratio | Same weights |\n"
        + "|---" * 7
        + "|"
    )
    for number, (model, engine, shape, share) in enumerate(CASES):
        data = write_arrays(scratch / str(number), int(samples * share), shape)
        config = dfl_dist.Config(
            dataset=data, model=model, engine=engine, algorithm="dfedavg", clients=20, lr=0.01
        )
        config = config.replace(rounds=3, local_epochs=1, eval_every=1, device="cpu", overwrite=True)
        times: dict[bool, list[float]] = {True: [], False: []}
        weights = {}
        for in_memory in (True, False) * repeats:
            start = time.perf_counter()
            result = dfl_dist.train(config.replace(in_memory=in_memory, out=scratch / "run"))
            times[in_memory].append(time.perf_counter() - start)
            weights[in_memory] = dfl_dist.load_weights(result.out)
        held, read = min(times[True]), min(times[False])
        same = all(weights[True][name].equal(weight) for name, weight in weights[False].items())
        size = f"{int(samples * share):,} of {'×'.join(map(str, shape))}"
        print(
            f"| {model} | {engine} | {size} | {held:.2f} | {read:.2f} | {read / held:.2f} | {same} |",
            flush=True,
        )


def seconds_to_load(folder: Path, cache: Path) -> float:
    os.environ["DFL_DIST_CACHE"] = str(cache)
    start = time.perf_counter()
    load_dataset(select(dfl_dist.Config(dataset=folder), DataSettings))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gigabytes", type=float, default=4, help="of samples under the cap; 0 leaves that out"
    )
    parser.add_argument("--cap", type=float, default=2.5, help="on the process's data, in GB")
    parser.add_argument("--samples", type=int, default=60_000, help="in the timed runs; 0 leaves them out")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="of images, which two new processes load in turn")
    options = parser.parse_args()
    logging.getLogger("dfl_dist").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        if options.gigabytes:
            under_a_cap(Path(scratch), options.gigabytes, options.cap)
        if options.samples:
            cost_of_reading(Path(scratch), options.samples, options.repeats)
        for run in ("first", "second") if options.folder else ():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds = pool.apply(seconds_to_load, (options.folder, Path(scratch, "cache")))
            print(f"The {run} run has the images of {options.folder} after {seconds:.2f} s")


if __name__ == "__main__":
    main()
