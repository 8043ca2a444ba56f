import pytest
from dataset_support import (
    YOLO_LINE,
    get_image_stems,
    get_split_stems,
    load_splits,
    load_test_split,
    make_voc_files,
    make_xml_files,
)
from support import make_voc_xml, write_files


def test_unlisted_images_are_trained_on_unless_a_split_is_named():
    files = make_voc_files(image_ids="abcd") | {"Annotations/d.xml": make_voc_xml([("bus", (1, 1, 9, 9))])}
    data = load_splits(files)
    assert (data.train.name, get_image_stems(data.train)) == ("trainval+unlisted", ["a", "c", "d"])
    assert data.classes == ("bus", "car")
    assert get_image_stems(load_splits({}, train_split="trainval").train) == ["a"]


def test_unlisted_images_of_a_voc_release_are_skipped(caplog):
    files = make_voc_files(image_ids="abc")
    files |= dict.fromkeys(["ImageSets/Layout/trainval.txt", "ImageSets/Main/person_trainval.txt"], "a 1")
    assert get_split_stems(files) == (["a"], ["b"])
    assert "1 annotated image(s) are in no split" in caplog.text


def test_unlisted_annotation_without_an_image_is_named(caplog):
    files = make_voc_files(image_ids="abc")
    del files["JPEGImages/c.jpg"]
    assert get_split_stems(files) == (["a"], ["b"])
    assert "in no split and have no image: dataset/Annotations/c.xml" in caplog.text


@pytest.mark.parametrize(
    "files",
    [
        make_xml_files("a", "Validation_Images/b"),
        make_voc_files(trainval=""),
        make_voc_files(trainval="", test="") | {"val.txt": "b"},
    ],
)
def test_images_beside_an_evaluation_split_are_the_training_split(files):
    assert get_split_stems(files) == (["a"], ["b"])


def test_test_split_without_objects_is_evaluated_only_by_name(caplog):
    files = make_xml_files("train/a", "val/b") | make_xml_files("test/c", xml=make_voc_xml([]))
    assert get_split_stems(files) == (["a"], ["b"])
    assert "the split 'test' has no objects" in caplog.text
    assert get_image_stems(load_test_split(test_split="test")) == ["c"]


@pytest.mark.parametrize("val_path", ["images/train", "./images/train/", "list.txt"])
def test_val_split_with_the_training_images_is_replaced_by_a_hold_out(val_path, caplog):
    files = {"data.yaml": f"train: images/train\nval: {val_path}\nnames: [car]"}
    files["list.txt"] = "".join(f"./images/train/{stem}.jpg\n" for stem in "abcdef")
    for stem in "abcdef":
        files |= {f"images/train/{stem}.jpg": None, f"labels/train/{stem}.txt": YOLO_LINE}
    train_stems, test_stems = get_split_stems(files)
    assert sorted(train_stems + test_stems) == list("abcdef")
    assert "The split 'val' has the training images" in caplog.text


def test_test_split_with_the_training_images_is_evaluated_whole_by_another_detector():
    write_files("dataset", make_voc_files(trainval="a\nb", test="a\nb"))
    assert get_image_stems(load_test_split()) == ["a", "b"]


@pytest.mark.parametrize("unlisted_stem", ["raw/p2", "augmented/p2_aug1"])
def test_unlisted_original_or_variant_of_an_evaluation_image_is_skipped(unlisted_stem, caplog):
    files = make_xml_files("train/p1", "test/p2_jpg.rf.abc", unlisted_stem)
    assert get_split_stems(files) == (["p1"], ["p2_jpg.rf.abc"])
    assert f"named as evaluation images: dataset/{unlisted_stem}.xml" in caplog.text


def test_originals_beside_the_copied_splits_are_not_used_twice():
    files = make_xml_files("train/a", "test/b")
    assert get_split_stems(files | {name.partition("/")[2]: content for name, content in files.items()}) == (
        ["a"],
        ["b"],
    )


def test_further_list_beside_a_training_list_is_trained_on():
    assert get_split_stems(make_voc_files(image_ids="abc") | {"ImageSets/Main/default.txt": "c"}) == (["a", "c"], ["b"])


@pytest.mark.parametrize("stems", [("photos/1", "photos/2", "test/1"), ("train/1", "extra/2", "test/1", "test/2")])
def test_equal_names_in_separately_numbered_directories_are_distinct_images(stems):
    assert get_split_stems(make_xml_files(*stems))[0] == ["1", "2"]


def test_unlisted_image_with_the_distinct_name_of_a_test_image_is_skipped():
    assert get_split_stems(make_xml_files("train/a", "test/b", "raw/b")) == (["a"], ["b"])
