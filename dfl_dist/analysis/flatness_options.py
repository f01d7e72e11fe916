"""The options by which the flatness tools pick a run, and say where its parts are."""

import sys
from argparse import Namespace
from typing import Any

from dfl_dist.analysis.output import between
from dfl_dist.analysis.stored_run import StoredRun
from dfl_dist.analysis.surface import LossSurface
from dfl_dist.comm.join import pick_device
from dfl_dist.config.flags import Parser

# The keys that say where a run's parts are now.
_PARTS = {
    "model": "module:function, or a pretrained model's folder, if the model was given from Python or has moved",
    "dataset": "the run's data, if it was given from Python or has moved",
    "loss": "module:function of the run's loss, if it was given from Python or has moved",
    "data_dir": "where downloaded data sets are kept, if not where the run had them",
}


def run_parser(command: str, description: str, samples: int | None) -> Parser:
    parser = Parser(command, description)
    parser.add_argument("run", metavar="RUN_DIR", help="the folder of a finished or interrupted run")
    parser.add_argument(
        "--samples",
        type=between(1, sys.maxsize),
        default=samples,
        metavar="N",
        help=f"use a seeded subset of this size (default: {samples or 'all'})",
    )
    parser.add_argument(
        "--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto: a GPU, if any"
    )
    for name, meaning in _PARTS.items():
        parser.add_argument(f"--{name}", metavar="VALUE", help=meaning)
    return parser


def open_surface(options: Namespace, flags: dict[str, Any]) -> LossSurface:
    """The loss around the mean model of the run that `run_parser`'s options name."""
    device, run = pick_device(options.device), StoredRun(options.run, None, False, flags, any_mean=True)
    run.require_known_keys(model=options.model, dataset=options.dataset, loss=options.loss)
    model = run.model(options.model, coarse=False).to(device)  # bf16 is too coarse for curvature
    data = run.data(options.dataset, options.data_dir)
    return LossSurface(run, model, run.loss(options.loss, device), data, options.samples)
