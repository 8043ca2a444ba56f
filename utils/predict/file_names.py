"""The names of the output files that belong to one input."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ...data.readers.file_index import normalize_unicode
from ...data.urls import get_url_file_name, get_url_scheme

MAX_STEM_BYTES = 200  # With a counter and the suffix, the file name stays below the usual limit of 255 bytes.
_INVALID_CHARACTER_PATTERN = re.compile(r'[\x00-\x1f<>:"/\\|?*]')  # in a file name on Windows


def get_source_stem(source_name: str) -> str:
    """Return a valid file name without a suffix for `source_name`, a path, a URL or a camera."""
    if get_url_scheme(source_name):
        stem = _INVALID_CHARACTER_PATTERN.sub("_", Path(get_url_file_name(source_name)).stem)
    else:
        stem = Path(source_name).stem
    return os.fsencode(stem)[:MAX_STEM_BYTES].decode(errors="ignore")


class UniqueStems:
    """Numbers repeated stems, so that they are unique even on a file system that ignores case."""

    def __init__(self, reserved_stems: Iterable[str] = ()) -> None:
        """Start with `reserved_stems` in use."""
        self._used_keys = set(map(self._get_key, reserved_stems))
        self._collision_counts = Counter[str]()

    @staticmethod
    def _get_key(stem: str) -> str:
        return normalize_unicode(stem).casefold()

    def allocate_stem(self, stem: str) -> str:
        """Return `stem`, or if it is in use, the first unused of `stem-2`, `stem-3` and so on."""
        stem = stem or "unnamed"
        unique_stem = stem
        while self._get_key(unique_stem) in self._used_keys:
            self._collision_counts[stem] += 1
            unique_stem = f"{stem}-{self._collision_counts[stem] + 1}"
        self._used_keys.add(self._get_key(unique_stem))
        return unique_stem
