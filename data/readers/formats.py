"""The annotation formats, and the selection of one for a directory."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...options import InputError
from .coco import index_coco_dataset
from .file_index import FileIndex
from .labelme import index_labelme_dataset
from .records import DatasetIndex, ReadOptions
from .tensorflow_csv import index_csv_dataset
from .voc import index_voc_dataset
from .yolo import index_yolo_dataset

MAX_UNREAD_FRACTION = 0.1  # The limit on images that only another format annotates, relative to the selected format.


class LabelFormat(NamedTuple):
    description: str
    index_dataset: Callable[[FileIndex, ReadOptions], DatasetIndex | None]


# By value of --label_format. Of formats that annotate equally many images, the first with splits is selected.
LABEL_FORMATS = {
    "voc": LabelFormat("VOC XML", index_voc_dataset),
    "coco": LabelFormat("COCO JSON", index_coco_dataset),
    "yolo": LabelFormat("YOLO text", index_yolo_dataset),
    "labelme": LabelFormat("LabelMe JSON", index_labelme_dataset),
    "csv": LabelFormat("CSV", index_csv_dataset),
}


class FormatSelection(NamedTuple):
    name: str  # a key of `LABEL_FORMATS`
    dataset: DatasetIndex
    warnings: list[str]  # about the other formats


def get_annotated_images(dataset: DatasetIndex) -> set[Path]:
    """Return the existing images for which `dataset` has an annotation."""
    return {path for record in dataset.records if record.has_annotation_file for path in record.image_paths}


def _check_other_formats(root: Path, selected_name: str, images_by_format: dict[str, set[Path]]) -> list[str]:
    """Return a warning per format that annotates a few images that `selected_name` does not. Raise if it is many."""
    selected_images = images_by_format[selected_name]
    warnings = []
    for name, images in images_by_format.items():
        if unread_images := images - selected_images:
            summary = (
                f"{root}: {len(selected_images):,} images have {LABEL_FORMATS[selected_name].description}, and "
                f"{len(unread_images):,} have only {LABEL_FORMATS[name].description}, such as {min(unread_images)}"
            )
            if len(unread_images) > MAX_UNREAD_FRACTION * len(selected_images):
                raise InputError(
                    f"{summary}. Select one format with --label_format={selected_name} or --label_format={name}, or "
                    "pass each dataset's directory: --voc_data_dir=FIRST,SECOND"
                )
            warnings.append(f"{summary}. That format is not read; --label_format={name} selects it")
    return warnings


def select_format(file_index: FileIndex, options: ReadOptions) -> FormatSelection | None:
    """Index `file_index` in `options.label_format`, or else in the format that annotates the most images.

    Return None if it has no annotations. An error in another format's files is only a warning, unless the selected
    format annotates fewer than half of the images.
    """
    names = list(LABEL_FORMATS) if options.label_format == "auto" else [options.label_format]
    datasets = {}
    errors = []
    for name in names:
        try:
            if dataset := LABEL_FORMATS[name].index_dataset(file_index, options):
                datasets[name] = dataset
        except InputError as error:
            errors.append(error)
    images_by_format = {name: get_annotated_images(dataset) for name, dataset in datasets.items()}
    if errors and not any(images_by_format.values()):
        raise errors[0]
    if not datasets:
        return None
    if options.split_rule.is_format_1:
        name = max(datasets, key=lambda name: bool(images_by_format[name]))
        return FormatSelection(name, datasets[name], [])

    if any(images_by_format.values()):
        name = max(datasets, key=lambda name: (len(images_by_format[name]), datasets[name].has_splits))
    else:  # There are no image files, as when only result files are evaluated.
        name = max(datasets, key=lambda name: len(datasets[name].records))
    if errors and len(images_by_format[name]) < len(file_index.images) / 2:
        description = LABEL_FORMATS[name].description
        raise InputError(f"{errors[0]}. To read only the {description} there, pass --label_format={name}")
    warnings = [f"another format's file is not read: {error}" for error in errors]
    warnings += _check_other_formats(file_index.root, name, images_by_format)
    return FormatSelection(name, datasets[name], warnings)
