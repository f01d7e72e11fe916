"""Loads and checks the data, model and graph. Every rank does the same."""

import logging
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dfl_dist import algorithms
from dfl_dist.config import Config, plugins
from dfl_dist.config.identity import run_folder
from dfl_dist.config.keys import BUILT_IN, FROM_PYTHON
from dfl_dist.config.resolved import ResolvedConfig, select
from dfl_dist.data.batches import InputScaler
from dfl_dist.data.dataset import Dataset
from dfl_dist.data.sources.loading import DataSettings, load_dataset
from dfl_dist.data.splits import partition
from dfl_dist.data.splits.partition import PartitionSettings, count_clients
from dfl_dist.local import traits
from dfl_dist.local.choose import RunLength
from dfl_dist.local.schedule import Sampling
from dfl_dist.messages.rules import MessageRules
from dfl_dist.models import build_model
from dfl_dist.models.adopting import adopt, own_copy, settle_buffers
from dfl_dist.models.calling import enter_training, eval_mode_parts
from dfl_dist.models.finetuning import apply_finetune, holds_base_in_bf16
from dfl_dist.randomness import seeded
from dfl_dist.store.checkpoint import stored_identity
from dfl_dist.tasks.classes import Classification
from dfl_dist.tasks.labels import own_numbers, require_outputs, tell_of_ranks
from dfl_dist.tasks.losses import Balanced, Loss, users_loss
from dfl_dist.tasks.registry import TASKS
from dfl_dist.tasks.regression import Regression
from dfl_dist.topology import GraphSettings, Topology, read_graph
from dfl_dist.training.preparation.data_checks import check_data, choose_partition, default_clients
from dfl_dist.training.preparation.frozen_part import find_first_part
from dfl_dist.training.preparation.init_from import Start, read_base, read_start
from dfl_dist.training.preparation.trial import Trial, try_model
from dfl_dist.training.saving.model_file import describe_forward, describe_inputs, made_up_inputs
from dfl_dist.training.saving.provenance import describe_code, describe_module, weights_checksum

log = logging.getLogger(__name__)


class Problem:
    """The keys, data, task, partition, model, graph and algorithm of a run, loaded and checked.

    Building it uses no other rank and no GPU, and writes nothing. With `deals_only` it ends at the partition.
    """

    def __init__(
        self,
        config: Config,
        *,
        model: Any = None,
        dataset: Any = None,
        topology: Any = None,
        deals_only: bool = False,
    ) -> None:
        loaded = isinstance(dataset, Dataset)
        objects = {"model": model, "dataset": None if loaded else dataset, "topology": topology}
        given = [key for key, value in objects.items() if value is not None]
        self.given = config.replace(**dict.fromkeys(given, FROM_PYTHON))
        resolved = algorithms.resolve(self.given)
        self._part_keys = resolved.model_extra or {}
        self.ignored_keys = algorithms.ignored_keys(resolved)
        self.algorithm = algorithms.build(resolved)
        gossips = "topology" not in self.ignored_keys
        matrix = read_graph(resolved.topology, topology) if gossips else None
        self.base, settings = read_base(self.given), select(resolved, DataSettings)
        settings = self.base.data_settings(settings) if self.base else settings
        self.dataset: Dataset = dataset if loaded else load_dataset(settings, dataset)
        if start := read_start(self.given, self.base):
            self.dataset = start.adapted(self.dataset, settings)
        self.task = TASKS[self.dataset.task](self.dataset.classes)
        resolved = resolved.replace(partition=choose_partition(resolved.partition, self.dataset))
        clients = count_clients(self.dataset, select(resolved, PartitionSettings)) or resolved.clients
        clients = clients or (default_clients(self.dataset) if matrix is None else matrix.shape[0])
        resolved = resolved.replace(clients=clients)
        self.config = ResolvedConfig.of(resolved)
        if deals_only:
            return self._deal(select(resolved, PartitionSettings))
        check_data(self.config, self.dataset)
        self.topology = Topology(select(resolved, GraphSettings), matrix) if gossips else None
        self.messages = MessageRules(self.config, self.topology, self.task, self.algorithm.refuses)
        self._deal(select(resolved, PartitionSettings))
        self.sampling = select(resolved, Sampling)
        self.dtype = torch.float64 if resolved.precision == "fp64" else torch.float32
        self.fingerprints = {
            "dataset": self.dataset.fingerprint,
            "topology": self.topology.fingerprint if self.topology else None,
            "model": None if model is None else describe_module(model),
            **({"model": self.base.files.checksum} if self.base else {}),
            **({"init_from": start.fingerprint} if start else {}),
        }
        # A change in these is worth a warning on resuming, but need not change the result.
        self.sources = plugins.source_hashes(resolved.to_dict())
        with seeded(resolved.seed), torch.enable_grad():
            self.model, original = self._first_model(model)
            if model is not None:
                self.sources["first weights"] = weights_checksum(self.model)
            module = f"{self.fingerprints['model']}{self.sources.get('first weights')}"
            self.out = run_folder(self.given, self.fingerprints | {"model": module})
            in_eval_mode = self._settle_rules()
            self._encode_targets(start)
            self.code = describe_code(resolved, self.model, self._some_samples(traits.PROBE_SAMPLES)[0])
            x = made_up_inputs(describe_inputs(self.dataset), self.dtype)
            is_users = self._has_own("model") and not self.base
            self._forward = describe_forward(self.model, x) if is_users else None
            if start:
                start.require_kept(self.out, resolved.overwrite)
                start.load_into(self.model)
            self.traits = self._probe(in_eval_mode, original)
        self.model_bytes = sum(p.nbytes for p in self.model.parameters() if p.requires_grad)

    def loss(self, device: torch.device | str = "cpu") -> Loss:
        if self.config.loss == "balanced":
            return Balanced(self._class_counts().to(device))
        return users_loss(self.config.loss, self._part_keys) if self._has_own("loss") else self.task.loss

    @property
    def length(self) -> RunLength:
        config, counts = self.config, self._training_counts
        share = config.drawn_count / config.clients * (1 - config.client_dropout)
        samples = share * self.sampling.samples_seen(counts).sum() * config.rounds
        gradients = round(samples * (2 if config.rho else 1))
        batches = gradients / min(config.batch_size, counts.mean())
        return RunLength(config.rounds, gradients, batches, 3 * gradients * self.traits.multiplications)

    @property
    def headline(self) -> str:
        """The metric that the run is judged by."""
        return f"{'test' if self.algorithm.has_mean_model else 'personal'}_{self.task.headline}"

    @property
    def has_rare_class(self) -> bool:
        """Whether one of two classes has under a quarter of the training samples."""
        y, is_binary = (
            self.dataset.train.y,
            isinstance(self.task, Classification) and len(self.task.classes) == 2,
        )
        return is_binary and 4 * int(y.unique(return_counts=True)[1].min()) < len(y)

    def describe_model(self) -> dict[str, Any]:
        """What a model's file says besides its weights: how its inputs are made, and what its outputs mean."""
        return {
            "task": self.task.name,
            **asdict(self.task),
            **describe_inputs(self.dataset),
            **({"base": self.base.describe()} if self.base else {}),
            **({"ignores_padding": True} if self.traits.ignores_padding else {}),
            "outputs": self.outputs,
            "activations": self.traits.activations,
            "forward": self._forward,
            "client_names": self.dataset.client_names if self.config.partition == "natural" else None,
            **({"class_counts": self._class_counts().tolist()} if self.config.loss == "balanced" else {}),
        }

    def _class_counts(self) -> Tensor:
        top = self.task.labels or [len(self.task.classes) - 1]
        return self._training_targets().bincount(minlength=max(top) + 1)

    def _has_own(self, part: str) -> bool:
        return getattr(self.config, part) not in BUILT_IN[part]

    def _deal(self, settings: PartitionSettings) -> None:
        """Split the data. `trained` has the samples that each client trains on, and `sample_counts` their numbers."""
        self.split = partition.split(self.dataset, settings, self.task.strata)
        self.trained = self.split.train
        if self.algorithm.pools_samples:  # the others never train, but every rank needs some sample
            self.trained = [np.sort(np.concatenate(self.trained)), *(part[:1] for part in self.trained[1:])]
        self.sample_counts = np.array([len(part) for part in self.trained])

    def _training_targets(self) -> Tensor:
        return self.dataset.train.y[torch.from_numpy(np.concatenate(self.split.train))]

    def _first_model(self, given: Any) -> tuple[nn.Module, nn.Module]:
        """The module that trains, and the one that the user made."""
        if self.base:
            model = given = self.base.build(self.task.name, self.dataset.input_shape, self.dataset.classes)
        elif given is None:
            shape, classes = self.dataset.input_shape, len(self.dataset.classes)
            model = given = build_model(self.config.model, self._part_keys, self.config.seed, shape, classes)
        else:
            model = own_copy(given)
        config, x = self.config, self._some_samples(2)[0]
        apply_finetune(model, config.finetune, config.lora_rank, self.base.head if self.base else None, x)
        adopt(model, given, x, self.dtype, holds_base_in_bf16(config.finetune, config.precision))
        return model, given

    def _settle_rules(self) -> frozenset[str]:
        """Decide the labels' numbers and the parts that stay in eval mode, which are returned.

        Version 0.1.0 always used the labels' ranks, and train mode. A run that it began goes on in that way.
        """
        (x, y), classes = self._some_samples(4), self.dataset.classes  # the probe then tries another batch
        in_eval_mode, self.outputs = frozenset(eval_mode_parts(self.model)), len(classes)
        if self._has_own("model"):
            scores = settle_buffers(self.model, in_eval_mode, x, len(classes))
            self.task.check(scores, y, self._has_own("loss"))
            self.outputs = scores[0].numel()
        classifies, self.rules = isinstance(self.task, Classification), "unchanged"
        numbers = own_numbers(classes, self.outputs) if classifies else None
        stored = None if self.config.overwrite else stored_identity(self.out)
        if stored and stored.get("rules", "first") == "first" and (numbers or in_eval_mode):
            how = "its labels replaced by their ranks" if numbers else "its frozen parts in train mode"
            log.warning("%s was begun with %s, and stays so. --overwrite starts afresh", self.out, how)
            numbers, in_eval_mode, self.rules = None, frozenset(), "first"
        elif numbers or in_eval_mode:
            self.rules = "corrected"
        enter_training(self.model, in_eval_mode)
        self.task = replace(self.task, labels=numbers)
        if classifies and not self._has_own("loss"):
            require_outputs(classes, numbers or list(range(len(classes))), self.outputs)
        if classifies and not numbers and self._has_own("loss"):
            tell_of_ranks(classes)
        if classifies and self.outputs == 1 and len(classes) > 2:
            log.warning(
                "the model has one output for %d labels, so accuracy means nothing. For a regression, "
                "set task=regression",
                len(classes),
            )
        return in_eval_mode

    def _encode_targets(self, start: Start | None) -> None:
        """A user's model or loss sees a regression's targets as they are, as it would in a plain loop."""
        if isinstance(self.task, Regression) and not (self._has_own("model") or self._has_own("loss")):
            self.task = self.task.standardising(self._training_targets())
        self.task = start.adapted_task(self.task) if start else self.task
        parts = {name: part for name in ("train", "val", "test") if (part := getattr(self.dataset, name))}
        encoded: Any = {name: replace(p, y=self.task.encode(p.y, self.dtype)) for name, p in parts.items()}
        self.dataset = replace(self.dataset, **encoded)

    def _some_samples(self, count: int) -> tuple[Tensor, Tensor]:
        train = self.dataset.train
        index = torch.linspace(0, len(train.y) - 1, count, dtype=torch.float64).long()
        return InputScaler(self.dataset, "cpu", self.dtype)(train.x[index]), train.y[index]

    def _probe(self, in_eval_mode: frozenset[str], original: nn.Module) -> traits.Traits:
        x, labels = self._some_samples(traits.PROBE_SAMPLES)
        if isinstance(self.task, Classification):
            labels[[0, -1]] = self.task.numbers[[0, -1]]  # the extremes, which a loss may not take
        trial = Trial(self.model, original, in_eval_mode, self.loss(), x, labels)
        found = try_model(trial, self.config.buffers, self.sampling, self._training_counts)
        self.first_part = find_first_part(trial, found, self.config, self._training_counts)
        return found

    @property
    def _training_counts(self) -> np.ndarray:
        """The numbers of samples of the clients that ever train."""
        return self.sample_counts[: 1 if self.algorithm.pools_samples else None]
