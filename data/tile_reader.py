"""Reading the training samples of `--tile_size`, without decoding a large image again for each of its tiles."""

import logging
import os
import shutil
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ..config import SizeConfig
from .annotation import Annotation
from .samples import InputImage, prepare_image, prepare_tile, read_pixels

logger = logging.getLogger(__name__)

MIN_FREE_BYTES = 4 * 2**30  # The cache leaves this much of its disk free.


class _ArrayCache:
    """Arrays in an unnamed temporary file, which the system deletes however the process ends. It is not thread-safe."""

    def __init__(self) -> None:
        self.process_id = os.getpid()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets_by_key: dict[object, int] = {}
        self._is_full = False

    def read_array(self, key: object) -> np.ndarray | None:
        if key not in self._offsets_by_key:
            return None
        self._file.seek(self._offsets_by_key[key])
        return np.load(self._file)

    def write_array(self, key: object, array: np.ndarray) -> None:
        if self._is_full or key in self._offsets_by_key:
            return
        if shutil.disk_usage(tempfile.gettempdir()).free < MIN_FREE_BYTES + array.nbytes:
            self._is_full = True
            logger.warning(
                f"{tempfile.gettempdir()} has no space for further tiles, so each of them decodes its whole image. "
                "For faster steps, set TMPDIR to a directory on a larger disk"
            )
            return
        self._offsets_by_key[key] = self._file.seek(0, os.SEEK_END)
        np.save(self._file, np.ascontiguousarray(array))
        self._file.flush()  # A forked process would write the buffered bytes again.


class TileReader:
    """Stores all tiles of each decoded image. It is thread-safe, and decodes one image at a time to bound memory."""

    def __init__(self, views: Sequence[Annotation], config: SizeConfig) -> None:
        """Prepare to read `views`, a result of `select_training_views`, with the options of `config`."""
        self.views = views
        self.config = config
        self._tiles_by_path: dict[Path | None, list[Annotation]] = defaultdict(list)
        for view in views:
            if view.window:
                self._tiles_by_path[view.image_path].append(view)
        self._cache: _ArrayCache | None = None
        self._whole_images: dict[object, InputImage] = {}  # without their pixels, which are in the cache
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["TileReader"], tuple[Sequence[Annotation], SizeConfig]]:
        """Give a DataLoader's spawned worker process a reader with its own lock and cache."""
        return TileReader, (self.views, self.config)

    def _decode_image(self, view: Annotation, cache: _ArrayCache) -> np.ndarray:
        """Return the whole image of `view`, and write all of its tiles to `cache`."""
        pixels = read_pixels(view, self.config.contrast)
        for tile in self._tiles_by_path[view.image_path]:
            assert tile.window is not None
            cache.write_array(tile, tile.window.crop_pixels(pixels))
        return pixels

    def _read_whole_image(self, view: Annotation, scale_factor: float, cache: _ArrayCache) -> InputImage:
        key = view, scale_factor
        if (pixels := cache.read_array(key)) is not None:
            return self._whole_images[key]._replace(pixels=torch.from_numpy(pixels))
        image = prepare_image(self._decode_image(view, cache), self.config, scale_factor)
        cache.write_array(key, image.pixels.numpy())
        self._whole_images[key] = image._replace(pixels=torch.empty(0))
        return image

    def read_view(self, index: int, scale_factor: float) -> InputImage:
        """Return the view at `index` as the model's input, at `scale_factor` times its usual size."""
        view = self.views[index]
        with self._lock:
            if self._cache is None or self._cache.process_id != os.getpid():  # A fork shares the file's position.
                self._cache = _ArrayCache()
            if view.window is None:
                return self._read_whole_image(view, scale_factor, self._cache)
            pixels = self._cache.read_array(view)
            if pixels is None:
                pixels = view.window.crop_pixels(self._decode_image(view, self._cache)).copy()
        return prepare_tile(pixels, scale_factor)
