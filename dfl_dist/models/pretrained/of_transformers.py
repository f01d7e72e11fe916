"""Text classifiers, image classifiers and causal language models of transformers."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from dfl_dist.data.settings import DataSettings
from dfl_dist.data.text.tokens import Tokenizer
from dfl_dist.errors import InputError, some
from dfl_dist.models.lora import merge_adapters
from dfl_dist.models.pretrained.base import Base, is_of_base, is_within, require_images
from dfl_dist.models.pretrained.heads import match_head, output_layers
from dfl_dist.models.pretrained.processors import has_image_processor, save_processor, with_scaling_of
from dfl_dist.models.pretrained.tokenizing import read_tokenizer, save_tokenizer, set_stops

log = logging.getLogger(__name__)
_SAFELY: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
# By task: what transformers and peft call the head of a model of text.
_TEXT_HEADS = {"next-token": ("CausalLM", "CAUSAL_LM"), "per-position": ("TokenClassification", "TOKEN_CLS")}
_FOR_EACH_TEXT = "SequenceClassification", "SEQ_CLS"
_NO_DECODER = (
    "it is an encoder-decoder model, and sequence-to-sequence training is not supported. To generate text, give a "
    "causal language model. To tag the encoder's tokens, set task=per-position."
)
_PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}


class TransformersBase(Base):
    """A model whose config.json names one of transformers' types."""

    _infers_task = False

    @cached_property
    def _config(self) -> Any:
        import transformers

        stated = self.files.config
        if (kind := stated.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise InputError(
                "it needs code from its own files, and that is never run. Build it in a function of yours."
                if "auto_map" in stated
                else f"transformers does not know its model_type, {kind}. Upgrade transformers."
            )
        if stated.get("quantization_config"):
            raise InputError("its weights are quantised. Give the model that it was made from.")
        config = transformers.AutoConfig.from_pretrained(self.files.folder, **_SAFELY)
        # These two may name a kernel to download, and a file that the checksum does not cover.
        config._attn_implementation = None
        vars(config).pop("transformers_weights", None)
        return config

    @property
    def _takes_images(self) -> bool:
        import transformers

        return type(self._config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        with _quietly():
            return read_tokenizer(self.files.folder, self._config, self.stock_tokenizer, **_SAFELY)

    @cached_property
    def _processor(self) -> Any:
        """None for a folder without one. Images are then scaled as for any other model."""
        import transformers

        if not has_image_processor(self.files.folder):
            return None
        return transformers.AutoImageProcessor.from_pretrained(self.files.folder, **_SAFELY)

    def _data_settings(self, settings: DataSettings) -> DataSettings:
        with _quietly():
            return self._for_images(settings) if self._takes_images else self._for_text(settings)

    def _for_images(self, settings: DataSettings) -> DataSettings:
        if settings.text_column or settings.target_column:
            raise InputError("it takes images, and not a table. Give images, or another model.")
        size = getattr(self._config, "image_size", None)
        if processor := self._processor:
            sides = dict(processor.crop_size if processor.do_center_crop else processor.size)
            size = sides.get("height") or sides.get("shortest_edge")
            settings = with_scaling_of(processor, getattr(self._config, "num_channels", 3), settings)
        return replace(settings, image_size=settings.image_size or size)

    def _for_text(self, settings: DataSettings) -> DataSettings:
        if settings.target_column and not settings.text_column:
            raise InputError("it takes text. Name the table's text_column.")
        if self._config.is_encoder_decoder and settings.text_column and not settings.target_column:
            raise InputError(_NO_DECODER)
        self._infers_task = settings.task == "auto"
        if not (tokenizer := self._tokenizer):
            if settings.text_column:
                raise InputError("it has no tokenizer. Save one into its folder, with save_pretrained.")
            return replace(
                settings, pad_token=getattr(self._config.get_text_config(), "pad_token_id", 0) or 0
            )
        if "attention_mask" not in tokenizer.library.model_input_names or self._config.model_type == "xlnet":
            raise InputError("its answers would depend on the padding after a text. Give another model.")
        return replace(settings, tokenizer=tokenizer, pad_token=tokenizer.library.pad_token_id or 0)

    def tokenizer(self) -> Tokenizer | None:
        if (tokenizer := self._tokenizer) and self.start_token:
            return replace(tokenizer, start_tokens=(tokenizer.any_start,))
        return tokenizer

    def _load(self, task: str, shape: tuple[int, ...], classes: list[str]) -> tuple[nn.Module, list[str]]:
        import transformers

        config = self._config_for(task, shape, classes)
        kind = "ImageClassification" if self._takes_images else _TEXT_HEADS.get(task, _FOR_EACH_TEXT)[0]
        loader = getattr(transformers, f"AutoModelFor{kind}")
        if type(config) not in loader._model_mapping:
            raise InputError(
                f"transformers has no {kind} for {config.model_type}, which the task {task} needs."
            )
        with _quietly():
            module, report = loader.from_pretrained(
                self.files.folder,
                config=config,
                use_safetensors=True,
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **_SAFELY,
            )
        new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        body = module.base_model
        head = [
            name
            for name, part in module.named_modules()
            if part is not body
            and list(part.parameters())
            and ((name and "." not in name and task != "next-token") or _is_new_pooler(name, new))
        ]
        if lacking := sorted(name for name in new if not is_within(name, head)):
            raise InputError(
                f"its files lack {some(lacking)}, or hold other shapes, so it has not been trained for {task}. "
                "Give another model."
            )
        if head and not new:
            labels = [str(label) for _, label in sorted(self._config.id2label.items())]
            with _quietly():
                self.head_origin = match_head(output_layers(module), labels, classes)
        if task == "next-token":
            module.generation_config.use_cache = True
            if self._tokenizer:
                set_stops(module.generation_config, self._tokenizer)
        self._statistics = {name: buffer.clone() for name, buffer in _statistics(module, head).items()}
        return module, head

    def _config_for(self, task: str, shape: tuple[int, ...], classes: list[str]) -> Any:
        import transformers

        config = copy.deepcopy(self._config)
        text = config.get_text_config()
        if self._takes_images:
            require_images(task, shape, getattr(config, "num_channels", 3))
        elif len(shape) != 1:
            raise InputError(
                f"it takes text or tokens, but a sample has the shape {shape}. Give another model."
            )
        elif config.is_encoder_decoder and (
            task == "next-token" or (task == "per-position" and self._infers_task)
        ):
            raise InputError(_NO_DECODER)
        elif self._tokenizer and self._tokenizer.library.pad_token:
            text.pad_token_id = self._tokenizer.library.pad_token_id  # a decoder finds a text's end by it
        if hasattr(text, "use_cache"):
            text.use_cache = False
        if task != "next-token":
            config.id2label = dict(enumerate(classes))
            config.label2id = {name: number for number, name in enumerate(classes)}
            config.problem_type = _PROBLEM_TYPES.get(task)
        elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
            config, "is_decoder", 0
        ):
            raise InputError(
                "it is an encoder, which would see the next token. Name a target_column, or give a causal "
                "language model."
            )
        return config

    def save(self, module: Any, about: Mapping[str, Any], folder: Path) -> None:
        import transformers

        if hasattr(text := self._config.get_text_config(), "use_cache"):
            module.config.get_text_config().use_cache = text.use_cache
        if generates := about["task"] == "next-token":
            # save_pretrained refuses settings that from_pretrained takes, such as a temperature without sampling.
            generation, module.generation_config = module.generation_config, transformers.GenerationConfig()
        is_adapter = hasattr(module, "peft_config")
        if is_adapter and (changed := self._changes_to_base(module)):
            log.warning(
                "an adapter cannot hold tensors of the base that have changed, such as %s. So this is the "
                "whole model, with the adapters merged",
                changed[0],
            )
            is_adapter = False
        with _quietly():
            if is_adapter:
                self._save_adapter(module, about["task"], folder)
            else:
                merge_adapters(module)
                module.save_pretrained(folder)
            save_processor(about, self.files.folder, folder)
            if tokenizer := self.tokenizer():
                save_tokenizer(tokenizer, (about["encoding"] or {}).get("max_length"), generates, folder)
            if generates:
                generation.to_json_file(folder / "generation_config.json")

    def _changes_to_base(self, module: nn.Module) -> list[str]:
        """init_from may change its weights, and training changes statistics such as BatchNorm's."""
        weights = [n for n, w in module.named_parameters() if not (is_of_base(w) or self._is_of_adapter(n))]
        now = _statistics(module, self.head)
        return weights + [n for n, first in self._statistics.items() if not now[n].equal(first.to(now[n]))]

    def _is_of_adapter(self, name: str) -> bool:
        return ".lora_" in name or is_within(name, self.head)

    def _save_adapter(self, module: Any, task: str, folder: Path) -> None:
        config = copy.copy(module.peft_config["default"])
        config.base_model_name_or_path, config.revision = self.files.origin, self.files.revision
        config.task_type = None if self._takes_images else _TEXT_HEADS.get(task, _FOR_EACH_TEXT)[1]
        config.modules_to_save, config.inference_mode = self.head or None, True
        if not config.task_type:  # AutoPeftModel then needs the class
            config.auto_mapping = {
                "base_model_class": type(module).__name__,
                "parent_library": "transformers",
            }
        config.save_pretrained(folder)
        module.config.save_pretrained(folder)  # it has the labels
        tensors = {
            f"base_model.model.{name.replace('.default.', '.')}": tensor.contiguous()
            for name, tensor in module.state_dict().items()
            if self._is_of_adapter(name)
        }
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def _statistics(module: nn.Module, head: list[str]) -> dict[str, Tensor]:
    """The base's buffers of floats that a file holds, under their names from before LoRA."""
    stored = module.state_dict()
    return {
        name.replace(".base_layer.", "."): buffer
        for name, buffer in module.named_buffers()
        if name in stored and buffer.is_floating_point() and not is_within(name, head)
    }


def _is_new_pooler(module: str, new: set[str]) -> bool:
    """A model that was trained to fill gaps has none, and it then belongs to the head."""
    return module.endswith(".pooler") and any(is_within(name, [module]) for name in new)


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would report the new head as a fault, and draw a bar, on every rank."""
    from transformers.utils import logging as reports

    level, has_bars = reports.get_verbosity(), reports.is_progress_bar_enabled()
    reports.set_verbosity_error()
    reports.disable_progress_bar()
    try:
        yield
    finally:
        reports.set_verbosity(level)
        if has_bars:
            reports.enable_progress_bar()
