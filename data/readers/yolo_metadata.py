"""The class names and split paths of a YOLO dataset: data.yaml, or a file with one class name per line."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ...options import InputError
from .file_index import FileIndex, get_basename, get_image_key, read_bytes, read_lines, read_text
from .records import ReadOptions

MAX_YAML_BYTES = 2**20
MAX_CLASS_COUNT = 100_000
YAML_SUFFIXES = (".yaml", ".yml")
SPLIT_BY_KEY = {"train": "train", "val": "val", "validation": "val", "valid": "val", "test": "test"}
# In order of precedence.
_CLASS_FILE_PATTERNS = (
    re.compile(r"classes\.txt|obj\.names|classes\.names|_darknet\.labels"),
    re.compile(r".*\.names|(.*[_-])?(class(es)?|labels?|names|categories)([_-]?(names?|list|map))?\.txt"),
)
_CLASS_KEY_PATTERN = re.compile(rb"""(^|^\xef\xbb\xbf|\r|[{,]\s*)["']?(names|nc)["']?\s*:""", re.MULTILINE)
_YAML_NULL_STRINGS = ("", "null", "~")


class YOLOMetadata(NamedTuple):
    path: Path | None  # the YAML or class file
    class_names: dict[int, str]  # by class index
    split_paths: dict[str, list[str]]  # by split: directories, or text files that list images
    base_path: str = ""  # YAML's `path`, the prefix of `split_paths`
    has_keypoints: bool = False
    class_count: int | None = None  # YAML's `nc`, if it has no `names`

    def describe_source(self) -> str:
        """Return the origin of `class_names`, for a message."""
        return self.path.name if self.path else "--classes"


def _parse_paths(path: Path, key: str, value: object) -> list[str]:
    """Return the distinct paths in `value`. Nested lists are rejected unread: YAML aliases can make them huge."""
    values: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise InputError(f"{path}: '{key}' must be a path or a list of paths, without nested lists or aliases of them")
    return [item for item in dict.fromkeys(values) if item not in _YAML_NULL_STRINGS]


def _parse_class_names(path: Path, names: object) -> dict[int, str]:
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(key.isdecimal() and isinstance(name, str) for key, name in names.items()):
        raise InputError(f"{path}: 'names' must be a list, or a mapping from class indices to names")
    return {int(index): name for index, name in names.items()}


def _parse_class_count(path: Path, value: object) -> int:
    if not (isinstance(value, str) and re.fullmatch(r"\d{1,6}", value) and 0 < int(value) <= MAX_CLASS_COUNT):
        raise InputError(f"{path}: 'nc' must be a class count from 1 to {MAX_CLASS_COUNT:,}")
    return int(value)


def _parse_config(path: Path, config: dict[str, Any], options: ReadOptions) -> YOLOMetadata:
    split_paths: dict[str, list[str]] = {}
    for key, split in SPLIT_BY_KEY.items():
        if key != split and options.split_rule.is_format_1:  # Format 1 ignored aliases such as `valid`.
            continue
        if key in config and not split_paths.get(split):
            split_paths[split] = _parse_paths(path, key, config[key])
    base_paths = _parse_paths(path, "path", config.get("path", ""))
    base_path = base_paths[0] if base_paths else ""
    metadata = YOLOMetadata(path, {}, split_paths, base_path, has_keypoints="kpt_shape" in config)
    if "names" in config:
        return metadata._replace(class_names=_parse_class_names(path, config["names"]))
    return metadata._replace(class_count=_parse_class_count(path, config["nc"]))


def _read_yaml(path: Path, options: ReadOptions) -> YOLOMetadata | None:
    """Return the metadata in the YAML file at `path`, or None if it does not describe a dataset."""
    if not _CLASS_KEY_PATTERN.search(read_bytes(path).replace(b"\0", b"")):
        return None
    try:
        # BaseLoader returns only strings, which preserves class names such as 'no' and '007'.
        documents = list(yaml.load_all(read_text(path, MAX_YAML_BYTES), yaml.BaseLoader))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: the YAML is malformed: {' '.join(str(error).split())}") from None
    for config in documents:
        if not isinstance(config, dict):
            continue
        has_names = "names" in config and (len(documents) == 1 or "train" in config)
        # A model's YAML file also has `nc`, but no `train`.
        if has_names or {"nc", "train"} <= config.keys():
            return _parse_config(path, config, options)
    return None


def read_dataset_yaml(path: Path, options: ReadOptions) -> YOLOMetadata:
    """Return the metadata in the file at `path`, which was given as --voc_data_dir."""
    metadata = _read_yaml(path, options)
    if metadata is None:
        raise InputError(f"--voc_data_dir={path}: it is not a YOLO data.yaml: it has no 'names', or 'nc' and 'train'")
    return metadata


def find_yaml_root(path: Path, options: ReadOptions) -> Path:
    """Return the directory that contains the images and annotations of the data.yaml at `path`."""
    metadata = read_dataset_yaml(path, options)
    base_path = Path(os.path.expanduser(metadata.base_path))
    # YOLOv5 resolves `path` from the parent of its `data` directory, and Ultralytics from its `datasets` directory.
    directories = [path.parent, Path(), path.absolute().parent.parent, path.parent / "datasets"]
    candidates = [*(directory / base_path for directory in directories), path.parent]
    root = next(candidate for candidate in candidates if os.path.isdir(candidate))
    if metadata.base_path and root == path.parent and _has_only_missing_splits(root, metadata):
        raise InputError(f"{path}: its path, {metadata.base_path}, does not exist, and its splits are not in {root}")
    split_paths = [root / item for items in metadata.split_paths.values() for item in items]
    existing_paths = [Path(os.path.abspath(split_path)) for split_path in split_paths if os.path.exists(split_path)]
    if all(split_path.is_relative_to(os.path.abspath(root)) for split_path in existing_paths):
        return root
    # The annotations are in `labels`, a sibling of `images`.
    parts = Path(os.path.commonpath([split_path.parent for split_path in existing_paths])).parts
    return Path(*parts[:-1]) if parts[-1] == "images" else Path(*parts)


def get_path_suffixes(path: str) -> list[str]:
    """Return the trailing subpaths of `path` that keep its split directory, longest first.

    Exported datasets contain paths from other machines, of which only a suffix exists locally.
    """
    parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    suffixes = ["/".join(parts[start:]) for start in range(len(parts))] or [""]
    # "_" is a dummy file name, so that the last component is parsed as a directory.
    split = get_image_key("/".join([*parts[-3:], "_"])).split
    return [suffix for suffix in suffixes if split is None or get_image_key(f"{suffix}/_").split]


def resolve_split_path(split_path: str, root: Path, metadata: YOLOMetadata) -> str | None:
    """Return the existing path, relative to `root`, to which `split_path` refers, or None."""
    base_directories = [""]
    if metadata.path and root in metadata.path.parent.parents:
        base_directories.append(metadata.path.parent.relative_to(root).as_posix())
    for suffix in [*get_path_suffixes(f"{metadata.base_path}/{split_path}"), *get_path_suffixes(split_path)]:
        for base_directory in base_directories:
            candidate = f"{base_directory}/{suffix}".strip("/")
            if os.path.exists(root / candidate):
                return candidate
    return None


def _read_class_file(path: Path) -> YOLOMetadata:
    lines = read_lines(path)
    while lines and not lines[-1]:
        lines.pop()
    if "" in lines:
        raise InputError(f"{path}: line {lines.index('') + 1} is blank, so the class indices are ambiguous")
    return YOLOMetadata(path, dict(enumerate(lines)), {})


def find_class_files(file_index: FileIndex) -> list[str]:
    """Return the files of class names that have the most standard file name."""
    candidates = file_index.find_by_suffix(".txt", ".names", ".labels")
    standard_pattern, other_pattern = _CLASS_FILE_PATTERNS
    if files := [file for file in candidates if standard_pattern.fullmatch(get_basename(file).lower())]:
        return files
    files = [file for file in candidates if other_pattern.fullmatch(get_basename(file).lower())]
    return [file for file in files if not file_index.find_images_by_key(get_image_key(file))]


def _select_consistent_metadata(candidates: list[YOLOMetadata]) -> YOLOMetadata | None:
    """Return the first of `candidates`, which must all define the same classes."""
    for other in candidates[1:]:
        if other.class_names != candidates[0].class_names:
            raise InputError(
                f"{candidates[0].path} and {other.path} define different classes. Remove one, or pass the YAML file "
                "or the datasets' directories separately: --voc_data_dir=FIRST,SECOND"
            )
    return candidates[0] if candidates else None


def _has_only_missing_splits(root: Path, metadata: YOLOMetadata) -> bool:
    """Return whether `metadata` has split paths, of which none exists in `root`."""
    paths = [path for split_paths in metadata.split_paths.values() for path in split_paths]
    return bool(paths) and all(resolve_split_path(path, root, metadata) is None for path in paths)


def _find_yaml_metadata(file_index: FileIndex, options: ReadOptions) -> YOLOMetadata | None:
    if options.yaml_path:
        return read_dataset_yaml(options.yaml_path, options)
    files = file_index.find_by_suffix(*YAML_SUFFIXES)
    files.sort(key=lambda file: (file != "data.yaml", file.count("/")))  # data.yaml first, then by depth
    candidates = [metadata for file in files if (metadata := _read_yaml(file_index.root / file, options))]
    # The configuration of another dataset, as in a clone of YOLOv5, refers to paths that do not exist.
    candidates = [
        metadata for metadata in candidates if not _has_only_missing_splits(file_index.root, metadata)
    ] or candidates
    return _select_consistent_metadata([metadata for metadata in candidates if metadata.class_names] or candidates)


def read_yolo_metadata(file_index: FileIndex, options: ReadOptions) -> YOLOMetadata | None:
    """Return the metadata of the dataset in `file_index`, or None if nothing names its classes.

    The class names come from a YAML file's `names`, a class file, `options.classes` or its `nc`, in that order.
    """
    metadata = _find_yaml_metadata(file_index, options)
    if metadata and metadata.class_count is None:
        return metadata
    class_metadata = _select_consistent_metadata(
        [_read_class_file(file_index.root / file) for file in find_class_files(file_index)]
    )
    if class_metadata is None and options.classes:
        class_metadata = YOLOMetadata(None, dict(enumerate(options.classes)), {})
    if metadata is None or metadata.class_count is None:
        return class_metadata
    if class_metadata and len(class_metadata.class_names) == metadata.class_count:
        return metadata._replace(class_names=class_metadata.class_names)
    return metadata._replace(class_names={index: f"class_{index}" for index in range(metadata.class_count)})
