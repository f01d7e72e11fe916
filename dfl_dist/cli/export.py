"""`dfl-dist export`: a fine-tuned model, for transformers, peft or timm."""

from collections.abc import Sequence

from dfl_dist.analysis.stored_run import StoredRun
from dfl_dist.analysis.using.exporting import export
from dfl_dist.analysis.using.options import model_parser
from dfl_dist.config.flags import user_path
from dfl_dist.console import log


def main(argv: Sequence[str]) -> int:
    description = "Write a fine-tuned model or its adapter, so that transformers, peft or timm can load it."
    parser = model_parser("export", description, computes=False)
    parser.add_argument("--out", type=user_path, required=True, metavar="DIR", help="a new or empty folder")
    options, keys = parser.parse_keys(argv)
    run = StoredRun(options.run, options.client, options.best, keys)
    run.require_known_keys(model=options.model)
    export(run, options.model, options.out)
    log.info("%s has %s", options.out, ", ".join(sorted(file.name for file in options.out.iterdir())))
    return 0
