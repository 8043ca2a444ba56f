from pathlib import Path

import pytest
from support import write_files

from frcnn import InputError
from frcnn.utils.evaluation.detection_files import find_detection_files


def test_directory_selects_voc_files_or_its_only_json_list(caplog):
    directory = Path("results")
    write_files(directory, {"metrics.json": "{}"})
    with pytest.raises(InputError, match="contains no comp4_det_test_CLASS"):
        find_detection_files(directory)

    write_files(directory, {"bbox.json": "\ufeff\n[]"})
    assert find_detection_files(directory) == [directory / "bbox.json"]

    write_files(directory, {"coco_results.json": "[]"})
    with pytest.raises(InputError, match=r"several JSON lists \(bbox.json, coco_results.json\)"):
        find_detection_files(directory)
    assert find_detection_files(directory / "bbox.json") == [directory / "bbox.json"]

    write_files(directory, {"comp4_det_test_car.txt": ""})
    assert find_detection_files(directory) == [directory / "comp4_det_test_car.txt"]
    assert "for bbox.json, pass that file" in caplog.text
    assert "coco_results.json" not in caplog.text
