import pytest

from frcnn.data.readers.split_names import find_split_word

NAMES_BY_SPLIT = {
    "test": [
        "instances_test_2024",
        "coco_test_v2",
        "testSet",
        "instances_test (1)",
        "MyTestImages",
        "TEST-dev",
        "testset",
        "held_out",
        "testdev",
        "mytest",
    ],
    "val": [
        "parts_val_coco",
        "Aerial2020-DET-val",
        "minival2014",
        "Validation Images",
        "train_signals_val",
        "eval",
        "dev",
        "val_train_split",
    ],
    "train": ["train2017", "parts.train.v2", "TrainingData", "train_for_eval"],
    "trainval": ["voc_trainval", "train_val"],
    None: ["latest", "contest_entries", "interval", "constraints", "values", "trains", "annotations"],
}


@pytest.mark.parametrize("split", NAMES_BY_SPLIT)
def test_split_word_is_found_anywhere_in_a_name(split):
    names = NAMES_BY_SPLIT[split]
    assert {name: find_split_word(name) for name in names} == dict.fromkeys(names, split)
