"""How much of a large folder of .npy files each rank holds.   usage: python -m benchmarks.rank_memory"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import dfl_dist
from benchmarks.on_demand import write_arrays

SHAPE, SAMPLE_BYTES = (3, 64, 64), 3 * 64 * 64


def one_rank(data: Path) -> None:
    keys = {"model": "linear", "lr": 0.001, "rounds": 1, "local_steps": 2, "clients": 20, "eval_clients": 1}
    dfl_dist.train(
        dfl_dist.Config(dataset=data, out=data.with_suffix(".run"), device="cpu", overwrite=True, **keys)
    )
    data.with_suffix(f".{os.environ['RANK']}").write_text(
        str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    )


def peak_bytes(data: Path, ranks: int) -> int:
    """Of the largest rank."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    subprocess.run([*launcher, "-m", __spec__.name, f"--data={data}"], check=True, capture_output=True)
    return 1024 * max(int(data.with_suffix(f".{rank}").read_text()) for rank in range(ranks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--data", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.data:
        return one_rank(options.data)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DFL_DIST_CACHE"] = scratch
        count = int(options.gigabytes * 1e9 / SAMPLE_BYTES)
        small, large = (
            peak_bytes(write_arrays(Path(scratch, str(n)), n, SHAPE), options.ranks) for n in (1000, count)
        )
    print(
        f"{options.gigabytes:g} GB on {options.ranks} ranks: the largest rank peaks at {large / 1e9:.2f} GB, against "
        f"{small / 1e9:.2f} GB with 1,000 samples. The difference is {(large - small) / options.gigabytes / 1e9:.0%} "
        "of the data."
    )


if __name__ == "__main__":
    main()
