import base64
import json

import pytest
from dataset_support import get_image_stems, load_splits, load_test_split, make_voc_files, make_xml_files
from hypothesis import given
from hypothesis import strategies as st
from support import make_voc_xml, write_files

from frcnn import InputError, TrainConfig
from frcnn.data.readers.records import SplitRule
from frcnn.data.split_loading import load_training_splits
from frcnn.data.trained_images import TrainedImages

UNSPLIT_FILES = make_xml_files(*map(str, range(20)))


@given(
    st.sampled_from(SplitRule),
    st.frozensets(st.tuples(st.integers(0, 2**62), st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1))),
)
def test_record_round_trips_through_json_at_16_bytes_per_image(rule, entries):
    content = TrainedImages(rule, entries).to_json()
    assert TrainedImages.from_json(content) == TrainedImages(rule, entries)
    assert len(base64.b64decode(json.loads(content)["images"])) == 16 * len(entries)


def test_corrupt_record_is_an_input_error():
    with pytest.raises(InputError, match="record of its training images is corrupt"):
        TrainedImages.from_json('{"images": "AAAA"}')


def test_default_split_of_only_training_images_is_an_error():
    trained_images = load_splits(UNSPLIT_FILES, train_split="all", test_num=0).trained_images
    with pytest.raises(InputError, match=r"trained on (\d+) of the \1 images in 'test'.*--include_trained"):
        load_test_split(trained_images)
    for options in ({"include_trained": True}, {"test_split": "test"}):
        split = load_test_split(trained_images, **options)
        assert split.name == f"test (with {len(split.annotations)} training images)"


def test_renamed_training_image_is_not_evaluated_in_another_dataset(caplog):
    files = make_xml_files("train/a", "test/b")
    trained_images = load_splits(files).trained_images
    write_files("other", make_xml_files("test/c", "test/d") | {"test/d.png": files["train/a.png"]})
    assert get_image_stems(load_test_split(trained_images, "other")) == ["c"]
    assert "not evaluated without --include_trained: d" in caplog.text
    assert get_image_stems(load_test_split(trained_images, "other", include_trained=True)) == ["c", "d"]


def test_edited_training_images_are_recognized_by_name():
    data = load_splits(UNSPLIT_FILES)
    write_files("dataset", {name: 255 - pixels for name, pixels in UNSPLIT_FILES.items() if name.endswith(".png")})
    split = load_test_split(data.trained_images, test_split="all")
    assert get_image_stems(split) == get_image_stems(data.evaluation_splits["test"])


def test_fine_tuning_inherits_the_record_and_does_not_evaluate_its_images():
    previous = load_splits(make_voc_files(trainval="a\nb", test="c", image_ids="abc")).trained_images
    write_files("dataset", {"ImageSets/Main/trainval.txt": "a", "ImageSets/Main/test.txt": "b\nc"})
    data = load_training_splits(TrainConfig(voc_data_dir="dataset"), previous, ("car",))
    assert get_image_stems(data.evaluation_splits["test"]) == ["c"]
    assert data.trained_images == previous


def test_other_dataset_with_the_same_names_is_evaluated():
    trained_images = load_splits(UNSPLIT_FILES).trained_images
    files = {name: 255 - pixels for name, pixels in UNSPLIT_FILES.items() if name.endswith(".png")}
    write_files("other", files | {f"{index}.xml": make_voc_xml([("car", (1, 1, 30, 30))]) for index in range(20)})
    assert len(load_test_split(trained_images, "other", test_split="all").annotations) == 20
