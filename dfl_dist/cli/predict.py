"""`dfl-dist predict`: a run's model on new inputs, as a CSV or JSON Lines file."""

from collections.abc import Sequence

from dfl_dist.analysis.output import add_number, between
from dfl_dist.analysis.using.generating import MAX_NEW_TOKENS
from dfl_dist.analysis.using.options import add_schema, model_parser, open_model
from dfl_dist.analysis.using.predicting import write_predictions
from dfl_dist.config.flags import user_path
from dfl_dist.console import log


def main(argv: Sequence[str]) -> int:
    parser = model_parser(
        "predict",
        "Write a row for each input: a prediction with each class's probability, or a language model's text.",
    )
    parser.add_argument(
        "file",
        type=user_path,
        metavar="FILE",
        help="a table, a .npy or .npz file, an image, or a folder of images",
    )
    parser.add_argument(
        "--out",
        type=user_path,
        required=True,
        metavar="FILE.csv",
        help="the file to write; a .jsonl file keeps texts exact",
    )
    add_schema(parser)
    add_number(
        parser,
        "--max_new_tokens N",
        between(1, 10**6),
        MAX_NEW_TOKENS,
        "the longest answer of a language model",
    )
    options, keys = parser.parse_keys(argv)
    run, model = open_model(options, keys, ["model"])
    rows = write_predictions(model, options.file, options.out, run.keys["seed"], options.max_new_tokens)
    log.info("%s has %d %s", options.out, rows, "row" if rows == 1 else "rows")
    return 0
