"""torchvision's published COCO detectors, which `--load_path=coco` and `--load_path=coco_v2` download."""

import hashlib
import logging
from http.client import HTTPException
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ...data.download import describe_download_error
from ...options import InputError

logger = logging.getLogger(__name__)

WEIGHTS_ENUM_NAMES = {"coco": "FasterRCNN_ResNet50_FPN_Weights", "coco_v2": "FasterRCNN_ResNet50_FPN_V2_Weights"}


def _get_weights(alias: str) -> Any:
    """Return torchvision's description of the weights for `alias`, a key of `WEIGHTS_ENUM_NAMES`."""
    return getattr(import_module("torchvision.models.detection"), WEIGHTS_ENUM_NAMES[alias]).COCO_V1


def _get_hash_prefix(url: str) -> str:
    """Return the first digits of the SHA-256 of the file at `url`, whose name ends with them."""
    return Path(url).stem.rpartition("-")[2]


def get_coco_categories() -> list[str]:
    """Return the names of the detectors' 91 outputs, from the background."""
    return _get_weights("coco").meta["categories"]


def is_published_v1_file(path: Path) -> bool:
    """Return whether `path` has the content of the file that `--load_path=coco` downloads."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return digest.startswith(_get_hash_prefix(_get_weights("coco").url))


def download_coco_weights(alias: str) -> Path:
    """Return the path of the weights for `alias` in torchvision's cache, after downloading them if they are missing."""
    url = _get_weights(alias).url
    path = Path(torch.hub.get_dir(), "checkpoints", Path(url).name)
    if path.is_file():
        return path
    logger.info(f"Downloading torchvision's COCO detector from {url}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), _get_hash_prefix(url))
    except (OSError, HTTPException, RuntimeError) as error:  # A wrong hash is a RuntimeError.
        raise InputError(
            f"--load_path={alias}: the weights could not be downloaded: {describe_download_error(error)}.\n"
            f"Download {url} and pass the file as --load_path."
        ) from None
    return path
