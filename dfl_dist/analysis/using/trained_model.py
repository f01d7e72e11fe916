"""A trained module together with the scaling of its inputs and the meaning of its outputs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dfl_dist.analysis.using.generating import MAX_NEW_TOKENS, generate, writes_text
from dfl_dist.data.batches import InputScaler
from dfl_dist.data.dataset import Dataset, Samples
from dfl_dist.data.inputs import Inputs, concatenate
from dfl_dist.data.new_samples.arrays import InputForm
from dfl_dist.data.text.tokens import Tokenizer
from dfl_dist.errors import InputError, brief
from dfl_dist.local.arithmetic import tensor_float
from dfl_dist.local.engine import scored_together
from dfl_dist.models.calling import call_model, scores_of
from dfl_dist.randomness import seeded
from dfl_dist.tasks.classes import Classification
from dfl_dist.tasks.losses import Loss
from dfl_dist.tasks.regression import Regression
from dfl_dist.training.evaluation.evaluator import Evaluator
from dfl_dist.training.saving.model_file import task_of


class TrainedModel(nn.Module):
    """A run's model for raw inputs. It gives the module's scores, or a regression's values in the targets' units.

    `module` is the plain module, and `classes` has the name of each of its outputs.
    """

    _place: Tensor

    def __init__(
        self, module: nn.Module, about: dict[str, Any], dtype: torch.dtype, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__()
        self.module, self.about, self.task = module, about, task_of(about)
        encoding = about.get("encoding")
        self.form = InputForm(
            about["inputs"],
            tuple(about.get("stored_shape", about["input_shape"])),
            self.task.name,
            encoding | {"tokenizer": tokenizer} if encoding and "tokenised" in encoding else encoding,
            resizes=bool(about.get("image_size")),
            count=1 + len(about["other_inputs"]) if "other_inputs" in about else None,
            names=about.get("input_names"),
        )
        self.classes = (
            _output_names(self.task, about["outputs"])
            if isinstance(self.task, Classification)
            else self.task.classes
        )
        self.register_buffer("_place", torch.empty(0, dtype=dtype), persistent=False)  # it follows .to()

    @property
    def device(self) -> torch.device:
        return self._place.device

    def forward(self, inputs: Any) -> Tensor:
        scores = self.scores(self.form.read(inputs))
        return (
            self.task.values(scores)
            if isinstance(self.task, Regression) and not self.task.loss_only
            else scores
        )

    def generate(self, prompts: Any, max_new_tokens: int = MAX_NEW_TOKENS) -> list[str]:
        """A language model's answer to each of some texts, conversations or rows."""
        from dfl_dist.data.tables.new_rows import read_cells

        if not writes_text(self):
            raise InputError(
                "only a model that was trained on a text_column, with no target, generates text."
            )
        if max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1, but is {max_new_tokens}.")
        return generate(self, read_cells(prompts, self.form.encoding or {}), max_new_tokens)

    def scores(self, x: Inputs) -> Tensor:
        """The module's scores for samples in the form in which training stores them."""
        count, samples, about = len(x), Samples(x, torch.empty(0)), self.about
        like_the_run = Dataset(
            samples, samples, [], about["mean"], about["std"], "", image_size=about.get("image_size")
        )
        x = InputScaler(like_the_run, self.device, self._place.dtype)(x)
        x = (
            concatenate([x, x]) if count == 1 else x
        )  # a model that calls squeeze() may trip on a single sample
        try:
            scores = scores_of(call_model(self.module, x))
        except IndexError as error:
            raise InputError(
                f"the model cannot take these inputs ({brief(error)}). Give tokens that it knows."
            ) from error
        return (scores.reshape(len(x), -1) if scores.dim() < 2 else scores)[:count]

    def evaluator(self, seed: int, loss: Loss | None = None, batch_size: int = 1) -> Evaluator:
        """One that cuts, trims and seeds samples as the run did."""
        chunk_size, trims = (
            scored_together(self.about["activations"], self.device),
            self.about.get("ignores_padding"),
        )
        return Evaluator(
            self.task,
            loss or self.task.loss,
            self._place.dtype,
            self.device,
            chunk_size,
            batch_size,
            seed,
            bool(trims),
        )

    def scores_in_chunks(self, x: Any, seed: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each chunk's place and scores. `x` has a length, and gives stored samples for a slice."""
        with seeded(seed), torch.no_grad(), tensor_float(False):
            yield from self.evaluator(seed).scored(self.scores, x, torch.empty(len(x)))


def _output_names(task: Classification, outputs: int) -> list[str]:
    """An output that no class of the data has is named by its number. A single output stands for two classes."""
    known = dict(zip(task.numbers.tolist(), task.classes, strict=True))
    by_number = all(name.isdecimal() and int(name) == number for number, name in known.items())
    return [
        known.get(n, str(n) if by_number else f"output {n}") for n in range(max(outputs, min(len(known), 2)))
    ]
