import pytest
from dataset_support import load_splits, make_voc_files

from frcnn import InputError


def test_all_errors_are_raised_together():
    files = make_voc_files(trainval="a\nmissing") | {"Annotations/a.xml": "<truncated", "JPEGImages/b.jpg": "text"}
    with pytest.raises(InputError) as exception_info:
        load_splits(files)
    for fragment in ("3 errors", "trainval.txt: it lists 'missing'", "a.xml", "b.jpg"):
        assert fragment in str(exception_info.value)


def test_val_and_test_split_must_differ():
    with pytest.raises(InputError, match="--val_split and --test_split name the same split"):
        load_splits(make_voc_files(), val_split="test", test_split="test")
