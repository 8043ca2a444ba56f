import pytest
from dataset_support import VALID_XML, get_image_stems, load_splits, make_voc_files, make_xml_files
from support import make_random_image, make_voc_xml

from frcnn import InputError


def test_overlap_raises_unless_both_options_name_the_same_split():
    files = make_voc_files(trainval="a\nb")
    with pytest.raises(InputError, match=r"1 image\(s\) are in both 'trainval' and 'test'.*: b\."):
        load_splits(files)
    with pytest.raises(InputError, match="in both"):
        load_splits(files, test_num=1, val_split="test")
    data = load_splits(files, train_split="trainval", test_split="trainval")
    assert get_image_stems(data.evaluation_splits["test"]) == ["a", "b"]


def test_same_id_in_two_split_directories_overlaps_only_if_content_is_equal():
    files = {"train/a.xml": VALID_XML, "test/a.xml": VALID_XML, "train/a.png": make_random_image(96, 64)}
    data = load_splits(files | {"test/a.png": make_random_image(96, 64, seed=1)})
    assert get_image_stems(data.train) == ["a"]
    with pytest.raises(InputError, match="in both"):
        load_splits(files | {"test/a.png": make_random_image(96, 64)})


def test_training_keeps_background_images_and_skips_all_difficult_images():
    files = make_voc_files(trainval="a\nc\nd", image_ids="abcd")
    files["Annotations/c.xml"] = make_voc_xml([])
    files["Annotations/d.xml"] = make_voc_xml([("car", (1, 1, 9, 9), 1)])
    assert get_image_stems(load_splits(files).train) == ["a", "c"]


def test_dataset_without_any_requested_class_raises():
    with pytest.raises(InputError, match=r"car \(2\), match none of bus"):
        load_splits(make_voc_files(), classes="bus")


@pytest.mark.parametrize("test_num", [None, 1, 0])
def test_training_copy_of_an_evaluation_image_is_skipped(test_num, caplog):
    files = make_xml_files("train/a", "train/b", "test/c", "test/d")
    data = load_splits(files | {"train/b.png": files["test/d.png"]}, test_num=test_num)
    assert get_image_stems(data.train) == ["a"]
    assert "exact copies of evaluation images: dataset/train/b.png" in caplog.text


def test_variants_in_two_given_splits_are_named(caplog):
    load_splits(make_xml_files("train/a_jpg.rf.1", "valid/a_jpg.rf.2", "valid/b_jpg.rf.3"))
    assert "1 image(s) of 'val' have augmented variants in 'train'" in caplog.text
