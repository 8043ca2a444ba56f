import pytest
from dataset_support import VALID_XML, get_image_stems, load_splits, load_test_split, make_voc_files

from frcnn import InputError


def make_unsplit_files(image_count):
    images = {f"{index}.jpg": None for index in range(image_count)}
    return images | {f"{index}.xml": VALID_XML for index in range(image_count)}


def test_cvat_default_split_is_partitioned(caplog):
    files = make_voc_files(trainval="", test="", image_ids="abcdef")
    files["ImageSets/Main/default.txt"] = "\n".join("abcde")
    files["labelmap.txt"] = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncar:1,2,3::"
    data = load_splits(files)
    assert sorted(get_image_stems(data.train) + get_image_stems(data.evaluation_splits["test"])) == list("abcdef")
    assert data.classes == ("car",)
    assert "held out" in caplog.text


@pytest.mark.parametrize("voc_data_dir", ["dataset/VOC2007,dataset/VOC2012", "dataset"])
def test_splits_of_several_datasets_are_concatenated(voc_data_dir):
    files = make_voc_files("VOC2007/") | make_voc_files("VOC2012/", trainval="c\nd", test="", image_ids="cd")
    data = load_splits(files, voc_data_dir)
    assert get_image_stems(data.train) == ["a", "c", "d"]
    assert get_image_stems(data.evaluation_splits["test"]) == ["b"]


def test_held_out_split_is_stable_when_images_are_added():
    initial_test_stems = get_image_stems(load_splits(make_unsplit_files(40)).evaluation_splits["test"])
    data = load_splits(make_unsplit_files(80))
    test_stems = get_image_stems(data.evaluation_splits["test"])
    assert set(initial_test_stems) == {stem for stem in test_stems if int(stem) < 40}
    assert 8 <= len(test_stems) <= 24
    assert len(data.train.annotations) + len(test_stems) == 80


def test_evaluation_selects_the_same_held_out_split_as_training():
    data = load_splits(make_unsplit_files(20))
    assert get_image_stems(load_test_split()) == get_image_stems(data.evaluation_splits["test"])


def test_val_split_is_held_out_from_trainval():
    trainval_stems = get_image_stems(load_splits(make_unsplit_files(20)).train)
    data = load_splits({}, val_split="val")
    assert sorted(get_image_stems(data.train) + get_image_stems(data.evaluation_splits["val"])) == sorted(
        trainval_stems
    )


def test_unknown_split_error_suggests_closest_name():
    with pytest.raises(InputError, match=r"--test_split: there is no split 'tset'.*did you mean test"):
        load_splits(make_voc_files(), test_split="tset")
