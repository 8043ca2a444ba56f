import os
from pathlib import Path

import pytest
from support import write_files

from frcnn import InputError
from frcnn.utils.sources import find_sources


def test_directory_without_images_raises(tmp_path):
    with pytest.raises(InputError, match="contains no images"):
        find_sources(str(tmp_path))


def test_every_skipped_file_is_reported(caplog):
    names = ["a.jpg", "b/c.PNG", ".d.jpg", ".cache/e.jpg", "a.boxes.jpg", "f.xyz", "g.XYZ", "h", ".frcnn-predict.lock"]
    write_files("in", dict.fromkeys(names, ""))
    assert list(map(Path, find_sources("in"))) == [Path("in/a.jpg"), Path("in/b/c.PNG")]
    for fragment in ("2 hidden", ".d.jpg", ".cache", "1 earlier visualization", ".xyz (2), no suffix (1)"):
        assert fragment in caplog.text
    assert ".lock" not in caplog.text


def test_unreadable_directory_is_reported(monkeypatch, caplog):
    write_files("in", {"a.jpg": "", "private/b.jpg": ""})
    original_scandir = os.scandir

    def scan_directory(path):
        if Path(path).name == "private":
            raise PermissionError(13, "Permission denied", path)
        return original_scandir(path)

    monkeypatch.setattr(os, "scandir", scan_directory)
    assert len(find_sources("in")) == 1
    assert "private: Permission denied" in caplog.text
