"""The detections.json of `predict` as the input of `eval`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from support import make_random_image, make_voc_xml, write_files

from frcnn import EvalConfig, InputError, evaluate

BOX = [10, 20, 50, 40]  # the object of `make_voc_xml`


@pytest.fixture(autouse=True)
def _write_dataset(_isolate_test):
    for name in ("test/x/a", "test/y/a", "train/a"):
        pixels = make_random_image(96, 64, seed=sum(name.encode()))
        write_files("dataset", {f"{name}.png": pixels, f"{name}.xml": make_voc_xml()})


def make_record(image, box=BOX, score=0.3):
    return {"image": image, "boxes": [box], "labels": ["Car"], "scores": [score]}


def compute_recall(*records, voc_data_dir="dataset"):
    Path("detections.json").write_text(json.dumps(records))
    return evaluate(EvalConfig(detections=".", voc_data_dir=voc_data_dir)).classes["car"].max_recall


def test_images_are_matched_by_file_by_copy_or_by_path_suffix(caplog):
    shutil.copy("dataset/test/y/a.png", "a.png")
    assert compute_recall(make_record("dataset/test/x/a.png"), make_record("a.png")) == 1
    assert compute_recall(make_record("C:\\moved\\x\\a.png"), make_record("/moved/y/a.png")) == 1
    assert "warning" not in caplog.text.lower()


def test_image_of_another_split_with_the_same_name_is_not_matched(caplog):
    assert compute_recall(make_record("dataset/test/x/a.png", score=0.8), make_record("dataset/train/a.png")) == 0.5
    assert "lacks 1 image(s) of the split, first 'y/a'" in caplog.text
    assert "run `predict` with --score_thresh=0.05" in caplog.text


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([make_record("b.png")], "record 1: image 'b.png' is not in the split"),
        ([make_record("dataset/train/a.png")], "none of its 1 image"),
        ([make_record("moved/a.png")], "matches both"),
        ([make_record("x/a.png"), make_record("moved/x/a.png")], "record 2: .* both match the image 'x/a'"),
        ([make_record("x/a.png") | {"scores": []}], "it has 1 boxes, 1 labels and 0 scores"),
        ([make_record("x/a.png") | {"labels": [1]}], "expected a class name"),
        ([make_record("x/a.png", [9, 1, 1, 9])], "non-negative width and height"),
        ([make_record(None)], "expected a path"),
    ],
)
def test_invalid_records_are_an_error(records, message):
    with pytest.raises(InputError, match=message):
        compute_recall(*records)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_are_mapped_to_an_annotation_that_ignores_the_exif_orientation(orientation):
    pixels = np.zeros((64, 96), np.uint8)
    pixels[5:15, 10:30] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    write_files("rotated", {"test/a.xml": make_voc_xml([("car", (11, 6, 31, 16))])})
    Image.fromarray(pixels).save("rotated/test/a.png", exif=exif)
    with Image.open("rotated/test/a.png") as image:
        oriented_box = ImageOps.exif_transpose(image).getbbox()
    assert compute_recall(make_record("rotated/test/a.png", oriented_box), voc_data_dir="rotated") == 1
