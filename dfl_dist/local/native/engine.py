"""The Python side of `native`: it draws each client's batches, and hands whole clients to the rank's threads."""

import ctypes
import math
from ctypes import byref, c_int64, c_void_p
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dfl_dist.data.batches import PADDING, image_axes
from dfl_dist.data.inputs import example_of
from dfl_dist.local.chain import Chain, Unsuitable
from dfl_dist.local.engine import Engine, Workload
from dfl_dist.local.native import interface
from dfl_dist.local.native.compiler import load_library
from dfl_dist.local.native.feeding import feeding
from dfl_dist.local.native.source import loss_type, write_source
from dfl_dist.local.optimizers import share
from dfl_dist.local.work_space import TrainingCall
from dfl_dist.tasks.losses import Balanced

_SCORED_BY_A_THREAD = 480  # samples in one call, which repays laying out the weights
_SCORED_TOGETHER = 2**20  # scores, for all threads


def native_source(work: Workload) -> str:
    """The C++ that trains this workload. Raises Unsuitable if there is none."""
    network = work.network
    if network.device.type != "cpu":
        raise Unsuitable("it runs on CPUs only")
    if work.settings.optimizer not in interface.OPTIMIZERS:
        raise Unsuitable(f"it has no {work.settings.optimizer}")
    if work.samples.x.dtype == torch.int64:
        raise Unsuitable("the samples are tokens")
    if work.inputs.reshapes(work.samples.x):
        raise Unsuitable("it cannot resize images")
    chain = work.chain()
    return write_source(chain, network.layout, network.dtype, loss_type(network.loss, chain, work.samples.y))


class NativeEngine(Engine):
    """Trains each client by one call into C++, with no Python between its steps."""

    def __init__(self, work: Workload) -> None:
        super().__init__("native", work)
        self._library = load_library(native_source(work))
        self._library.train_client.restype = self._library.score_samples.restype = ctypes.c_bool
        chain, loss = work.chain(), work.network.loss
        self._last = chain.layers[-1]
        self._score_shape = work.graph().calls[-1].meta["shape"][1:]  # a model may squeeze its one output
        self._state_vectors = work.settings.build_optimizer().vectors
        labels = work.samples.y
        self._labels = self._vector(labels) if labels.is_floating_point() else labels
        self._places = self._input_places(chain)
        self._class_weights = loss.weights[work.network.dtype] if isinstance(loss, Balanced) else None
        try:
            self._scores_too = work.chain(training=False) == chain
        except Unsuitable:
            self._scores_too = False
        if self._scores_too:
            self.scored_together = max(_SCORED_TOGETHER // self._last.shape[0], _SCORED_BY_A_THREAD)

    def objection(self, call: TrainingCall) -> str | None:
        if call.hooks.functions():
            return (
                f"the algorithm gives fed.train a Python hook ({', '.join(call.hooks.functions())}). "
                "It takes correction, pull, mask, step_scale and direction_sum, which are data"
            )
        return None

    def train(self, call: TrainingCall) -> Tensor:
        work, step = self.work, self.work.settings
        numbers = step.rho, step.clip_norm or 0, step.weight_decay, step.momentum, call.pull
        optimizer = interface.OPTIMIZERS.index(step.optimizer)
        scales = call.terms.get("step_scale")
        losses = np.zeros(len(call.rows))

        def train_client(member: int) -> None:
            lr = call.lr * (float(scales[member]) if scales else 1)
            settings = interface.Settings(
                lr, *numbers, *step.betas, step.adam_eps, step.adaptive_sam, optimizer
            )
            losses[member] = self._train_client(call, member, byref(settings))

        work.threads.run(train_client, self.longest_first(call))
        return torch.from_numpy(losses).to(work.network.dtype)

    def _train_client(self, call: TrainingCall, member: int, settings: object) -> float:
        row, sampling = call.rows[member], call.sampling
        number, count = self.work.first_client + row, self.counts[row]
        batches = sampling.batches(number, int(count), int(sampling.step_counts(count)))
        batches = np.where(batches < 0, -1, self.work.samples.starts[row] + batches)
        crops = sampling.crops(number, batches.shape) if sampling.augment else None
        vectors: dict[str, Any] = {name: rows[member] for name, rows in call.terms.items()}
        vectors.pop("step_scale", None)  # it is in the settings' rate
        vectors["trained"] = call.hooks.trained(self.work.network)
        terms = {name: self._vector(vector) for name, vector in vectors.items() if vector is not None}
        start, result = self._vector(call.starts[member]), self._vector(call.results[member])
        kept = {name: rows[row] for name, rows in call.optimizer_state.items()}
        state, steps = self._optimizer_state(kept)
        client = interface.Client(
            *(start.data_ptr(), result.data_ptr(), batches.ctypes.data),
            *(None if crops is None else crops.ctypes.data, *batches.shape),
            *(_address(self._class_weights), ctypes.addressof(self.work.threads.abandoned)),
            interface.Terms(**{name: vector.data_ptr() for name, vector in terms.items()}),
            interface.OptimizerState(*map(_address, state), steps=steps),
        )
        x = self.work.samples.x
        samples = self._describe(example_of(x), self._labels, augmented=sampling.augment)
        with feeding(x, self._labels, int(count), batches, samples, client):
            _require_memory(self._library.train_client(byref(samples), settings, byref(client)))
        _write_back(call.results[member], result)
        if "direction_sum" in vectors:
            _write_back(vectors["direction_sum"], terms["direction_sum"])
        # A parameter that has not moved keeps the state that it had.
        for name, new in zip(self._state_vectors if kept else (), state, strict=False):
            kept[name].copy_(new if vectors["trained"] is None else new.where(vectors["trained"], kept[name]))
        if "steps" in kept:
            kept["steps"].add_(1 if vectors["trained"] is None else vectors["trained"], alpha=len(batches))
        return client.loss

    def _optimizer_state(self, kept: dict[str, Tensor]) -> tuple[list[Tensor], float]:
        """A client's values for `interface.OptimizerState`. The vectors are copies, which C++ writes to."""
        vectors = [kept[name].clone() for name in self._state_vectors if name in kept]
        if "steps" in kept and len(kept["steps"]) > 1:
            return [*vectors, *(share(beta, kept["steps"]) for beta in self.work.settings.betas)], 0
        return vectors, float(kept.get("steps", 0))

    def scores(self, model: Tensor, x: Tensor) -> Tensor:
        if not self._scores_too:
            return super().scores(model, x)
        model, x = self._vector(model), x.contiguous()
        scores = model.new_empty(len(x), *self._score_shape)

        def score(first: int) -> None:
            part = x[first : first + _SCORED_BY_A_THREAD]
            addresses = c_void_p(model.data_ptr()), c_void_p(scores[first].data_ptr())
            samples = byref(self._describe(part)), c_int64(len(part))
            _require_memory(self._library.score_samples(*samples, *addresses))

        self.work.threads.run(score, range(0, len(x), _SCORED_BY_A_THREAD))
        return scores.log_softmax(1) if self._last.kind == "log_softmax" else scores

    def _vector(self, vector: Tensor) -> Tensor:
        """The same tensor if C++ can read it as it is, and otherwise a copy."""
        return vector.to("cpu", self.work.network.dtype).contiguous()

    def _input_places(self, chain: Chain) -> Tensor | None:
        """Where each value of a stored sample goes in the first layer's input. None if they stay in order."""
        in_order = torch.arange(math.prod(chain.input_shape), dtype=torch.int32)
        places = torch.tensor(chain.input_order).argsort().int() if chain.input_order else in_order.clone()
        self._library.place_inputs(c_void_p(places.data_ptr()), c_int64(len(places)))
        return None if torch.equal(places, in_order) else places

    def _describe(
        self, x: Tensor, labels: Tensor | None = None, augmented: bool = False
    ) -> interface.Samples:
        affine = self.work.inputs.affine
        scale, offset = (None, None) if affine is None else affine
        planes = 1 if scale is None else scale.numel()
        axes = image_axes(x) if augmented else (planes, 1, x[0].numel() // planes, 1)
        addresses = map(_address, (x, labels, scale, offset, self._places))
        return interface.Samples(*addresses, x.element_size(), *axes, PADDING)


def _require_memory(succeeded: bool) -> None:
    if not succeeded:
        raise MemoryError("there is no memory for the native step's work space")


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _write_back(target: Tensor, written: Tensor) -> None:
    if written is target:
        torch.autograd.graph.increment_version(target)  # torch has not seen the change
    else:
        target.copy_(written)
