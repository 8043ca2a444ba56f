import errno
import json
import os
from unittest.mock import Mock

import pytest

from frcnn import InputError
from frcnn.utils import files


@pytest.mark.parametrize(
    ("exception", "expected_type"), [(OSError(errno.ENOSPC, "No space"), InputError), (RuntimeError(), RuntimeError)]
)
def test_failed_atomic_write_preserves_the_previous_file(tmp_path, exception, expected_type):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(expected_type), files.open_atomic(path) as file:
        file.write(b"new")
        raise exception
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_replace_is_retried_after_permission_error(tmp_path, monkeypatch):
    mock_replace = Mock(side_effect=[PermissionError, PermissionError, None])
    monkeypatch.setattr(os, "replace", mock_replace)
    monkeypatch.setattr(files, "REPLACE_RETRY_COUNT", 5)
    monkeypatch.setattr(files, "REPLACE_RETRY_DELAY_SECONDS", 0)
    files.write_json(tmp_path / "file", {})
    assert mock_replace.call_count == 3


def test_json_round_trips_lone_surrogates():
    assert json.loads(files.encode_json("猫\udcff")) == "猫\udcff"


def test_concurrent_writers_do_not_mix_their_content(tmp_path):
    path = tmp_path / "file"
    with files.open_atomic(path) as first_file:
        first_file.write(b"first")
        first_file.flush()
        with files.open_atomic(path) as second_file:
            second_file.write(b"second writer")
        assert path.read_bytes() == b"second writer"
    assert path.read_bytes() == b"first"
    assert list(tmp_path.iterdir()) == [path]


def test_temporary_files_of_killed_writers_do_not_accumulate(tmp_path):
    path = tmp_path / "last[1].pt"
    foreign_path = tmp_path / "last[1].pt.partial"
    foreign_path.write_text("download")
    for _ in range(2):
        files._create_temporary_file(path)[1].close()  # A killed process releases its lock and leaves the file.
    with files.open_atomic(path):
        assert len(list(tmp_path.glob(".*.partial"))) == 1
    assert set(tmp_path.iterdir()) == {path, foreign_path}
