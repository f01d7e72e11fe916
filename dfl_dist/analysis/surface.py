"""Evaluates the loss, and products with its Hessian, at the weights of a run's mean model."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dfl_dist.console import log
from dfl_dist.data.batches import InputScaler
from dfl_dist.data.dataset import Samples
from dfl_dist.data.padding import trimmed
from dfl_dist.errors import InputError
from dfl_dist.models.calling import call_model, scores_of
from dfl_dist.tasks.losses import by_positions
from dfl_dist.training.problem import Problem

_ACTIVATIONS = 2**23  # layer outputs in one batch; a Hessian product holds several times as many
_MAX_BATCH = 4096


class LossSurface:
    """The loss as a function of a model's trainable weights, a tied weight counting once.

    The model is in eval mode, and there is no weight decay or augmentation.
    """

    def __init__(self, problem: Problem, device: torch.device) -> None:
        if not problem.algorithm.has_mean_model:
            log.warning("this measures the mean of the clients' models, which no client of this run uses")
        self.device, self.dtype = device, problem.dtype
        self.model = problem.model.to(device).eval()
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.size = sum(weight.numel() for weight in self.weights)
        self._loss, self.task = problem.loss(device), problem.task
        self._inputs = InputScaler(problem.dataset, device, self.dtype)
        self._trims = problem.traits.ignores_padding
        activations = _ACTIVATIONS * (16 if device.type == "cuda" else 1)
        self._batch_size = int(np.clip(activations // problem.traits.activations, 16, _MAX_BATCH))

    def take(self, samples: Samples, index: np.ndarray) -> Samples:
        chosen = samples.take(index)
        return Samples(chosen.x.to(self.device), chosen.y.to(self.device), None)

    @torch.no_grad()
    def evaluate(self, samples: Samples) -> tuple[float, float]:
        """The mean loss and the task's headline metric, at the weights as they stand."""
        with self._full_precision():
            parts = [
                self.task.outcomes(scores, y, self._loss(scores, y)) for scores, y in self._outputs(samples)
            ]
        outcomes = torch.cat(parts).cpu().numpy()
        return self.task.measure("loss", outcomes), self.task.measure(self.task.headline, outcomes)

    def hessian_product(self, samples: Samples, vector: np.ndarray) -> np.ndarray:
        flat = torch.tensor(vector, dtype=self.dtype, device=self.device)
        parts, total = self._split(flat), torch.zeros_like(flat)
        shares = by_positions(flat.new_full((1, len(samples.y)), 1 / len(samples.y)), samples.y)[0]
        # The other attention kernels have no second derivative.
        with self._full_precision(), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            for (outputs, labels), share in zip(
                self._outputs(samples), shares.split(self._batch_size), strict=True
            ):
                loss = self._loss(outputs, labels) @ share
                slopes = torch.autograd.grad(loss, self.weights, create_graph=True, allow_unused=True)
                # A weight that is unused, or that the loss is linear in, has a constant slope.
                varying = [i for i, slope in enumerate(slopes) if slope is not None and slope.requires_grad]
                if not varying:
                    continue
                curves = self._second_derivative([slopes[i] for i in varying], [parts[i] for i in varying])
                for part, curve in zip(self._split(total), curves, strict=True):
                    part.add_(curve)
        if not total.isfinite().all():
            raise InputError(
                "the Hessian at this run's model is not finite. Train with a lower lr, or clip_norm."
            )
        return total.cpu().double().numpy()

    def _second_derivative(self, slopes: list[Tensor], parts: list[Tensor]) -> Sequence[Tensor]:
        try:
            return torch.autograd.grad(slopes, self.weights, parts, materialize_grads=True)
        except RuntimeError as error:
            if "not implemented" not in str(error) and "differentiate twice" not in str(error):
                raise
            raise InputError(
                f"model: a Hessian needs layers with a second derivative, but: {error}"
            ) from None

    def _split(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([weight.numel() for weight in self.weights])
        return [part.view(weight.shape) for part, weight in zip(parts, self.weights, strict=True)]

    def _outputs(self, samples: Samples) -> Iterator[tuple[Tensor, Tensor]]:
        for first in range(0, len(samples.y), self._batch_size):
            x, y = (values[first : first + self._batch_size] for values in (samples.x, samples.y))
            x, y = trimmed(x, y) if self._trims else (x, y)
            yield scores_of(call_model(self.model, self._inputs(x))), y

    def _full_precision(self) -> AbstractContextManager[None]:
        """Turns off TF32, and cuDNN for recurrent layers, which it cannot differentiate in eval mode."""
        recurrent = any(isinstance(module, nn.RNNBase) for module in self.model.modules())
        return torch.backends.cudnn.flags(enabled=not recurrent, allow_tf32=False)
