import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_directory():
    """Return the directory of the real datasets and the reference's outputs."""
    return Path(os.environ["FRCNN_SHARED"])


@pytest.fixture(scope="session")
def reference_checkpoint(shared_directory, tmp_path_factory):
    """Yield the path of a trained checkpoint in the reference's format."""
    path = tmp_path_factory.mktemp("reference") / "fasterrcnn"
    subprocess.run([sys.executable, shared_directory / "reference/make_checkpoint.py", path], check=True)
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def result_files_directory(shared_directory, tmp_path_factory):
    """Return a directory with a published detector's result files, and VOC2007's annotations in `VOC2007`."""
    output_directory = tmp_path_factory.mktemp("unpacked")
    for path in (shared_directory / "detections").glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(output_directory, filter="data")
    return output_directory
