"""A whole FedAvg round on one core, beside the same steps in bare, tuned PyTorch with no federation."""

import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks import contest

# The data set, the clients and the batch size of each network's job, so that a round takes a few seconds.
JOBS = {
    "mlp": ("fashion-mnist", 100, 32),
    "cnn": ("fashion-mnist", 20, 32),
    "lenet": ("cifar10", 4, 32),
    "resnet20": ("cifar10", 2, 32),
    "resnet20_bn": ("cifar10", 2, 32),
    "dropout_cnn": ("fashion-mnist", 4, 32),
    "tanh_cnn": ("cifar10", 2, 32),
    "vgg11": ("cifar10", 1, 128),
    "resnet18": ("cifar10", 1, 128),
    "odd_resnet": ("cifar10", 2, 32),
    "mobilenet_v2": ("cifar10", 2, 32),
}
_TESTED = 500  # images, since scoring all would take longer than the rounds


def main() -> None:
    parser = contest.parser(__doc__, rounds=4)
    parser.add_argument("--model", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--dataset", help="of uint8 images in 10 classes, in place of the job's")
    parser.add_argument("--clients", type=int, help="of 600 images each, in place of the job's")
    parser.add_argument("--compile", action="store_true", help="also run the steps through torch.compile")
    options = parser.parse_args()
    for model in options.model:
        dataset, clients, batch = JOBS[model]
        job = {"model": model, "dataset": options.dataset or dataset, "clients": options.clients or clients}
        print(f"\n`{model}`: {job['clients']} clients of {job['dataset']}, batch {batch}\n", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            keys = contest.FEDAVG | {"batch_size": batch, "engine": "native"}
            keys = contest.job_keys(Namespace(**vars(options) | job), Path(folder), _TESTED, **keys)
            steps = [
                sys.executable,
                "bare_steps",
                contest.export_job(keys, Path(folder)),
                *contest.tuning(model),
            ]
            core = [{"OMP_NUM_THREADS": "1"} | contest.KEEP_FREED_MEMORY]
            contenders = {
                "dfl_dist, 1 thread": contest.ours(keys, ranks=1),
                "bare steps, tuned": contest.peer(*steps, workers=core),
            }
            if options.compile:
                contenders["bare steps, compiled"] = contest.peer(*steps, "compile", workers=core)
            contest.compare(contenders, options.repeats)


if __name__ == "__main__":
    main()
