"""Loads a run's mean model from its folder, with the samples that it was trained on."""

import logging
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from dfl_dist.analysis.output import between
from dfl_dist.analysis.surface import LossSurface
from dfl_dist.comm.join import pick_device
from dfl_dist.config import Config, plugins
from dfl_dist.config.flags import Parser, load_config
from dfl_dist.config.identity import read_keys
from dfl_dist.config.keys import FROM_PYTHON, MESSAGE_PARTS, Keys
from dfl_dist.console import log
from dfl_dist.data.dataset import Samples
from dfl_dist.errors import InputError
from dfl_dist.models.pretrained import located, same_base
from dfl_dist.randomness import generator
from dfl_dist.store.folder import CONFIG, MODEL
from dfl_dist.store.weights import load_weights, summary_of_model
from dfl_dist.training.problem import Problem
from dfl_dist.training.saving.model_file import misfit, put_weights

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


class StoredRun:
    """A run's mean model and data, loaded as the arguments that `run_parser` parsed say."""

    def __init__(self, options: Namespace, user_keys: dict[str, Any]) -> None:
        self.folder = Path(options.run).expanduser()
        summary = summary_of_model(self.folder)
        self.round, self._limit = summary["round"], options.samples
        device = pick_device(options.device)
        moved = {name: getattr(options, name) for name in _PARTS if getattr(options, name) is not None}
        problem, weights = stored_problem(self.folder, summary, moved, user_keys), load_weights(self.folder)
        if fault := misfit(problem.model, weights):
            raise InputError(
                f"model: {problem.config.model} does not fit the weights in {self.folder}: {fault}. "
                "Give the run's as --model=module:function."
            )
        put_weights(problem.model, weights)
        self._problem = problem
        self.surface = LossSurface(problem, device)

    def rng(self, purpose: str) -> np.random.Generator:
        return generator(self._problem.config.seed, purpose)

    def train_samples(self) -> Samples:
        """All clients' training samples, pooled, without those held out; or as many as --samples says."""
        return self._subset(self._problem.dataset.train, np.concatenate(self._problem.split.train))

    def test_samples(self) -> Samples:
        test = self._problem.dataset.test
        return self._subset(test, np.arange(len(test.y)))

    def _subset(self, samples: Samples, index: np.ndarray) -> Samples:
        # Sorting makes runs that differ only in their partition use the same samples.
        chosen = self.rng("subset").permutation(np.sort(index))[: self._limit]
        return self.surface.take(samples, chosen)


def stored_problem(
    run: Path, summary: dict[str, Any], moved: dict[str, Any], user_keys: dict[str, Any]
) -> Problem:
    """The run's data, split and first model. `moved` says where its parts are now."""
    keys = summary["resolved"]
    # The graph plays no part here, and its file may be gone. So may the run's start, and the user's rules.
    fixed = {"topology": "ring", "chebyshev": False, "clients": keys["clients"], "device": "cpu"}
    fixed["out"] = str(run)  # where the run is now says by which rules it was begun
    if keys["precision"] == "bf16":  # a frozen base would be held in it, which is too coarse for curvature
        fixed["precision"] = "fp32"
    if "base" in summary:
        moved = {"model": located(keys["model"], run)} | moved
    if summary["fingerprints"].get("init_from"):
        fixed["init_from"] = str(run / MODEL)
    try:
        plugins.load("algorithm", keys["algorithm"])
    except InputError:
        fixed |= {"algorithm": "dfedavg", "momentum": keys["momentum"]}
    for part in MESSAGE_PARTS.keys() - read_keys(summary)[1]:
        fixed[part] = Keys.model_fields[part].default
    config = load_config(run / CONFIG, user_keys | moved | fixed)
    if names := [name for name in user_keys if name not in (config.model_extra or ())]:
        raise InputError(f"{names[0]} is fixed by the run, and cannot be given here.")
    for name, example in (("model", "module:function"), ("dataset", "FILE.npz or module:function")):
        if getattr(config, name) == FROM_PYTHON:
            raise InputError(f"this run's {name} was given from Python. Give it as --{name}={example}.")
    problem = _problem(config)
    if "base" in summary and problem.fingerprints["model"] != summary["base"]["checksum"]:
        same_base(config.model, summary)  # it says what is wrong
    if problem.dataset.fingerprint != summary["fingerprints"]["dataset"]:
        raise InputError(
            f"dataset: {problem.config.dataset} is not the data that {run} was trained on. "
            "Give that data as --dataset=..."
        )
    return problem


def _problem(config: Config) -> Problem:
    """Loads the run's data and model without warnings, since the run has given them already."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        return Problem(config)
    finally:
        log.setLevel(level)
