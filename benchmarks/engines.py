"""The CPU engines side by side: DFedSAM-MGS on 2 ranks. With --rule, the models for which `auto` may take `batched`."""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import dfl_dist
from benchmarks import contest

# Inputs, hidden units, batch size, clients, and whether the clients' sizes differ widely.
_RULE_CASES = [
    *((20, 32, 32, clients, False) for clients in (1, 2, 4, 16)),
    *((20, 32, 32, clients, True) for clients in (3, 6, 50)),
    *((784, 128, 50, 4, False), (784, 128, 50, 16, False), (256, 128, 256, 16, False)),
    *((784, 200, 256, 16, False), (784, 600, 32, 4, False)),
]


def _round_seconds(engine: str, case: tuple[int, int, int, int, bool], rounds: int) -> tuple[float, str]:
    """The CPU time of the quickest round, and the engine that took it. RMSNorm keeps `fused` and `native` out."""
    (inputs, hidden, batch, clients, is_skewed), rng = case, np.random.default_rng(0)
    sizes = (
        1 + (batch * 2.5 * rng.lognormal(size=clients)).astype(int) if is_skewed else [4 * batch] * clients
    )
    x, y = rng.normal(size=(sum(sizes), inputs)).astype(np.float32), np.arange(sum(sizes)) % 10
    data = {"x_train": x, "y_train": y, "client_train": np.repeat(range(clients), sizes)}
    layers = nn.Linear(inputs, hidden), nn.RMSNorm(hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    keys = {"algorithm": "dfedsam", "topology": "ring", "partition": "natural", "lr": 0.01, "local_epochs": 2}
    keys |= {
        "batch_size": batch,
        "rounds": rounds + 2,
        "eval_every": 0,
        "checkpoint_every": 0,
        "device": "cpu",
    }
    times: list[float] = []
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        result = dfl_dist.train(
            dfl_dist.Config(**keys, engine=engine, out=out),
            model=nn.Sequential(*layers, nn.Linear(hidden, 10)),
            dataset=data | {"x_test": x[:20], "y_test": y[:20]},
            callback=lambda _: times.append(time.process_time()),
        )
    return min(np.diff(times)), result.summary["resolved"]["engine"]


def check_rule(rounds: int) -> None:
    torch.set_num_threads(1)
    print(
        "| Inputs | Hidden | Batch | Clients | Sizes | `batched` over `eager` | `auto` takes |\n"
        + "|---" * 7
        + "|"
    )
    for case in _RULE_CASES:
        eager, batched = (_round_seconds(engine, case, rounds)[0] for engine in ("eager", "batched"))
        cells = *case[:4], "skewed" if case[4] else "equal", f"{batched / eager:.2f}"
        print("|", " | ".join(map(str, cells)), f"| `{_round_seconds('auto', case, 0)[1]}` |")


def main() -> None:
    parser = contest.parser(__doc__, rounds=4, repeats=2, job=True)
    parser.add_argument("--engines", nargs="+", help="by default all that suit the model")
    parser.add_argument("--rule", action="store_true", help="time batched against eager, in CPU time")
    options = parser.parse_args()
    if options.rule:
        return check_rule(options.rounds)
    usual = ["native", "fused" if options.model == "mlp" else "channels-last", "batched", "compiled", "eager"]
    with tempfile.TemporaryDirectory() as folder:
        keys = contest.job_keys(options, Path(folder), batch_size=50)
        contenders = {
            engine: contest.ours(keys | {"engine": engine}, ranks=2) for engine in options.engines or usual
        }
        contest.compare(contenders, options.repeats)


if __name__ == "__main__":
    main()
