"""`dfl-dist landscape`: the loss along one and two filter-normalised directions from a run's mean model."""

from collections.abc import Sequence

from dfl_dist.analysis.flatness_options import open_surface, run_parser
from dfl_dist.analysis.landscape import measure_landscape
from dfl_dist.analysis.output import add_number, between, positive
from dfl_dist.errors import InputError


def main(argv: Sequence[str]) -> int:
    parser = run_parser(
        "landscape",
        "Draw the loss along one and two random, filter-normalised directions from a run's mean model, "
        "and write RUN_DIR/landscape.json.",
        samples=2000,
    )
    add_number(parser, "--points N", between(3, 201), 21, "points along each axis, odd")
    add_number(parser, "--radius R", positive, 1.0, "how far to go, in filters' norms")
    options, user_keys = parser.parse_keys(argv)
    if options.points % 2 == 0:
        raise InputError(
            f"points must be odd, so that the model itself is one of them, but is {options.points}."
        )
    measure_landscape(open_surface(options, user_keys), options.points, options.radius)
    return 0
