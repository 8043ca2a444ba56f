"""Builders and loaders of small datasets, for the tests of `frcnn.data`."""

import json
import zlib

import pytest
from support import make_random_image, make_voc_xml, write_files

from frcnn import EvalConfig, InputError, TrainConfig
from frcnn.data.annotation import ValidationReport
from frcnn.data.readers.discovery import index_datasets
from frcnn.data.readers.records import ReadOptions
from frcnn.data.split_loading import load_evaluation_split, load_training_splits
from frcnn.data.trained_images import TrainedImages
from frcnn.data.validation import read_annotations

VALID_XML = make_voc_xml()
VALID_XML_BOXES = [[10, 20, 50, 40]]
YOLO_LINE = "0 .5 .5 .25 .25"


def make_voc_files(prefix="", trainval="a\n", test="b\n", image_ids="ab"):
    """Return a VOC dataset for `write_files`. `trainval` and `test` are the split files; an empty one is omitted."""
    files = {f"JPEGImages/{image_id}.jpg": None for image_id in image_ids}
    files |= {f"Annotations/{image_id}.xml": VALID_XML for image_id in image_ids}
    for split, content in (("trainval", trainval), ("test", test)):
        if content:
            files[f"ImageSets/Main/{split}.txt"] = content
    return {prefix + name: content for name, content in files.items()}


def make_xml_files(*stems, xml=VALID_XML):
    """Return an image and its XML file for each relative path in `stems`. The pixels depend only on that path."""
    images = {f"{stem}.png": make_random_image(96, 64, zlib.crc32(stem.encode())) for stem in stems}
    return images | {f"{stem}.xml": xml for stem in stems}


def make_coco_json(objects, **image_fields):
    """Return COCO JSON for one image. An object is (class name, bbox) or (class name, bbox, iscrowd)."""
    class_names = sorted({name for name, *_ in objects})
    category_ids = {name: 3 + 5 * index for index, name in enumerate(class_names)}  # not contiguous, as in COCO
    image = {"id": 7, "file_name": "a.jpg", "width": 96, "height": 64} | image_fields
    categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
    annotations = [
        {"id": index, "image_id": 7, "category_id": category_ids[name], "bbox": bbox, "iscrowd": sum(is_crowd)}
        for index, (name, bbox, *is_crowd) in enumerate(objects)
    ]
    return json.dumps({"images": [image], "categories": categories, "annotations": annotations})


def read_dataset(files, **options):
    """Write `files` to the directory `dataset`, and return all its annotations, read with `options`."""
    write_files("dataset", files)
    report = ValidationReport()
    records = [
        record for dataset in index_datasets(["dataset"], report, ReadOptions(**options)) for record in dataset.records
    ]
    annotations = read_annotations(records, "headers", report)
    report.log_and_raise()
    return list(annotations.values())


def get_dataset_error(files, **options):
    """Return the message of the InputError that reading `files` raises."""
    with pytest.raises(InputError) as exception_info:
        read_dataset(files, **options)
    return str(exception_info.value)


def load_splits(files, voc_data_dir="dataset", **options):
    """Write `files` to the directory `dataset`, and return the TrainingData for `options`."""
    write_files("dataset", files)
    return load_training_splits(TrainConfig(voc_data_dir=voc_data_dir, **options))


def load_test_split(trained_images=None, voc_data_dir="dataset", **options):
    """Return the split that `eval` with `options` evaluates, for a detector with the record `trained_images`."""
    config = EvalConfig(voc_data_dir=voc_data_dir, load_path="unused", **options)
    return load_evaluation_split(config, (), "headers", trained_images or TrainedImages()).split


def get_split_stems(files, **options):
    """Write `files`, and return the sorted image stems of the training split and of the test split."""
    data = load_splits(files, **options)
    return sorted(get_image_stems(data.train)), sorted(get_image_stems(data.evaluation_splits["test"]))


def get_image_stems(split):
    return [annotation.image_path.stem for annotation in split.annotations]
