import pytest
from dataset_support import VALID_XML, get_image_stems, get_split_stems, load_splits, make_coco_json, make_xml_files
from support import make_voc_xml


def make_coco_file(file_name):
    return make_coco_json([("car", [1, 1, 9, 9])], file_name=file_name)


@pytest.mark.parametrize("training_name", ["instances_train", "annotations"])
@pytest.mark.parametrize("test_name", ["instances_test_2024", "coco_test_v2", "testSet", "instances_test (1)"])
def test_split_word_in_a_file_name(training_name, test_name):
    files = {f"{training_name}.json": make_coco_file("a.jpg"), f"{test_name}.json": make_coco_file("b.jpg")}
    assert get_split_stems(files | {"images/a.jpg": None, "images/b.jpg": None}) == (["a"], ["b"])


@pytest.mark.parametrize(
    "stems",
    [
        ("parts-train-v2/a", "parts-val-v2/b"),
        ("photos/a", "my test photos/b"),
        ("test_project/train/a", "test_project/valid/b"),
        ("train/train/a", "val/train/b"),  # The inner directory is a class.
        ("train/train/a", "train/val/b"),  # The outer directory is a class.
    ],
)
def test_split_word_in_a_directory_name(stems):
    assert get_split_stems(make_xml_files(*stems)) == (["a"], ["b"])


def test_images_with_one_stem_are_matched_by_the_split_word():
    files = {"my_train_photos/a.jpg": None, "my_val_photos/a.jpg": None}
    data = load_splits(files | {"my_train_xml/a.xml": VALID_XML, "my_val_xml/a.xml": VALID_XML})
    assert data.train.annotations[0].image_path.parent.name == "my_train_photos"
    assert data.evaluation_splits["test"].annotations[0].image_path.parent.name == "my_val_photos"


def test_image_directory_gives_the_split_if_the_annotation_path_does_not():
    files = {"images/train/a.jpg": None, "images/test/b.jpg": None, "xml/a.xml": VALID_XML, "xml/b.xml": VALID_XML}
    assert get_split_stems(files) == (["a"], ["b"])


def test_file_with_all_images_beside_the_split_files_is_not_read_twice():
    files = {
        "train.json": make_coco_file("a.jpg"),
        "val.json": make_coco_file("b.jpg"),
        "all.json": make_coco_file("b.jpg"),
    }
    assert get_split_stems(files | {"train/a.jpg": None, "val/b.jpg": None}) == (["a"], ["b"])


@pytest.mark.parametrize("class_name", ["train", "test tube"])
def test_class_directory_is_not_a_split(class_name):
    files = {}
    for name in ("bus", "car", class_name):
        files |= make_xml_files(f"{name}/{name}1", f"{name}/{name}2", xml=make_voc_xml([(name, (1, 1, 9, 9))]))
    data = load_splits(files, train_split="all", test_num=0)
    assert len(get_image_stems(data.train)) == 6
    assert data.classes == ("bus", "car", class_name)


def test_split_files_may_share_the_training_directory():
    files = {"parts_train_x.json": make_coco_file("a.jpg"), "parts_val_x.json": make_coco_file("b.jpg")}
    assert get_split_stems(files | {"train/a.jpg": None, "train/b.jpg": None}) == (["a"], ["b"])


def test_word_in_every_directory_name_is_not_a_split():
    assert load_splits(make_xml_files("blood test/a", "urine test/b")).has_hold_out


def test_standard_outer_name_takes_precedence_over_words_below_it():
    files = make_xml_files("train/test_track/a", "train/train_station/b", "test/train_station/c", "test/val_gardena/d")
    assert get_split_stems(files) == (["a", "b"], ["c", "d"])


def test_each_of_several_directories_can_be_a_split():
    files = make_xml_files("train/a", "test/b")
    assert get_split_stems(files, voc_data_dir="dataset/train,dataset/test") == (["a"], ["b"])
