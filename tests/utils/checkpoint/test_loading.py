"""The errors for files that are not valid checkpoints."""

import os
from pathlib import Path

import pytest
import torch
from support import load_checkpoint_dict

from frcnn import Detector, InputError

EXPECTED_MESSAGES = {
    "partial": "truncated",
    "empty": "truncated",
    "text": "not a checkpoint",
    "code": "never run",
    "newer_format": "upgrade",
    "wrong_class_count": r"head.loc.bias has shape \(12,\), expected \(8,\)",
    "missing_keys": "incomplete",
    "other_model": "not a checkpoint of frcnn",
    "nonexistent": "no such file",
}


class MkdirOnUnpickle:
    def __reduce__(self):
        return os.mkdir, ("marker",)


@pytest.mark.parametrize("file_name", EXPECTED_MESSAGES)
def test_invalid_file_raises_and_executes_no_code(run_directory, file_name):
    checkpoint_bytes = (run_directory / "last.pt").read_bytes()
    content = load_checkpoint_dict(run_directory / "model.pt")
    Path("partial").write_bytes(checkpoint_bytes[: len(checkpoint_bytes) // 2])
    Path("empty").touch()
    Path("text").write_text("hello")
    torch.save({"format": 1, "x": MkdirOnUnpickle()}, "code")
    torch.save(content | {"format": 3}, "newer_format")
    torch.save(content | {"classes": ["one"]}, "wrong_class_count")
    torch.save({"format": 1}, "missing_keys")
    torch.save({"conv.weight": torch.ones(1)}, "other_model")
    with pytest.raises(InputError, match=f"^{file_name}: .*{EXPECTED_MESSAGES[file_name]}"):
        Detector.load(file_name)
    assert not Path("marker").exists()
