"""Each round's learning rate."""

import math

from dfl_dist.config import Config


def learning_rate(config: Config, round: int) -> float:
    """The rate rises evenly over the warm-up. The schedule then starts from lr. Rounds count from 1."""
    if round <= config.warmup_rounds:
        return config.lr * round / config.warmup_rounds
    done, length = round - config.warmup_rounds - 1, config.rounds - config.warmup_rounds
    if config.lr_schedule == "cosine":
        return config.lr * (1 + math.cos(math.pi * done / length)) / 2
    return config.lr * config.lr_decay**done
