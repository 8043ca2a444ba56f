import json
from pathlib import Path

import pytest
from support import read_metrics, run_cli


@pytest.mark.real
def test_demo_reaches_map_threshold_and_saves_annotated_images():
    run_cli("demo")
    assert read_metrics("runs/demo")[-1]["map"] >= 0.8
    assert len(list(Path("runs/demo/pictures").glob("*.jpg"))) == 30
    records = json.loads(Path("runs/demo/pictures/detections.json").read_text())
    assert sum(len(record["boxes"]) for record in records) >= 30
