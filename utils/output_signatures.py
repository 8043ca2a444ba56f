"""Recognition of a command's output files by name and content, for a directory that has no manifest.

Such a directory was written by an earlier release, or was copied without its hidden files.
"""

import json
import re
from functools import cache
from pathlib import Path

from PIL import Image

from ..data.readers.file_index import CONTACT_SHEET_NAME, VISUALIZATION_SUFFIX
from .drawing import encode_jpeg
from .figures import has_figure_signature

MAX_HEADER_BYTES = 2**20
EVALUATION_FIGURE_STEMS = ("pr_curves", "f1_curves", "confusion_matrix")

_HTML_PREFIX = rb'\s*<!doctype html>\s*<html lang="en">\s*<head>\s*<meta charset="utf-8">\s*<title>'
_REPORT_PATTERN = re.compile(_HTML_PREFIX + rb"Evaluation on ('|&#x27;|&#39;)")
_EXPLANATION_PATTERN = re.compile(_HTML_PREFIX + rb"Faster R-CNN, stage by stage, on ")
_DETECTIONS_PATTERN = re.compile(rb'\[\n\{"image": ".*", "boxes": \[.*\], "labels": \[.*\], "scores": \[')
_COCO_RESULTS_PATTERN = re.compile(rb'\[\n(\{"image_id": .*, "category_id": .*, "bbox": \[.*\], "score": |\]\n)')
_VOC_RESULTS_PATTERN = re.compile(rb".+ \d\.\d{9}( -?\d+\.\d{4}){4}\n|\Z")  # A class may have no detections.
_METRICS_CSV_HEADER = "class,ap,ap_area,".encode("utf-8-sig")
_REQUIRED_METRICS_KEYS = {"map", "map_area", "ap"}
_METRICS_KEYS = _REQUIRED_METRICS_KEYS | {"coco", "max_detections", "classes", "split", "images", "options", "run"}
_METRICS_KEYS |= {"f1_thresh", "precision", "recall", "f1", "proposal_recall"}
_JPEG_FRAME_MARKER = b"\xff\xc0"


def _read_header(path: Path, byte_count: int = MAX_HEADER_BYTES) -> bytes:
    with path.open("rb") as file:
        return file.read(byte_count)


@cache
def _get_jpeg_header() -> bytes:
    """Return the bytes with which every result of `encode_jpeg` starts. They include the quantization tables."""
    return encode_jpeg(Image.new("RGB", (1, 1))).partition(_JPEG_FRAME_MARKER)[0]


def _has_jpeg_signature(path: Path) -> bool:
    return _read_header(path, len(_get_jpeg_header())) == _get_jpeg_header()


def _has_metrics_signature(path: Path) -> bool:
    try:
        metrics = json.loads(_read_header(path))
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(metrics, dict) and _REQUIRED_METRICS_KEYS <= metrics.keys() <= _METRICS_KEYS


def _has_eval_signature(path: Path) -> bool:
    if path.name == "metrics.json":
        return _has_metrics_signature(path)
    if path.name == "metrics.csv":
        return _read_header(path, len(_METRICS_CSV_HEADER)) == _METRICS_CSV_HEADER
    if path.stem in EVALUATION_FIGURE_STEMS:
        return has_figure_signature(path)
    if path.name == "index.html":
        return bool(_REPORT_PATTERN.match(_read_header(path)))
    if path.name == "coco_results.json":
        pattern = _COCO_RESULTS_PATTERN
    elif path.name.startswith("comp4_det_test_") and path.suffix == ".txt":
        pattern = _VOC_RESULTS_PATTERN
    else:
        return False
    # Other detectors write these formats too, so the number format alone is insufficient.
    return bool(pattern.match(_read_header(path))) and _has_metrics_signature(path.with_name("metrics.json"))


def has_output_signature(command_name: str, path: Path) -> bool:
    """Return whether the regular file `path` has the name and the content of an output of `command_name`."""
    match command_name, path.name:
        case "eval", _:
            return _has_eval_signature(path)
        case "predict", "detections.json":
            return bool(_DETECTIONS_PATTERN.match(_read_header(path)))
        case "predict", name if name.endswith(VISUALIZATION_SUFFIX):
            return _has_jpeg_signature(path)
        case "explain", "index.html":
            return bool(_EXPLANATION_PATTERN.match(_read_header(path)))
        case "check", name if name == CONTACT_SHEET_NAME:
            return _has_jpeg_signature(path)
    return False
