"""The splits of a YOLO dataset: the directories and image lists that data.yaml names, or top-level split files."""

import posixpath
from functools import partial
from pathlib import Path

from ...options import InputError
from .file_index import FileIndex, get_dirname, get_image_key, normalize_path_text, normalize_unicode, read_lines
from .records import DatasetIndex, ImageRecord, SplitRule, make_invalid_record
from .split_files import find_split_files
from .yolo_metadata import YOLOMetadata, get_path_suffixes, resolve_split_path

type RecordsByImage = dict[str, ImageRecord | None]  # by relative path; None for a skipped image


def _read_image_list(root: Path, file: str, records_by_image: RecordsByImage) -> list[ImageRecord | None]:
    """Return the records of the images that `file` lists. As in Ultralytics, `./` is the directory of `file`."""
    path = root / file
    records_by_image = {normalize_unicode(image): record for image, record in records_by_image.items()}
    for listed_image, record in list(records_by_image.items()):  # A list may also have ids, as in VOC.
        records_by_image.setdefault(get_image_key(listed_image).id, record)
    records = []
    for line in map(normalize_path_text, filter(None, read_lines(path))):
        candidates = get_path_suffixes(line)
        sibling_path = posixpath.normpath(posixpath.join(normalize_unicode(get_dirname(file)), line))
        candidates.insert(0 if line.startswith(".") else len(candidates), sibling_path)
        image = next((candidate for candidate in candidates if candidate in records_by_image), None)
        if image:
            records.append(records_by_image[image])
        else:
            records.append(make_invalid_record(line, path, f"{path}: it lists {line!r}, but there is no such image"))
    return records


def _read_split(
    split_paths: list[str], root: Path, metadata: YOLOMetadata, records_by_image: RecordsByImage
) -> list[ImageRecord]:
    """Return the records of the images in `split_paths`, which are directories or text files that list images."""
    records = []
    for split_path in split_paths:
        relative_path = resolve_split_path(split_path, root, metadata)
        if relative_path is None:
            raise InputError(f"{metadata.path}: it refers to {split_path}, which is not in {root}")
        if (root / relative_path).is_dir():
            prefix = f"{relative_path}/" if relative_path else ""
            records += [record for image, record in records_by_image.items() if image.startswith(prefix)]
        else:
            records += _read_image_list(root, relative_path, records_by_image)
    return list(dict.fromkeys(filter(None, records)))


def add_yolo_splits(
    dataset: DatasetIndex,
    file_index: FileIndex,
    metadata: YOLOMetadata,
    records_by_image: RecordsByImage,
    rule: SplitRule,
) -> None:
    """Add to `dataset` the splits that `metadata` defines, or if it defines none, the split files under `rule`."""
    root = dataset.root
    paths_by_split = metadata.split_paths or {
        split: [file] for split, file in find_split_files(file_index, rule, use_image_sets=False).items()
    }
    for split, split_paths in paths_by_split.items():
        if not split_paths:
            continue
        if split != "train" and all(resolve_split_path(path, root, metadata) is None for path in split_paths):
            dataset.warnings.append(f"{metadata.path}: its {split} split, {split_paths[0]}, does not exist")
        else:
            dataset.explicit_splits[split] = partial(_read_split, split_paths, root, metadata, records_by_image)
    dataset.trains_on_unlisted = not metadata.split_paths.get("train")  # Ultralytics trains on `train` alone.
