"""Discovery of the datasets in the paths of `--voc_data_dir`. Unrelated files have no effect on the result."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ...options import InputError
from ..annotation import ValidationReport
from .file_index import (
    COMMON_IMAGE_SUFFIXES,
    FILE_TYPE_DIRECTORIES,
    IMAGE_SUFFIXES,
    FileIndex,
    is_ignored_file,
    walk_files,
)
from .formats import LABEL_FORMATS, FormatSelection, get_annotated_images, select_format
from .path_splits import assign_path_splits
from .records import DatasetIndex, ImageRecord, ReadOptions, SplitRule, make_invalid_record
from .split_files import find_split_files
from .split_names import find_split_word, parse_split_name
from .yolo_metadata import YAML_SUFFIXES, find_yaml_root

_DOCUMENT_FILE_PATTERN = re.compile(r"(readme|licen[cs]e|notes).*|.*\.(md|pdf|zip|tar|gz)", re.IGNORECASE)
_SUFFIXES_AFTER_FORMAT_1 = tuple(suffix for suffix in IMAGE_SUFFIXES if suffix not in COMMON_IMAGE_SUFFIXES)


def _is_layout_directory(name: str) -> bool:
    return bool(parse_split_name(name)) or name.lower() in FILE_TYPE_DIRECTORIES


def _find_roots(directory: Path) -> list[Path]:
    """Return the VOC releases in or below `directory`, or else `directory` without an extracted archive's wrappers."""
    voc_directories = sorted([*directory.glob("VOC*/Annotations"), *directory.glob("VOCdevkit/*/Annotations")])
    if voc_directories:
        return [voc_directory.parent for voc_directory in voc_directories]
    children = [
        child
        for child in directory.iterdir()
        if not is_ignored_file(child.name) and not _DOCUMENT_FILE_PATTERN.fullmatch(child.name)
    ]
    if len(children) != 1:
        return [directory]
    (child,) = children
    if not child.is_dir() or child.is_symlink() or _is_layout_directory(child.name):
        return [directory]
    return _find_roots(child)


def _separate_listed_datasets(file_index: FileIndex) -> list[FileIndex]:
    """Return an index for each subdirectory that has its own ImageSets, and then one for all other files."""
    directories = [file.rpartition("/ImageSets/")[0] for file in file_index.files if "/ImageSets/" in file]
    directories = [
        directory
        for directory in dict.fromkeys(directories)
        if any(image.startswith(f"{directory}/") for image in file_index.images)
    ]
    if not directories or find_split_files(file_index, SplitRule.CONTENT):
        return [file_index]
    prefixes = tuple(f"{directory}/" for directory in directories)
    other_files = [file for file in file_index.files if not file.startswith(prefixes)]
    return [*map(file_index.select_subdirectory, directories), FileIndex(file_index.root, other_files)]


def _narrow_to_dataset(file_index: FileIndex, dataset: DatasetIndex) -> FileIndex:
    """Return the index of the deepest directory that contains all files of `dataset`, including its split files."""
    paths = [
        *dataset.metadata_paths,
        *(path for record in dataset.records for path in (record.source, *record.image_paths)),
    ]
    common_directory = Path(os.path.commonpath({os.path.dirname(path) for path in paths}))
    for name in common_directory.parts[len(file_index.root.parts) :]:
        if _is_layout_directory(name) or find_split_files(file_index, SplitRule.CONTENT):
            break
        file_index = file_index.select_subdirectory(name)
    return file_index


def _select_datasets(root: Path, options: ReadOptions) -> Iterator[FormatSelection]:
    """Yield each dataset below `root`, or raise InputError if there is none."""
    files = walk_files(root)
    if options.split_rule.is_format_1:
        files = (file for file in files if not file.lower().endswith(_SUFFIXES_AFTER_FORMAT_1))
    root_index = FileIndex(root, files)
    should_narrow = options.split_rule != SplitRule.FORMAT_1 and not options.yaml_path
    file_indices = _separate_listed_datasets(root_index) if should_narrow else [root_index]
    selections = [(file_index, select_format(file_index, options)) for file_index in file_indices]
    selections_with_images = [
        (index, selection) for index, selection in selections if selection and get_annotated_images(selection.dataset)
    ]
    if not any(selection for _, selection in selections):
        names = LABEL_FORMATS if options.label_format == "auto" else [options.label_format]
        expected = ", ".join(LABEL_FORMATS[name].description for name in names)
        raise InputError(
            f"{root}: it contains {len(root_index.images)} images and no annotations. Expected: {expected}"
        )
    for file_index, selection in selections_with_images or selections:
        if selection is None:
            continue
        narrow_index = _narrow_to_dataset(file_index, selection.dataset) if should_narrow else file_index
        if narrow_index is not file_index:
            dataset = LABEL_FORMATS[selection.name].index_dataset(narrow_index, options)
            selection = selection._replace(dataset=dataset or selection.dataset)
        yield selection


def _mark_duplicates(dataset: DatasetIndex) -> None:
    """Invalidate records that annotate the same image in one split, as a backup copy does: it would count twice."""
    first_records: dict[tuple[str | None, Path], ImageRecord] = {}
    for record in dataset.records:
        if len(record.image_paths) != 1:
            continue
        (image_path,) = record.image_paths
        first_record = first_records.setdefault((record.split, image_path), record)
        if first_record is not record:
            message = f"{image_path}: it is annotated twice, in {first_record.source} and {record.source}"
            raise_error = make_invalid_record(record.id, record.source, message).read_annotation
            record.read_annotation = raise_error
            first_record.read_annotation = raise_error


def _resolve_path(path: Path, options: ReadOptions) -> list[tuple[Path, ReadOptions]]:
    """Return the directories to index for `path`, a directory or a data.yaml, each with its options."""
    if path.is_dir():
        return [(root, options) for root in _find_roots(path)]
    if not path.exists():
        raise InputError(f"--voc_data_dir={path}: no such directory")
    if path.suffix.lower() not in YAML_SUFFIXES:
        raise InputError(f"--voc_data_dir={path}: it is not a directory or a data.yaml")
    return [(find_yaml_root(path, options), replace(options, label_format="yolo", yaml_path=path))]


def _describe_skipped_siblings(directory: Path) -> list[str]:
    """Return a warning for each other dataset in `directory`, if only its VOC releases are read."""
    roots = _find_roots(directory) if directory.is_dir() else []
    if not any(root.name.startswith("VOC") and root.parent == directory for root in roots):
        return []
    siblings = {path.parent for name in ("[Aa]nnotations", "labels") for path in directory.glob(f"*/{name}")}
    return [
        f"{sibling} is not read, because {directory} has VOC releases; add it to --voc_data_dir after a comma"
        for sibling in sorted(siblings - set(roots))
    ]


def _assign_root_splits(datasets: list[DatasetIndex]) -> None:
    """Give each of several `datasets` without splits the split in its directory's name, as in `ds/train,ds/test`."""
    split_words = [find_split_word(dataset.root.name) for dataset in datasets]
    if len(set(split_words)) == 1:
        return
    for dataset, split in zip(datasets, split_words, strict=True):
        if split and not dataset.has_splits:
            dataset.explicit_splits[split] = dataset.records.copy


def index_datasets(paths: Sequence[str], report: ValidationReport, options: ReadOptions) -> list[DatasetIndex]:
    """Return the index of every distinct dataset in `paths`, and add notes and warnings to `report`."""
    datasets = {}
    for path in paths:
        for root, root_options in _resolve_path(Path(path).expanduser(), options):
            for name, dataset, warnings in _select_datasets(root, root_options):
                if not options.split_rule.is_format_1:
                    assign_path_splits(dataset)
                _mark_duplicates(dataset)
                if not get_annotated_images(dataset):
                    dataset.records[0].read_annotation()  # If the file is of another format, this error is the cause.
                description = LABEL_FORMATS[name].description
                report.notes.append(f"{dataset.root}: {description} for {len(dataset.records):,} images")
                report.warnings += [*warnings, *dataset.warnings]
                datasets[dataset.root.resolve(), root_options.yaml_path] = dataset
        report.warnings += _describe_skipped_siblings(Path(path).expanduser())
    if not options.split_rule.is_format_1:
        _assign_root_splits(list(datasets.values()))
    return list(datasets.values())
