import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image
from support import write_files

from frcnn import InputError
from frcnn.utils import outputs
from frcnn.utils.drawing import encode_jpeg
from frcnn.utils.outputs import open_output


def commit_files(files, out="out", command_name="predict", input_paths=()):
    with open_output(command_name, out, list(files), input_paths) as output:
        write_files(output.staging_directory, files)
        output.commit()
    return output.directory


def read_visible_files(directory="out"):
    return {path.name: path.read_text() for path in Path(directory).iterdir() if not path.name.startswith(".")}


@pytest.mark.parametrize(
    ("command_name", "base"), [("predict", "predictions"), ("explain", "explained"), ("check", "checked")]
)
def test_default_directory_is_numbered(command_name, base):
    write_files(".", {f"{base}-2": "a file", f"{base}-3/a": "foreign", f"{base}-4/other": "foreign"})
    directories = [commit_files({"a": str(index)}, None, command_name) for index in range(3)]
    assert directories == [Path(base), Path(f"{base}-4"), Path(f"{base}-5")]
    assert [(directory / "a").read_text() for directory in directories] == ["0", "1", "2"]


def test_concurrent_commands_do_not_share_a_directory(monkeypatch):
    monkeypatch.setattr("frcnn.utils.files.LOCK_TIMEOUT_SECONDS", 0)
    with open_output("predict", None, ["a"]) as output:
        assert output.directory == Path("predictions")
        assert commit_files({"a": ""}, None) == Path("predictions-2")
        with pytest.raises(InputError, match="--out=predictions: another predict is writing"):
            commit_files({"a": ""}, "predictions")
    assert commit_files({"a": ""}, None) == Path("predictions")  # The first command committed nothing.


def test_only_the_unmodified_files_of_the_same_command_are_replaced():
    commit_files({"replaced": "1", "stale": "1", "edited": "1"})
    commit_files({"page": "explain"}, command_name="explain")
    write_files("out", {"edited": "2", "notes": "foreign"})
    commit_files({"replaced": "3"})
    expected = {"replaced": "3", "edited": "2", "notes": "foreign", "page": "explain"}
    assert read_visible_files() == expected
    for name in ("edited", "notes", "page"):
        with pytest.raises(InputError, match=f"--out=out: predict would overwrite out.{name}, which it did not write"):
            commit_files({name: "4"})
    assert read_visible_files() == expected


def test_input_is_kept_until_it_is_no_longer_an_input():
    commit_files({"a": "1"})
    with pytest.raises(InputError, match="which is its input"):
        commit_files({"a": "2"}, input_paths=["out/../out/a"])
    commit_files({"b": "2"}, input_paths=["out/a"])
    assert read_visible_files() == {"a": "1", "b": "2"}
    commit_files({"b": "3"})
    assert read_visible_files() == {"b": "3"}


def test_foreign_file_created_during_the_computation_is_not_overwritten():
    with pytest.raises(InputError, match="The new output is in"), open_output("predict", "out", ["a"]) as output:
        write_files(output.staging_directory, {"a": "new"})
        write_files("out", {"a": "foreign"})
        output.commit()
    assert read_visible_files() == {"a": "foreign"}
    assert read_visible_files(output.staging_directory) == {"a": "new"}


def test_directory_is_reusable_after_a_kill_at_any_rename(monkeypatch):
    original_replace = os.replace
    for kill_index in range(4):  # Two versions of the manifest, and two files.
        commit_files({"a": "old", "stale": "old"})
        counter = itertools.count()

        def replace_until_killed(*paths, counter=counter, kill_index=kill_index):
            if next(counter) == kill_index:
                raise SystemExit
            original_replace(*paths)

        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(os, "replace", replace_until_killed)
            commit_files({"a": "killed", "b": "killed"})
        commit_files({"c": "new"})
        assert read_visible_files() == {"c": "new"}
        assert not Path("out/.frcnn-predict.staging").exists()


def test_manifest_and_symbolic_links_cannot_refer_to_files_outside_the_directory(tmp_path):
    write_files(".", {"outside": "text", "out/subdirectory/file": "text"})
    Path("out/link").symlink_to("../outside")
    checksum = outputs._compute_checksum(Path("outside"))
    names = ["../outside", str(tmp_path / "outside"), "subdirectory/file", "link"]
    write_files("out", {".frcnn-predict.manifest": json.dumps({"files": [[name, checksum] for name in names]})})
    with pytest.raises(InputError, match="would overwrite"):
        commit_files({"link": "new"})
    commit_files({"a": "new"})
    assert [Path("out", name).read_text() for name in names] == ["text"] * 4


@pytest.mark.parametrize("manifest", [None, "", "[]", '{"files": [[1, 2]]}', '{"files": ["abc"]}'])
def test_files_of_release_0_5_are_recognized_without_a_valid_manifest(manifest):
    html_prefix = '<!doctype html><html lang="en"><head><meta charset="utf-8"><title>'
    own_files = {
        "index.html": html_prefix + "Evaluation on &#x27;test&#x27;</title>",
        "metrics.json": '{"map": 0.5, "map_area": 0.5, "ap": {"cat": 0.5}}',
        "comp4_det_test_cat.txt": "a b 0.250000000 1.0000 2.0000 10.5000 11.0000\n",
        "comp4_det_test_stale.txt": "",
    }
    foreign_files = {"comp4_det_test_dog.txt": "a 0.25 1 2 10.5 11\n"}
    write_files("out", own_files | foreign_files | ({} if manifest is None else {".frcnn-eval.manifest": manifest}))
    commit_files({"index.html": "new"}, command_name="eval")
    assert read_visible_files() == {"index.html": "new"} | foreign_files


def test_contact_sheet_is_recognized_by_its_encoding():
    write_files("out", {"contact_sheet.jpg": encode_jpeg(Image.new("RGB", (16, 8)))})
    commit_files({"contact_sheet.jpg": "new"}, command_name="check")
    shutil.rmtree("out")
    write_files("out", {"contact_sheet.jpg": None})
    with pytest.raises(InputError, match=r"contact_sheet\.jpg"):
        commit_files({"contact_sheet.jpg": "new"}, command_name="check")
