import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import write_files

from frcnn import Prediction
from frcnn.utils.writers.base import select_visible_detections
from frcnn.utils.writers.snapshot import SNAPSHOT_FILE_NAME, read_snapshot


def test_a_run_without_a_dashboard_keeps_its_last_images(run_directory):
    snapshot = read_snapshot(run_directory)
    assert all("at step 12: " in caption for caption in snapshot.captions)
    assert Image.open(io.BytesIO(snapshot.pred_jpeg.tobytes())).format == "JPEG"
    assert len(snapshot.roi_label_pairs) == 12 * 16  # steps * RoIs per step


@pytest.mark.parametrize("length", [0, 100, -30])
def test_truncated_snapshot_is_ignored(run_directory, length):
    write_files(".", {SNAPSHOT_FILE_NAME: (run_directory / SNAPSHOT_FILE_NAME).read_bytes()[:length]})
    assert read_snapshot(Path()) is None


@pytest.mark.parametrize(
    ("scores", "object_count", "expected_count"), [([0.3, 0.2, 0.1], 2, 2), ([0.9, 0.8, 0.1], 1, 2), ([], 1, 0)]
)
def test_low_scores_are_visible_up_to_the_object_count(scores, object_count, expected_count):
    count = len(scores)
    prediction = Prediction(np.zeros((count, 4)), ["a"] * count, np.array(scores), np.zeros(count, int))
    assert select_visible_detections(prediction, object_count).scores.tolist() == scores[:expected_count]
