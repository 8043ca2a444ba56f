"""The interface of an exported model (input, outputs and metadata), and running it in onnxruntime."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...config import DetectorConfig, InferenceConfig, RuntimeConfig
from ...data.readers.records import SplitRule
from ...data.trained_images import TrainedImages
from ...options import InputError
from ..files import require_file

FORMAT_VERSION = "2"
# For each readable format, the settings that it does not store.
IMPLIED_SETTINGS_BY_FORMAT: dict[str, dict[str, Any]] = {"1": {"contrast": "full"}, FORMAT_VERSION: {}}
INPUT_NAME = "image"
OUTPUT_NAMES = ("boxes", "labels", "scores")
LOG_SEVERITY_FATAL = 4


def make_metadata(class_names: Sequence[str], config: InferenceConfig, trained_images: TrainedImages) -> dict[str, str]:
    """Return the ONNX metadata of a model with `class_names`, `trained_images` and the options of `config`."""
    return {
        "frcnn_format": FORMAT_VERSION,
        "classes": json.dumps(class_names, ensure_ascii=False),
        "settings": json.dumps(config.to_dict(InferenceConfig)),
        "trained_images": trained_images.to_json(),
    }


class ONNXSession:
    """Runs a file that `export` wrote, in onnxruntime on the CPU."""

    def __init__(self, path: Path) -> None:
        """Open `path`, and raise `InputError` if it is not a valid exported model."""
        import onnxruntime  # The import is slow, and PyTorch checkpoints do not need it.

        self.path = path
        require_file(path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = LOG_SEVERITY_FATAL
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's exceptions have no other common base class.
            cause = str(error).splitlines()[0]
            raise InputError(f"{path}: it is truncated, corrupt or not an ONNX model ({cause})") from None

        metadata = self._session.get_modelmeta().custom_metadata_map
        format_version = metadata.get("frcnn_format")
        if format_version is None:
            raise InputError(f"{path}: it was not written by `export`: its metadata has no frcnn_format")
        if format_version not in IMPLIED_SETTINGS_BY_FORMAT:
            raise InputError(
                f"{path}: its format is {format_version}, and this frcnn reads formats 1 to {FORMAT_VERSION}; "
                "upgrade frcnn"
            )
        try:
            self.class_names: tuple[str, ...] = tuple(json.loads(metadata["classes"]))
            settings = IMPLIED_SETTINGS_BY_FORMAT[format_version] | json.loads(metadata["settings"])
            self.inference_config = InferenceConfig(**settings)
            self.trained_images = TrainedImages(SplitRule.FORMAT_1)
            if format_version != "1":
                self.trained_images = TrainedImages.from_json(metadata["trained_images"])
        except (KeyError, ValueError, TypeError, InputError) as error:
            raise InputError(f"{path}: its metadata is invalid ({error})") from None

    def resolve_options(self, config: DetectorConfig) -> InferenceConfig:
        """Return the exported options, with an explicit `score_thresh` and `tile_size` of `config`.

        Raises:
            InputError: another explicit option of `config` differs from what the exported model does.
        """
        explicit_options = config.get_explicit_options()
        overrides = {name: explicit_options[name] for name in ("score_thresh", "tile_size") if name in explicit_options}
        exported_options = self.inference_config.to_dict() | overrides
        fixed_options = RuntimeConfig().to_dict() | exported_options | {"caffe_pretrain": None}
        always_allowed = {"device": "cpu", "precision": "fp32"}
        for name, value in explicit_options.items():
            if name not in fixed_options or value == fixed_options[name] or (name, value) in always_allowed.items():
                continue
            advice = "export it again with that option" if name in exported_options else "pass the checkpoint"
            raise InputError(f"--{name}={value} has no effect on the exported model {self.path}; {advice}")
        resolved_config = InferenceConfig(**exported_options)
        self.validate_score_thresh(resolved_config.score_thresh)
        input_side = min(resolved_config.min_size, resolved_config.max_size)
        if resolved_config.tile_size > input_side:
            raise InputError(
                f"--tile_size={resolved_config.tile_size}: {self.path} would resize a tile to {input_side} pixels; "
                "export it again with that option"
            )
        return resolved_config

    def validate_score_thresh(self, score_thresh: float) -> float:
        """Return `score_thresh`, or raise `InputError` if it is below the one that the model was exported with."""
        minimum = self.inference_config.score_thresh
        if score_thresh < minimum:
            raise InputError(
                f"--score_thresh={score_thresh}: {self.path} was exported to return only scores above {minimum}"
            )
        return score_thresh

    def detect_objects(self, image: np.ndarray) -> list[np.ndarray]:
        """Return the boxes (N, 4), class indices (N,) and scores (N,) for `image`, (height, width, 3) RGB in 0..255."""
        return self._session.run(OUTPUT_NAMES, {INPUT_NAME: np.ascontiguousarray(image, np.float32)})
