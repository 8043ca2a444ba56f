"""The inputs of a detector: files, directories, glob patterns, URLs and cameras."""

import glob
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..data.readers.file_index import (
    IMAGE_SUFFIXES,
    VISUALIZATION_SUFFIX,
    is_ignored_file,
    warn_of_unreadable_directory,
)
from ..data.readers.records import format_names
from ..data.urls import HTTP_SCHEMES, STREAM_SCHEMES, download_image, get_url_file_name, get_url_scheme, redact_url
from ..data.video_sources import ANNOTATED_VIDEO_SUFFIX, CAMERA_PREFIXES, VIDEO_SUFFIXES, VideoSource
from ..options import InputError
from .outputs import DATASET_DIRECTORY_NAME, HIDDEN_NAME_PREFIX

logger = logging.getLogger(__name__)

# In a directory, a .ts file is more often TypeScript than video.
SEARCHED_SUFFIXES = tuple(suffix for suffix in (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES) if suffix != ".ts")


def _list_directory(root: Path) -> tuple[list[Path], list[Path]]:
    """Return the files below `root`, and the subdirectories that are not searched. Each directory is visited once."""
    file_paths = []
    ignored_directories = []
    visited_directories = set()
    for directory, subdirectories, names in os.walk(root, onerror=warn_of_unreadable_directory, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(real_path)
        file_paths += [Path(directory, name) for name in sorted(names) if not name.startswith(HIDDEN_NAME_PREFIX)]
        candidates = sorted(name for name in subdirectories if not name.startswith(HIDDEN_NAME_PREFIX))
        ignored_directories += [Path(directory, name) for name in candidates if is_ignored_file(name)]
        subdirectories[:] = [name for name in candidates if not is_ignored_file(name)]
    return file_paths, ignored_directories


def _is_saved_copy(path: Path, origin: str) -> bool:
    """Return whether `path` is an image of `--save_labels`, in a dataset directory that `origin` does not name."""
    dataset_directory = path.parent.parent
    if not dataset_directory.name.startswith(DATASET_DIRECTORY_NAME) or dataset_directory.name in Path(origin).parts:
        return False
    return dataset_directory.with_name(f"{HIDDEN_NAME_PREFIX}predict.manifest").exists()


def _select_media_files(file_paths: Sequence[Path], ignored_paths: list[Path], origin: str) -> list[Path]:
    """Return the images and videos among `file_paths`, and log all other files and `ignored_paths`.

    `origin` is the directory or the pattern that they are from.
    """
    media_paths = []
    other_suffix_counts = Counter[str]()
    visualization_count = 0
    for path in file_paths:
        if not path.name.lower().endswith(SEARCHED_SUFFIXES):
            other_suffix_counts[path.suffix.lower() or "no suffix"] += 1
        elif path.name.endswith((VISUALIZATION_SUFFIX, ANNOTATED_VIDEO_SUFFIX)) or _is_saved_copy(path, origin):
            visualization_count += 1
        elif is_ignored_file(path.name):
            ignored_paths.append(path)
        else:
            media_paths.append(path)

    if ignored_paths:
        logger.warning(
            f"skipped {len(ignored_paths):,} hidden, metadata or mask path(s): {format_names(ignored_paths)}. "
            "To include one, pass it as an argument"
        )
    if visualization_count:
        logger.info(f"{origin}: skipped {visualization_count:,} earlier visualization(s) or copies of `predict`")
    if other_suffix_counts:
        counts = [f"{suffix} ({count:,})" for suffix, count in other_suffix_counts.most_common()]
        logger.info(f"{origin}: skipped the files without an image or video suffix: {', '.join(counts)}")
    if not media_paths:
        raise InputError(f"{origin}: it contains no images or videos ({' '.join(SEARCHED_SUFFIXES)})")
    return media_paths


def _search_pattern(pattern: str) -> list[Path]:
    """Return the images and videos that match the glob `pattern`, or are below a directory that does."""
    file_paths: list[Path] = []
    ignored_paths: list[Path] = []
    for path in map(Path, sorted(glob.glob(pattern, recursive=True))):
        new_files, new_ignored_paths = _list_directory(path) if path.is_dir() else ([path], [])
        file_paths += new_files
        ignored_paths += new_ignored_paths
    if not file_paths:
        raise InputError(f"{pattern}: no such file or directory, and as a pattern it matches no file")
    return _select_media_files(list(dict.fromkeys(file_paths)), list(dict.fromkeys(ignored_paths)), pattern)


def _classify_url(url: str, scheme: str) -> str | VideoSource:
    """Return `url` as a video if its `scheme` or suffix shows that it is one. Else only its server can tell."""
    if scheme not in (*HTTP_SCHEMES, *STREAM_SCHEMES):
        expected_schemes = ", ".join([*HTTP_SCHEMES, *STREAM_SCHEMES])
        raise InputError(f"{redact_url(url)}: its scheme is not supported; expected one of {expected_schemes}")
    url = scheme + url[len(scheme) :]
    if scheme in STREAM_SCHEMES or get_url_file_name(url).lower().endswith((*VIDEO_SUFFIXES, ".m3u8")):
        return VideoSource(redact_url(url), url)
    return url


def is_search_input(text: str) -> bool:
    """Return whether `text` is a directory or a glob pattern. The name of an existing file is never a pattern."""
    path = os.path.expanduser(text)
    has_wildcard = "*" in text or "?" in text  # Brackets alone are more often part of a missing file's name.
    return not get_url_scheme(text) and (os.path.isdir(path) or (has_wildcard and not os.path.exists(path)))


def find_sources(text: str) -> list[str | VideoSource]:
    """Return the inputs that `text` names. A string in the result is an image file, or an HTTP URL of any content."""
    if scheme := get_url_scheme(text):
        return [_classify_url(text, scheme)]
    path = Path(text).expanduser()
    if is_search_input(text):
        paths = _select_media_files(*_list_directory(path), str(path)) if path.is_dir() else _search_pattern(str(path))
    elif (text.isdecimal() or text.startswith(CAMERA_PREFIXES)) and not path.is_file():
        return [VideoSource.from_camera(text)]
    elif path.exists():
        paths = [path]
    else:
        raise InputError(f"{path}: no such file or directory")
    return [VideoSource(str(path), path) if path.suffix.lower() in VIDEO_SUFFIXES else str(path) for path in paths]


def _fetch_url(url: str) -> Any:
    """Return the image at `url`, the video that it is, or the error of its download."""
    try:
        return download_image(url) or VideoSource(redact_url(url), url)
    except InputError as error:
        return error


def expand_sources(inputs: Iterable[Any]) -> Iterator[Any]:
    """Yield the images and videos that `inputs` name, or an `InputError` for one that cannot be found or downloaded.

    An input that is not text, a path or a camera index is yielded unchanged.
    """
    for item in inputs:
        if not isinstance(item, str | os.PathLike) and type(item) is not int:
            yield item
            continue
        try:
            sources = find_sources(os.fsdecode(item) if isinstance(item, os.PathLike) else str(item))
        except InputError as error:
            yield error
            continue
        for source in sources:
            yield _fetch_url(source) if isinstance(source, str) and get_url_scheme(source) else source
