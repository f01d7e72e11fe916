"""Image classifiers of timm."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from dfl_dist.data.settings import DataSettings
from dfl_dist.errors import InputError
from dfl_dist.models.lora import merge_adapters
from dfl_dist.models.pretrained.base import Base, require_images
from dfl_dist.models.pretrained.files import WEIGHTS
from dfl_dist.models.pretrained.heads import match_head


class TimmBase(Base):
    """A model whose config.json names one of timm's architectures."""

    def _config(self) -> Any:
        from timm.models import PretrainedCfg

        stated = self.files.config.get("pretrained_cfg", self.files.config)  # older files have no such part
        names = {"input_size", "fixed_input_size", "mean", "std"} & stated.keys()
        return PretrainedCfg(**{name: stated[name] for name in names})

    def _data_settings(self, settings: DataSettings) -> DataSettings:
        if settings.text_column or settings.target_column:
            raise InputError("it takes images, and not a table. Give images, or another model.")
        config = self._config()
        size = settings.image_size or config.input_size[-1]
        return replace(settings, image_size=size, pixel_statistics=(tuple(config.mean), tuple(config.std)))

    def _load(self, task: str, shape: tuple[int, ...], classes: list[str]) -> tuple[nn.Module, list[str]]:
        import timm

        config = self._config()
        require_images(task, shape, config.input_size[0])
        if not (self.files.folder / WEIGHTS).is_file():  # timm would look for a pickle
            raise InputError(f"timm needs its weights in one file, {WEIGHTS}.")
        module: Any = timm.create_model(
            f"local-dir:{self.files.folder}",
            pretrained=True,
            num_classes=len(classes),
            img_size=shape[1:] if config.fixed_input_size else None,
        )
        head = module.get_classifier()
        parts = head if isinstance(head, tuple) else (head,)  # a distilled model has two
        stated = self.files.config.get("pretrained_cfg", {}) | self.files.config
        if stated.get("num_classes", 1000) == len(classes):  # timm has then read the stored head
            labels = stated.get("label_names") or stated.get("labels") or []
            if isinstance(labels, dict):
                labels = [labels.get(str(row)) for row in range(len(classes))]
            layers = [
                [m for m in part.modules() if isinstance(m, nn.Linear | nn.Conv2d)][-1] for part in parts
            ]
            self.head_origin = match_head(layers, list(map(str, labels)), classes)
        return module, [name for name, part in module.named_modules() if part in parts]

    def save(self, module: nn.Module, about: Mapping[str, Any], folder: Path) -> None:
        from timm.models import save_for_hf

        merge_adapters(module)  # timm knows none
        images = {"input_size": tuple(about["input_shape"]), "interpolation": "bicubic", "crop_pct": 1.0}
        images |= {name: tuple(about[name]) for name in ("mean", "std") if about[name]}
        labels = {"label_names": about["classes"]}
        save_for_hf(
            module, str(folder), labels, safe_serialization=True, data_config=images | {"crop_mode": "center"}
        )
