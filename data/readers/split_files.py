"""Text files that list the images of a split, such as ImageSets/Main/test.txt or train.txt."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...options import InputError
from .file_index import (
    IMAGE_SUFFIXES,
    FileIndex,
    ImageKey,
    get_basename,
    get_dirname,
    get_image_key,
    normalize_path_text,
    read_lines,
)
from .records import DatasetIndex, ImageRecord, SplitRule, make_invalid_record
from .split_names import find_split_word, is_per_class_split, parse_split_name

_IMAGE_SETS_PATTERN = re.compile(r"imagesets/(?:main/)?([^/]+)\.txt")
_OTHER_LIST_PATTERN = re.compile(r"(?:[^/]+/)?([^/]+)\.txt", re.IGNORECASE)


def _get_listed_names(line: str) -> list[str]:
    """Return the names that `line` of a split file may denote, most specific first."""
    line = normalize_path_text(line)
    # VOC's per-class lists have a second column, which does not affect membership in the split.
    first_column = re.sub(r"\s+(-1|0|1)$", "", line)
    if first_column.lower().endswith((*IMAGE_SUFFIXES, ".xml", ".json")):
        return [line, first_column, get_image_key(first_column).id, Path(first_column).stem]
    return [line, first_column]


def read_split_file(path: Path, records_by_name: Mapping[str, list[ImageRecord]]) -> list[ImageRecord]:
    """Return the records that `path` lists, with one image id or file name per line."""
    records = []
    for line in filter(None, read_lines(path)):
        matches = next((records_by_name[name] for name in _get_listed_names(line) if name in records_by_name), [])
        if len(matches) == 1:
            records.append(matches[0])
        else:
            cause = "several annotation files" if matches else "no annotation file"
            records.append(make_invalid_record(line, path, f"{path}: it lists {line!r}, which matches {cause}"))
    return list(dict.fromkeys(records))


def _is_image_list(file_index: FileIndex, file: str) -> bool:
    """Return whether the first line of `file` names an image."""
    with suppress(InputError):
        for line in filter(None, read_lines(file_index.root / file)):
            return bool(file_index.find_matching_images(ImageKey(None, get_basename(_get_listed_names(line)[-1]))))
    return False


def _find_image_sets(file_index: FileIndex) -> dict[str, str]:
    """Return the lists in ImageSets, by their standard split name or else their own."""
    split_files = {}
    for file in file_index.find_by_suffix(".txt"):
        if match := _IMAGE_SETS_PATTERN.fullmatch(file.lower()):
            stem = match[1]
            # Numbered lists such as train1 and train2 keep their names, so that they stay distinct.
            split = None if stem[-1].isdigit() else parse_split_name(stem)
            split_files[split or stem] = file
    return split_files


def _find_other_lists(file_index: FileIndex, rule: SplitRule) -> dict[str, str]:
    """Return the lists at the top level or in a subdirectory without images, by standard name or else their own."""
    split_files = {}
    image_directories = {image.partition("/")[0] for image in file_index.images}
    for file in file_index.find_by_suffix(".txt"):
        match = _OTHER_LIST_PATTERN.fullmatch(file)
        # If there is an image with the same stem, the file is its YOLO annotation.
        if not match or not find_split_word(match[1]) or file_index.find_images_by_key(get_image_key(file)):
            continue
        stem = match[1]
        if "/" not in file and stem.isalpha() and (split := parse_split_name(stem)):
            split_files[split] = file
        elif not rule.is_format_1 and get_dirname(file) not in image_directories and _is_image_list(file_index, file):
            split_files.setdefault(stem.lower(), file)
    return split_files


def find_split_files(file_index: FileIndex, rule: SplitRule, use_image_sets: bool = True) -> dict[str, str]:
    """Return the split files of `file_index` by name. If only one has a split's word, it also has that name.

    Args:
        file_index: the dataset.
        rule: format 1 recognizes only standard names.
        use_image_sets: whether VOC's ImageSets directory applies. It takes precedence over other lists.
    """
    split_files = (_find_image_sets(file_index) if use_image_sets else {}) or _find_other_lists(file_index, rule)
    if rule.is_format_1:
        return split_files
    files_by_split = defaultdict(list)
    for name, file in split_files.items():
        if not is_per_class_split(name, split_files) and (split := find_split_word(Path(file).stem)):
            files_by_split[split].append(file)
    return {split: files[0] for split, files in files_by_split.items() if len(files) == 1} | split_files


def add_listed_splits(dataset: DatasetIndex, file_index: FileIndex, rule: SplitRule) -> None:
    """Add to `dataset` the split files of `file_index`, unless its paths give splits or `rule` is that of format 1."""
    if rule.is_format_1 or dataset.has_splits:
        return
    records_by_id = defaultdict(list)
    for record in dataset.records:
        records_by_id[record.id].append(record)
    for split, file in find_split_files(file_index, rule).items():
        dataset.explicit_splits[split] = partial(read_split_file, dataset.root / file, records_by_id)
