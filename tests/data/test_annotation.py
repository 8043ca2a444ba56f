import hashlib
from pathlib import Path

import numpy as np

from frcnn.data.annotation import Annotation, Split


def test_fingerprint_matches_the_format_stored_in_checkpoints():
    annotation = Annotation(
        id="a",
        source=Path("a.xml"),
        image_path=Path("a.jpg"),
        size=(96, 64),
        apply_exif_orientation=True,
        digest=123,
        boxes=np.array([[10, 20, 50, 40.5]]),
        class_names=("car",),
        difficult=np.array([False]),
        is_crowd=np.array([False]),
        areas=np.array([np.nan]),
    )
    expected = hashlib.sha256(b"('a', 123, ('car',), [[10.0, 20.0, 50.0, 40.5]], [False])").hexdigest()
    assert Split("train", [annotation]).compute_fingerprint() == expected
