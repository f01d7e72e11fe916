"""`dfl-dist doctor`"""

import os
from collections.abc import Sequence
from pathlib import Path

from dfl_dist.comm.launcher import make_ranks_of_slurm_tasks
from dfl_dist.config import Config
from dfl_dist.config.flags import Parser
from dfl_dist.console import is_first_rank, mute
from dfl_dist.errors import EXIT_CODES, InputError
from dfl_dist.store.config_file import load_config

_TIMEOUT = 300.0  # unless one is given. No rank works alone for long here


def main(argv: Sequence[str]) -> int:
    make_ranks_of_slurm_tasks()
    mute(not is_first_rank())
    try:
        config = _read(argv)
    except InputError as error:
        from dfl_dist.comm.join import refuse_together

        refuse_together(error)
    from dfl_dist.doctor.examine import examine

    os.environ.pop("WANDB_SWEEP_ID", None)  # the trial runs must not log to an agent's run
    return EXIT_CODES["finished" if examine(config, Path("doctor.json")) else "failed"]


def _read(argv: Sequence[str]) -> Config:
    parser = Parser(
        "doctor",
        "Try this machine, alone, under torchrun or under srun, and write doctor.json. "
        "With a run's keys, it tries that run's model, and estimates its time, memory and disk.",
    )
    parser.usage = "%(prog)s [--config FILE] [--KEY=VALUE ...]"
    parser.add_keys()
    options, keys = parser.parse_keys(argv)
    config = load_config(options.config, keys)
    return config if "timeout" in config.model_fields_set else config.updated({"timeout": _TIMEOUT})
