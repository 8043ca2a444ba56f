"""The split of each image, from the names in the paths of its annotation file and its image file."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from .records import DatasetIndex, ImageRecord
from .split_names import find_split_word, parse_split_name, split_words

SAMPLED_RECORD_COUNT = 20

type PathParts = tuple[str, ...]


def _is_class_name(name: str, records: list[ImageRecord]) -> bool:
    """Return whether the split word in `name` belongs to a class of `records`, as in a directory `test_tubes`."""
    if parse_split_name(name):
        return False
    letters = "".join(split_words(name))
    class_names: set[str] = set()
    for record in islice(records, SAMPLED_RECORD_COUNT):
        class_names.update(record.try_read_class_names() or ())
    for class_name in class_names:
        words = split_words(class_name)
        if len(words) > 1 and find_split_word(class_name) and "".join(words) in letters:
            return True
    return False


def _find_splits(records_by_path: Mapping[PathParts, list[ImageRecord]]) -> dict[PathParts, str | None]:
    """Return the split of each key of `records_by_path`.

    If several components of a path denote a split, those count whose sibling denotes another split, as in
    `test_project/train` beside `test_project/val`. Of those, or else of all, the outermost standard name is preferred.
    """
    split_by_prefix: dict[PathParts, str] = {}
    splits_by_parent = defaultdict(set)
    for path, records in records_by_path.items():
        for depth, name in enumerate(path):
            split = find_split_word(name)
            if split and path[: depth + 1] not in split_by_prefix and not _is_class_name(name, records):
                split_by_prefix[path[: depth + 1]] = split
                splits_by_parent[path[:depth]].add(split)

    split_by_path = {}
    for path in records_by_path:
        prefixes = [path[: depth + 1] for depth in range(len(path)) if path[: depth + 1] in split_by_prefix]
        prefixes_with_siblings = [prefix for prefix in prefixes if len(splits_by_parent[prefix[:-1]]) > 1]
        selected_prefixes = sorted(
            prefixes_with_siblings or prefixes, key=lambda prefix: not parse_split_name(prefix[-1])
        )
        split_by_path[path] = split_by_prefix[selected_prefixes[0]] if selected_prefixes else None
    return split_by_path


def _assign_splits(paths: Mapping[ImageRecord, Path], root: Path) -> None:
    """Set the split of each record in `paths` from its value, a directory or annotation file below `root`."""
    root_length = len(root.parts)
    records_by_path = defaultdict(list)
    for record, path in paths.items():
        records_by_path[path.parts[root_length:]].append(record)
    for parts, split in _find_splits(records_by_path).items():
        for record in records_by_path[parts]:
            record.split = split


def assign_path_splits(dataset: DatasetIndex) -> None:
    """Set the `split` of every record of `dataset` from its annotation's path, or else from its image's."""
    records = dataset.records
    has_named_split = any(record.split for record in records)
    if dataset.has_multi_image_files:
        _assign_splits({record: record.source for record in records}, dataset.root)
    else:
        _assign_splits({record: record.source.parent for record in records}, dataset.root)
    assigned_paths = {path for record in records if record.split for path in record.image_paths}
    remaining_records = [
        record for record in records if record.image_paths and record.image_paths[0] not in assigned_paths
    ]
    _assign_splits({record: record.image_paths[0].parent for record in remaining_records}, dataset.root)
    # A word that all directories have, as in `blood_test` beside `urine_test`, does not distinguish a split.
    if not has_named_split and len({record.split for record in records}) == 1:
        for record in records:
            record.split = None
