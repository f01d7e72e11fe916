"""`dfl-dist train`"""

from argparse import Namespace
from collections.abc import Sequence

from dfl_dist.comm.launcher import under_torchrun
from dfl_dist.comm.torchrun import under_wandb_agent
from dfl_dist.config import Config
from dfl_dist.config.flags import Parser
from dfl_dist.console import show_error
from dfl_dist.errors import EXIT_CODES, InputError, RunError
from dfl_dist.store.config_file import load_config
from dfl_dist.training.signals import SAVING_SIGNALS, StopRequest


def main(argv: Sequence[str]) -> int:
    # torchrun ends all ranks when one exits. Rank 0 must outlive that, to say why. The run listens from here on.
    with StopRequest().listening(*SAVING_SIGNALS) as stop:
        try:
            options, config = _read_together(argv)
            if options.slurm is None:
                return _train(config, stop)
        except (InputError, RunError) as error:
            return show_error(error)
    from dfl_dist.cluster.slurm import submit_run

    return submit_run(config, options.slurm, options.wait)


def _train(config: Config, stop: StopRequest) -> int:
    from dfl_dist.training.run import Interrupted, execute

    try:
        status = execute(config, {}, None, stop).status
    except Interrupted:
        status = "interrupted"
    return 0 if under_wandb_agent() else EXIT_CODES[status]


def _read_together(argv: Sequence[str]) -> tuple[Namespace, Config]:
    try:
        return _read(argv)
    except InputError as error:
        if not under_torchrun():
            raise
        from dfl_dist.comm.join import refuse_together

        refuse_together(error)


def _read(argv: Sequence[str]) -> tuple[Namespace, Config]:
    parser = Parser(
        "train",
        "Train, alone or under torchrun. The same command resumes. "
        "Your own algorithm, model, data or loss adds its keyword arguments as keys.",
    )
    parser.usage = "%(prog)s [--config FILE] [--slurm FILE [--wait]] [--KEY=VALUE ...]"
    parser.add_argument(
        "--slurm", metavar="FILE", help="submit the run, with this file's submitit parameters"
    )
    parser.add_argument("--wait", action="store_true", help="with --slurm: wait for the run to end")
    parser.add_keys()
    options, keys = parser.parse_keys(argv)
    if options.wait and options.slurm is None:
        parser.error("--wait goes with --slurm")
    if options.slurm is not None and under_torchrun():
        parser.error("--slurm starts the ranks itself, so leave out torchrun")
    return options, load_config(options.config, keys)
