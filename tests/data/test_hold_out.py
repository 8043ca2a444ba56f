import shutil
from itertools import batched
from pathlib import Path

import pytest
from dataset_support import VALID_XML, load_splits, make_xml_files
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write_files

from frcnn import InputError, TrainConfig
from frcnn.data.split_loading import load_training_splits

MONDAY_FILES = make_xml_files(*(f"monday/{index}" for index in range(16)))
UNRELATED_FILES = {
    "runs/a/config.json": "{}",
    "photos/test_photo.png": None,
    "test/test_model.py": "",
    "notes/train.txt": "text",
    "monday/contact_sheet.jpg": None,
    "monday/project.xml": "<project/>",
    "log.json": "{}\n{}",
    "deploy.yaml": "a: 1\n---\nb: 2",
}


def get_held_out_flags(root):
    """Return whether each image below `root` is held out, by its path."""
    data = load_training_splits(TrainConfig(voc_data_dir=root))
    held_out_flags = {annotation.image_path: False for annotation in data.train.annotations}
    held_out_flags |= {annotation.image_path: True for annotation in data.evaluation_splits["test"].annotations}
    return {path.relative_to(root).as_posix(): is_held_out for path, is_held_out in held_out_flags.items()}


def add_copy(files, stem, copy_stem):
    return files | {f"{copy_stem}.png": files[f"{stem}.png"], f"{copy_stem}.xml": VALID_XML}


@settings(max_examples=12)
@given(
    unrelated_names=st.sets(st.sampled_from(sorted(UNRELATED_FILES))),
    added_stems=st.sets(st.from_regex(r"(monday/x|tuesday/|x/y/)[0-9]{1,2}(_flip)?", fullmatch=True), max_size=4),
    copy_stem=st.sampled_from(["0 - Copy", "backup/0", "monday/zz"]),
    new_root=st.sampled_from(["renamed", "a/test/b", "train"]),
)
def test_other_files_and_a_new_root_do_not_change_the_hold_out(unrelated_names, added_stems, copy_stem, new_root):
    for directory in Path().iterdir():
        shutil.rmtree(directory)
    expected = get_held_out_flags(write_files("dataset", MONDAY_FILES))
    added_files = make_xml_files(*added_stems) | {name: UNRELATED_FILES[name] for name in unrelated_names}
    write_files("dataset", add_copy(MONDAY_FILES, "monday/0", copy_stem) | added_files)
    Path(new_root).parent.mkdir(parents=True, exist_ok=True)
    Path("dataset").rename(new_root)
    actual = get_held_out_flags(new_root)
    assert {name: actual[name] for name in expected} == expected
    assert actual[f"{copy_stem}.png"] == expected["monday/0.png"]
    assert len(actual) == len(expected) + len(added_stems) + 1


@pytest.mark.parametrize("suffix", ["_jpg.rf.{}abc", "_png_jpg.rf.abc_jpg.rf.{}f", "_aug{}", "-rot{}0"])
@pytest.mark.parametrize("has_originals", [False, True])
def test_variants_of_a_source_image_are_in_one_split(suffix, has_originals):
    suffixes = [suffix.format(index) for index in range(3)] + [""] * has_originals
    stems = [f"train/photo{index}{variant}" for index in range(10) for variant in suffixes]
    held_out_flags = get_held_out_flags(
        write_files("dataset", add_copy(make_xml_files(*stems), stems[0], "train/other"))
    )
    flags_by_source = [
        {held_out_flags[f"train/photo{index}{variant}.png"] for variant in suffixes} for index in range(10)
    ]
    assert sorted(set(map(tuple, flags_by_source))) == [(False,), (True,)]
    assert held_out_flags["train/other.png"] == held_out_flags[f"{stems[0]}.png"]


def test_added_variants_follow_their_original():
    expected = get_held_out_flags(write_files("dataset", MONDAY_FILES))
    actual = get_held_out_flags(
        write_files("dataset", make_xml_files(*(f"monday/{index}_flip" for index in range(16))))
    )
    assert actual == expected | {name.replace(".", "_flip."): is_held_out for name, is_held_out in expected.items()}


def test_single_source_image_cannot_be_partitioned():
    with pytest.raises(InputError, match=r"too few distinct source images.*--test_num=0"):
        load_splits(add_copy(make_xml_files("a"), "a", "b"))


def test_original_in_another_directory_is_in_the_split_of_its_variants():
    stems = [stem for index in range(12) for stem in (f"raw/p{index}", f"export/p{index}_jpg.rf.abc")]
    data = load_splits(make_xml_files(*stems))
    held_out_ids = {annotation.id for annotation in data.evaluation_splits["test"].annotations}
    assert held_out_ids
    assert all((raw in held_out_ids) == (variant in held_out_ids) for raw, variant in batched(stems, 2))
