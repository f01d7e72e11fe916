"""Evaluates the loss, and products with its Hessian, at the weights of a run's mean model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dfl_dist.analysis.stored_run import StoredRun
from dfl_dist.analysis.using.trained_model import TrainedModel
from dfl_dist.data.dataset import Samples
from dfl_dist.data.federated import FederatedData
from dfl_dist.data.inputs import Source
from dfl_dist.data.sources.in_memory import fits_in_memory, read_whole
from dfl_dist.errors import InputError
from dfl_dist.randomness import generator
from dfl_dist.tasks.losses import Loss, by_positions

_ACTIVATIONS = 2**23  # layer outputs in one batch; a Hessian product holds several times as many
_MAX_BATCH = 4096


class LossSurface:
    """The loss as a function of a model's trainable weights, a tied weight counting once.

    The model is in eval mode, and there is no weight decay or augmentation.
    """

    def __init__(
        self, run: StoredRun, model: TrainedModel, loss: Loss, data: FederatedData, limit: int | None
    ) -> None:
        """`limit` is the most samples of a set to use."""
        self.folder, self.round, self._seed = run.folder, run.summary["round"], run.keys["seed"]
        self.model, self.task, self.device, self.dtype = model, model.task, model.device, run.dtype
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.size = sum(weight.numel() for weight in self.weights)
        self._data, self._limit = data, limit
        activations = _ACTIVATIONS * (16 if self.device.type == "cuda" else 1)
        batch_size = int(np.clip(activations // model.about["activations"], 16, _MAX_BATCH))
        self._evaluator = replace(
            model.evaluator(self._seed, loss, run.keys["batch_size"]), chunk_size=batch_size
        )

    def rng(self, purpose: str) -> np.random.Generator:
        return generator(self._seed, purpose)

    def train_samples(self) -> Samples:
        """All clients' training samples, pooled, without those held out."""
        return self._subset(self._data.dataset.train, np.concatenate(self._data.split.train))

    def test_samples(self) -> Samples:
        return self._subset(self._data.dataset.test, np.arange(len(self._data.dataset.test.y)))

    def _subset(self, samples: Samples, index: np.ndarray) -> Samples:
        # Sorting makes runs that differ only in their partition use the same samples.
        chosen = samples.take(self.rng("subset").permutation(np.sort(index))[: self._limit])
        is_read = isinstance(chosen.x, Source) and fits_in_memory(chosen.x.nbytes, self._data.settings)
        return Samples(
            (read_whole(chosen.x) if is_read else chosen.x).to(self.device), chosen.y.to(self.device)
        )

    def evaluate(self, samples: Samples) -> tuple[float, float]:
        """The mean loss and the task's headline metric, at the weights as they stand."""
        with self._full_precision():
            outcomes, _ = self._evaluator.outcomes(self.model.scores, samples.x, samples.y)
        return self.task.measure("loss", outcomes), self.task.measure(self.task.headline, outcomes)

    def hessian_product(self, samples: Samples, vector: np.ndarray) -> np.ndarray:
        flat = torch.tensor(vector, dtype=self.dtype, device=self.device)
        parts, total = self._split(flat), torch.zeros_like(flat)
        shares = by_positions(flat.new_full((1, len(samples.y)), 1 / len(samples.y)), samples.y)[0]
        # The other attention kernels have no second derivative.
        with self._full_precision(), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            for span, outputs, labels in self._evaluator.scored(self.model.scores, samples.x, samples.y):
                loss = self._evaluator.losses(outputs, labels) @ shares[span]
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

    def _full_precision(self) -> AbstractContextManager[None]:
        """Turns off TF32, and cuDNN for recurrent layers, which it cannot differentiate in eval mode."""
        recurrent = any(isinstance(module, nn.RNNBase) for module in self.model.modules())
        return torch.backends.cudnn.flags(enabled=not recurrent, allow_tf32=False)
