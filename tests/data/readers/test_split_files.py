import json

import pytest
from dataset_support import YOLO_LINE, get_image_stems, get_split_stems, load_splits, make_voc_files, make_xml_files

LABELME_JSON = json.dumps({"shapes": [{"label": "car", "points": [[1, 1], [9, 9]]}]})
FILES_BY_FORMAT = {
    "voc": make_xml_files("a", "b"),
    "yolo": {"classes.txt": "car", "a.png": None, "b.png": None, "a.txt": YOLO_LINE, "b.txt": YOLO_LINE},
    "labelme": {"a.png": None, "b.png": None, "a.json": LABELME_JSON, "b.json": LABELME_JSON},
}


@pytest.mark.parametrize("label_format", FILES_BY_FORMAT)
@pytest.mark.parametrize(
    "split_files",
    [
        {"train_list.txt": "b.png", "valList.txt": "a.png", "test_notes.txt": "some text"},
        {"train2017.txt": "b", "val2017.txt": "a"},
        {"splits/train.txt": "b", "splits/test.txt": "a"},
    ],
)
def test_list_with_a_split_word_defines_that_split(label_format, split_files):
    assert get_split_stems(FILES_BY_FORMAT[label_format] | split_files) == (["b"], ["a"])


def test_image_set_with_a_split_word_also_keeps_its_name():
    split_files = {"ImageSets/Main/train_v2.txt": "b", "ImageSets/Main/test_2024.txt": "a"}
    assert get_split_stems(make_voc_files(trainval="", test="") | split_files) == (["b"], ["a"])
    assert get_split_stems({}, train_split="train_v2", test_split="test_2024") == (["b"], ["a"])


def test_several_test_lists_are_not_trained_on():
    split_files = {"default": "a\nb", "test_easy": "c", "test_hard": "d"}
    files = {f"ImageSets/Main/{name}.txt": content for name, content in split_files.items()}
    data = load_splits(make_voc_files(trainval="", test="", image_ids="abcd") | files, train_split="all", test_num=0)
    assert get_image_stems(data.train) == ["a", "b"]
