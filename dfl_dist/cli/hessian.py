"""`dfl-dist hessian`: the curvature of the training loss at a run's mean model."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from dfl_dist.analysis.flatness_options import open_surface, run_parser
from dfl_dist.analysis.hessian import measure_hessian
from dfl_dist.analysis.many_runs import measure_each
from dfl_dist.analysis.output import add_number, between
from dfl_dist.config.flags import user_path
from dfl_dist.errors import InputError


def main(argv: Sequence[str]) -> int:
    parser = run_parser(
        "hessian",
        "Measure the Hessian of the training loss at a run's mean model, and write RUN_DIR/hessian.json. "
        "For the top eigenvalue alone, at far less cost: --top=1 --probes=0 --steps=0.",
        samples=None,
    )
    parser.add_argument(
        "more",
        nargs="*",
        default=[],
        type=user_path,
        metavar="RUN_DIR",
        help="more runs. Any may be a sweep's folder",
    )
    add_number(parser, "--top N", between(1, 100), 5, "how many of the largest eigenvalues")
    add_number(parser, "--probes N", between(0, 100_000), 30, "random vectors for the trace; 0 skips it")
    meaning = "Lanczos steps for the spectral density; 0 skips it"
    add_number(parser, "--steps N", between(0, 1000), 50, meaning)
    options, user_keys = parser.parse_keys(argv)
    if options.probes == 1:
        raise InputError("probes must be 0, or at least 2 so that the trace has a standard error.")

    def measure(folder: Path) -> dict[str, str]:
        surface = open_surface(Namespace(**vars(options) | {"run": folder}), user_keys)
        return measure_hessian(surface, options.top, options.probes, options.steps)

    return measure_each([user_path(options.run), *options.more], measure)
