from pathlib import Path

import pytest
from dataset_support import load_splits, make_voc_files
from support import make_voc_xml

from frcnn.data.classes import VOC_CLASSES

NAME_VARIANTS = ("Car", "car ", "Traffic  light", "Жук", "жук")


def make_files_with_classes(class_names):
    objects = [(name, (1, 1, 9, 9)) for name in class_names]
    return make_voc_files() | {"Annotations/a.xml": make_voc_xml(objects)}


def test_inferred_classes_ignore_case_and_whitespace():
    assert load_splits(make_files_with_classes(NAME_VARIANTS)).classes == ("car", "Traffic light", "Жук")


def test_inferred_classes_have_voc_order():
    assert load_splits(make_files_with_classes(reversed(VOC_CLASSES))).classes == VOC_CLASSES


@pytest.mark.parametrize("option", ["жук,CAR", "names.txt"])
def test_classes_option_sets_names_and_order(option, caplog):
    Path("names.txt").write_bytes("жук\r\n\r\nCAR\r\n".encode("utf-8-sig"))
    data = load_splits(make_files_with_classes(NAME_VARIANTS), classes=option)
    assert data.classes == ("жук", "CAR")
    assert data.train.annotations[0].class_names == ("Car", "car", "Жук", "жук")
    assert "count as background: Traffic light (1)" in caplog.text
