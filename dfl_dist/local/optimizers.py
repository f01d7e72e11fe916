"""The optimizers, on flat rows with one for each client. Each equals its namesake in torch.optim.

As in optax, `init` makes the state and `update` turns a gradient into a direction. The step then moves the
weights by -lr times that direction. Nothing here reads a value on the host, so a GPU can replay it as a graph.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

OptimizerState = dict[str, Tensor]  # each tensor has a row for each client


@dataclass(frozen=True)
class OptimizerSettings:
    """The keys of the optimizer."""

    optimizer: str = "sgd"
    weight_decay: float = 0.0
    momentum: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    adam_eps: float = 1e-8

    def build_optimizer(self) -> "Optimizer":
        return OPTIMIZERS[self.optimizer](self)


class Optimizer:
    """Plain SGD, and the base class of the other optimizers. Every state starts as zeros."""

    vectors: tuple[str, ...] = ()  # the state's tensors that are as large as the model

    def __init__(self, settings: OptimizerSettings) -> None:
        self.settings = settings
        self.gradient_decay = settings.weight_decay  # what the step adds to the gradient, times the weights

    def init(self, y: Tensor) -> OptimizerState:
        return {name: y.new_zeros(y.shape) for name in self.vectors}

    def update(self, d: Tensor, state: OptimizerState, y: Tensor) -> Tensor:
        """The direction for the gradient d at the weights y. It changes the state, and may overwrite d."""
        return d

    def trial_state(self, y: Tensor) -> OptimizerState:
        """A state from which a step is smooth in the gradient, so that engines can be compared."""
        return self.init(y)


class Momentum(Optimizer):
    """SGD with momentum: v = momentum · v + d, and the direction is v."""

    vectors = ("velocity",)

    def update(self, d: Tensor, state: OptimizerState, y: Tensor) -> Tensor:
        return torch.add(d, state["velocity"], alpha=self.settings.momentum, out=state["velocity"])


class Nesterov(Momentum):
    """SGD with Nesterov's momentum (Sutskever et al. 2013): the direction is d + momentum · v."""

    def update(self, d: Tensor, state: OptimizerState, y: Tensor) -> Tensor:
        return d.add_(super().update(d, state, y), alpha=self.settings.momentum)


class Adam(Optimizer):
    """Adam (Kingma and Ba 2015): the direction is m / (√v + eps), from unbiased running means of d and d²."""

    vectors = ("first_moment", "second_moment")

    def init(self, y: Tensor) -> OptimizerState:
        return super().init(y) | {"steps": y.new_zeros(len(y), 1)}

    def update(self, d: Tensor, state: OptimizerState, y: Tensor) -> Tensor:
        (beta1, beta2), steps = self.settings.betas, state["steps"].add_(1)
        first = state["first_moment"].lerp_(d, 1 - beta1)
        second = state["second_moment"].mul_(beta2).addcmul_(d, d, value=1 - beta2)
        share1, share2 = share(beta1, steps), share(beta2, steps)
        torch.sqrt(second, out=d).mul_(share1 / share2.sqrt_()).add_(share1, alpha=self.settings.adam_eps)
        return torch.div(first, d, out=d)

    def trial_state(self, y: Tensor) -> OptimizerState:
        """From zeros the first step is the gradient's sign, which rounding decides wherever that is near 0."""
        state = self.init(y)
        state["second_moment"].fill_(1 - self.settings.betas[1])
        return state


class AdamW(Adam):
    """AdamW (Loshchilov and Hutter 2019): Adam, with the weight decay added to the direction instead of to d."""

    def __init__(self, settings: OptimizerSettings) -> None:
        super().__init__(settings)
        self.gradient_decay = 0.0

    def update(self, d: Tensor, state: OptimizerState, y: Tensor) -> Tensor:
        return super().update(d, state, y).add_(y, alpha=self.settings.weight_decay)


OPTIMIZERS: dict[str, Callable[[OptimizerSettings], Optimizer]] = {
    "sgd": lambda settings: Momentum(settings) if settings.momentum else Optimizer(settings),
    "nesterov": Nesterov,
    "adam": Adam,
    "adamw": AdamW,
}


def count_each_weight(state: OptimizerState, size: int) -> None:
    """Give each weight a step count of its own, which it needs once only some of them move."""
    if "steps" in state and state["steps"].shape[1] != size:
        state["steps"] = state["steps"].expand(-1, size).contiguous()


def share(beta: float, steps: Tensor) -> Tensor:
    """1 - beta^steps: how much of a running mean comes from gradients. In fp32 that difference would be coarse."""
    return (steps * (math.log(beta) if beta else -math.inf)).expm1_().neg_()
