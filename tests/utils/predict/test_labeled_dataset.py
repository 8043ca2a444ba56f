import json
from pathlib import Path

import numpy as np
import pytest
from lxml import etree
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from support import TINY_OPTIONS, make_random_image, write_files

from frcnn import Prediction, TrainConfig, build_dataset
from frcnn.data.images import read_image
from frcnn.utils.predict.labeled_dataset import LabeledDatasetWriter

CLASS_NAMES = ("猫", "crème & <brûlée>", "unused")


def make_prediction(image, boxes=((0, 10.25, 30.5, 40), (20, 5, 64, 64)), **fields):
    height, width, _ = read_image(image).shape
    class_ids = np.arange(len(boxes)) % 2
    labels = [CLASS_NAMES[class_id] for class_id in class_ids]
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return Prediction(boxes, labels, np.ones(len(boxes)), class_ids, (width, height), image=image, **fields)


def write_dataset(format_name, predictions_by_stem):
    writer = LabeledDatasetWriter(Path("staging"), format_name, CLASS_NAMES)
    for stem, prediction in predictions_by_stem.items():
        writer.write_sample(stem, prediction)
    return writer.move_to_output_directory(Path())


@pytest.mark.parametrize("format_name", ["coco", "yolo", "voc"])
def test_train_reads_the_same_boxes_on_the_same_pixels(format_name, caplog):
    write_files(".", dict.fromkeys(["é 1.2.png", "empty.jpg", "scan.tif", "classes.png"]))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    gradient = np.indices((64, 96, 3)).sum(0).astype(np.uint8)
    Image.fromarray(gradient).save("rotated.jpg", exif=exif)
    predictions = {
        "é 1.2": make_prediction(Path("é 1.2.png")),
        "empty": make_prediction(Path("empty.jpg"), []),
        "scan": make_prediction(Path("scan.tif")),
        "classes": make_prediction(Path("classes.png")),
        "rotated": make_prediction(Path("rotated.jpg"), [(1, 60, 64, 96)]),
        "clip": make_prediction(gradient, frame=12),
    }
    directory = write_dataset(format_name, predictions)

    dataset = build_dataset(TrainConfig(**TINY_OPTIONS, voc_data_dir=directory, train_split="all", test_num=0))
    annotations = {annotation.image_path.stem: annotation for annotation in dataset.annotations}
    stems = ["é 1.2", "empty", "scan", "classes-2", "rotated", "clip_000012"]
    assert annotations.keys() == set(stems)
    for stem, prediction in zip(stems, predictions.values(), strict=True):
        annotation = annotations[stem]
        assert list(annotation.class_names) == prediction.labels
        np.testing.assert_allclose(annotation.boxes, prediction.boxes, atol=0.01)
        stored_pixels = np.asarray(Image.open(annotation.image_path), int)  # as a tool that ignores EXIF shows it
        np.testing.assert_allclose(stored_pixels, prediction.read_pixels(), atol=4)
    assert [
        record.message for record in caplog.records if record.levelname == "WARNING" and "unused" not in record.message
    ] == []


def test_files_have_the_documented_fields():
    predictions = {"a": make_prediction(make_random_image(80, 64), [(8, 16, 48, 48)])}
    coco_directory, yolo_directory, voc_directory = (
        write_dataset(name, predictions) for name in ("coco", "yolo", "voc")
    )
    assert [path.name for path in (coco_directory, voc_directory)] == ["dataset", "dataset-3"]

    coco = COCO(coco_directory / "annotations/instances_default.json")
    assert coco.imgs[1] == {"id": 1, "file_name": "a.jpg", "width": 80, "height": 64}
    assert (coco.anns[1]["bbox"], coco.cats[coco.anns[1]["category_id"]]["name"]) == ([8, 16, 40, 32], "猫")
    assert json.dumps(coco.anns[1]["segmentation"]) == "[]"

    assert (yolo_directory / "labels/a.txt").read_text() == "0 0.3500000 0.5000000 0.5000000 0.5000000\n"
    for name in ("classes.txt", "labels/classes.txt"):
        assert tuple((yolo_directory / name).read_text("utf-8").splitlines()) == CLASS_NAMES

    xml = etree.parse(voc_directory / "Annotations/a.xml")
    assert xml.xpath("filename/text() | size/*/text() | object/name/text()") == ["a.jpg", "80", "64", "3", "猫"]
    assert list(map(float, xml.xpath("object/bndbox/*/text()"))) == [9, 17, 49, 49]
