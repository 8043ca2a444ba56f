"""Faster R-CNN in PyTorch. The names below are the Python API; each is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .builder import build_dataset as build_dataset
    from .builder import build_model as build_model
    from .config import EvalConfig as EvalConfig
    from .config import ExportConfig as ExportConfig
    from .config import ProfileConfig as ProfileConfig
    from .config import TrainConfig as TrainConfig
    from .data.collate import collate_samples as collate_samples
    from .data.dataset import DetectionDataset as DetectionDataset
    from .data.samples import TrainingSample as TrainingSample
    from .detector import Detector as Detector
    from .evaluator import evaluate as evaluate
    from .exporter import export as export
    from .model.faster_rcnn import FasterRCNN as FasterRCNN
    from .model.faster_rcnn import compute_losses as compute_losses
    from .model.losses import StageLoss as StageLoss
    from .options import InputError as InputError
    from .profiler import profile as profile
    from .trainer import fit as fit
    from .utils.config_files import load_config as load_config
    from .utils.predictions import Prediction as Prediction
    from .utils.writers.base import EvaluationRecord as EvaluationRecord
    from .utils.writers.base import RunInfo as RunInfo
    from .utils.writers.base import StepRecord as StepRecord
    from .utils.writers.base import VisualizationRecord as VisualizationRecord
    from .utils.writers.base import Writer as Writer

__version__ = "0.6.0"

_MODULE_BY_NAME = {
    "DetectionDataset": "data.dataset",
    "Detector": "detector",
    "EvalConfig": "config",
    "EvaluationRecord": "utils.writers.base",
    "ExportConfig": "config",
    "FasterRCNN": "model.faster_rcnn",
    "VisualizationRecord": "utils.writers.base",
    "InputError": "options",
    "Prediction": "utils.predictions",
    "ProfileConfig": "config",
    "RunInfo": "utils.writers.base",
    "StageLoss": "model.losses",
    "StepRecord": "utils.writers.base",
    "TrainConfig": "config",
    "TrainingSample": "data.samples",
    "Writer": "utils.writers.base",
    "build_dataset": "builder",
    "build_model": "builder",
    "collate_samples": "data.collate",
    "compute_losses": "model.faster_rcnn",
    "evaluate": "evaluator",
    "export": "exporter",
    "fit": "trainer",
    "load_config": "utils.config_files",
    "profile": "profiler",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULE_BY_NAME[name]}", __name__), name)
