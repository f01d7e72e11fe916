"""`dfl-dist predict`: a run's model on new inputs, as a CSV file."""

from collections.abc import Sequence

from dfl_dist.analysis.using.options import add_schema, model_parser, open_model
from dfl_dist.analysis.using.predicting import write_predictions
from dfl_dist.config.flags import user_path
from dfl_dist.console import log


def main(argv: Sequence[str]) -> int:
    parser = model_parser(
        "predict", "Write a row for each input: the model's prediction, and its probability for each class."
    )
    parser.add_argument(
        "file",
        type=user_path,
        metavar="FILE",
        help="a table, a .npy or .npz file, an image, or a folder of images",
    )
    parser.add_argument("--out", type=user_path, required=True, metavar="FILE.csv", help="the file to write")
    add_schema(parser)
    options, keys = parser.parse_keys(argv)
    run, model = open_model(options, keys, ["model"])
    rows = write_predictions(model, options.file, options.out, run.keys["seed"])
    log.info("%s has %d row%s", options.out, rows, "s" * (rows != 1))
    return 0
