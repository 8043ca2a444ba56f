"""Our checkpoint: a dict of tensors and plain values from which a detector can be rebuilt. See docs/runs.md."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...config import InferenceConfig, ModelConfig, Normalization
from ...data.readers.records import SplitRule
from ...data.trained_images import TrainedImages
from ...model.faster_rcnn import FasterRCNN, check_model_argument
from ...options import InputError
from ..files import open_atomic
from ..scoped_state import seed_generators
from .modifications import check_same_modifications, find_modified_modules

FORMAT_VERSION = 2
FORMAT_1_OPTIONS = {"contrast": "full"}  # These reproduce the behavior of format 1, which lacks them.


@dataclass(frozen=True)
class Checkpoint:
    class_names: tuple[str, ...]
    normalization: Normalization
    model_config: ModelConfig
    state_dict: dict[str, Tensor]
    training_state: dict[str, Any] | None = None  # what a run needs to resume
    modified_modules: tuple[str, ...] = ()  # see modifications.py
    trained_images: TrainedImages = field(default_factory=TrainedImages)

    @classmethod
    def from_model(cls, model: FasterRCNN, training_state: dict[str, Any] | None = None) -> "Checkpoint":
        """Return a checkpoint that shares its tensors with `model`."""
        return cls(
            class_names=model.class_names,
            normalization=model.normalization,
            model_config=model.config,
            state_dict=model.state_dict(),
            training_state=training_state,
            modified_modules=find_modified_modules(model),
            trained_images=TrainedImages.from_json(model.trained_images),
        )

    def build_model(self, seed: int = 0) -> FasterRCNN:
        """Return the unmodified model with the tensors of `state_dict`, uncopied. `seed` initializes the rest."""
        model = self._build_meta_model(seed).load_weights(self.state_dict).init_weights(seed)
        model.trained_images = self.trained_images.to_json()
        return model

    def get_expected_shapes(self) -> dict[str, torch.Size]:
        """Return the shapes in the unmodified model's state dict."""
        return get_tensor_shapes(self._build_meta_model(0).state_dict())

    def _build_meta_model(self, seed: int) -> FasterRCNN:
        with seed_generators(seed, torch.device("cpu")):  # Layers added to the source initialize themselves.
            return FasterRCNN(self.model_config, self.class_names, self.normalization)

    def check_shapes(self, expected_shapes: dict[str, torch.Size]) -> None:
        """Raise `InputError` unless the tensors of `state_dict` have exactly `expected_shapes`."""
        shapes = get_tensor_shapes(self.state_dict)
        for name in sorted(expected_shapes.keys() | shapes.keys()):
            if name not in shapes:
                mismatch = "is missing"
            elif name not in expected_shapes:
                mismatch = "is not in the model"
            elif shapes[name] != expected_shapes[name]:
                mismatch = f"has shape {tuple(shapes[name])}, expected {tuple(expected_shapes[name])}"
            else:
                continue
            raise InputError(f"state dict does not match the model: {name} {mismatch}")

    def select_matching_tensors(self, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
        """Return the tensors of `state_dict` whose name and shape are in `shapes`."""
        own_shapes = get_tensor_shapes(self.state_dict)
        return {name: self.state_dict[name] for name, shape in own_shapes.items() if shape == shapes.get(name)}

    def restore_model(self, model: FasterRCNN | None) -> FasterRCNN:
        """Return the model that was saved, with all of its weights.

        Args:
            model: the caller's model, which receives the weights and the config; or None to build the unmodified model.
        """
        if model is None:
            check_same_modifications(self.modified_modules, ())
            self.check_shapes(self.get_expected_shapes())
            return self.build_model()

        check_model_argument(model)
        check_same_modifications(self.modified_modules, find_modified_modules(model))
        if (model.class_names, model.normalization) != (self.class_names, self.normalization):
            raise InputError("its classes or input normalization differ from those of the model passed as model=")
        inference_options = InferenceConfig().to_dict()
        for name, value in self.model_config.to_dict(ModelConfig).items():
            if name not in inference_options and getattr(model.config, name) != value:
                raise InputError(f"it has {name}={value}, but model= was built with {getattr(model.config, name)}")
        self.check_shapes(get_tensor_shapes(model.state_dict()))
        model.init_weights().load_state_dict(self.state_dict)
        model.config = self.model_config
        model.trained_images = self.trained_images.to_json()
        return model

    def save(self, path: Path, extra_entries: dict[str, Any] | None = None) -> None:
        """Write the checkpoint to `path` atomically, with any `extra_entries` added."""
        content: dict[str, Any] = {
            "format": FORMAT_VERSION,
            "classes": list(self.class_names),
            "normalisation": asdict(self.normalization),
            "settings": self.model_config.to_dict(ModelConfig),
            "weights": self.state_dict,
            "trained_images": self.trained_images.to_json(),
            **(extra_entries or {}),
        }
        if self.training_state:
            content["training"] = self.training_state
        if self.modified_modules:
            content["modified_modules"] = list(self.modified_modules)
        with open_atomic(path) as file:
            torch.save(_move_to_cpu(content), file)

    @classmethod
    def from_content(cls, content: dict[str, Any]) -> "Checkpoint":
        """Parse `content`, the dict that `save` wrote."""
        if content["format"] == 1:
            content = _migrate_format_1(content)
        if content["format"] != FORMAT_VERSION:
            raise InputError(
                f"its format is {content['format']!r}, and this frcnn reads up to {FORMAT_VERSION}; upgrade frcnn"
            )
        return cls(
            class_names=tuple(content["classes"]),
            normalization=Normalization(**content["normalisation"]),
            model_config=ModelConfig(**content["settings"]),
            state_dict=dict(content["weights"]),
            training_state=content.get("training"),
            modified_modules=tuple(content.get("modified_modules", ())),
            trained_images=TrainedImages.from_json(content["trained_images"]),
        )


def _migrate_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Return the format 1 `content` as format 2, with the options that reproduce its behavior."""
    migrated = content | {"format": 2, "settings": content["settings"] | FORMAT_1_OPTIONS}
    migrated["trained_images"] = TrainedImages(SplitRule.FORMAT_1).to_json()
    if training_state := content.get("training"):
        migrated["training"] = training_state | {"options": training_state["options"] | FORMAT_1_OPTIONS}
    return migrated


def get_tensor_shapes(state_dict: dict[str, Any]) -> dict[str, torch.Size]:
    """Return the shape of each tensor in `state_dict`, which may also contain a module's extra state."""
    return {name: value.shape for name, value in state_dict.items() if isinstance(value, Tensor)}


def _move_to_cpu(value: Any) -> Any:
    """Return `value` with its tensors on the CPU, so that a plain `torch.load` opens the file on any machine."""
    if isinstance(value, dict):
        return {key: _move_to_cpu(item) for key, item in value.items()}
    return value.detach().cpu() if isinstance(value, Tensor) else value
