from pathlib import Path

import numpy as np
import pytest
from box_tables import BoxRow, make_box_table

from frcnn import InputError
from frcnn.utils.evaluation.result_files import find_result_files, read_results, write_results


def test_result_files_round_trip_with_one_based_coordinates(tmp_path):
    image_ids = ["a b", "c"]
    class_names = ["a/b", "猫"]
    expected = make_box_table([BoxRow(1, 0, (0, 1, 9.5, 10), 0.25), BoxRow(0, 1, (2, 3, 4, 5), 0.5)])
    write_results(tmp_path, expected, image_ids, class_names)
    assert (tmp_path / "comp4_det_test_a%2Fb.txt").read_text() == "c 0.250000000 1.0000 2.0000 10.5000 11.0000\n"
    np.testing.assert_equal(read_results(find_result_files(tmp_path.iterdir()), image_ids, class_names, ()), expected)


def test_excluded_images_and_other_classes_are_skipped(tmp_path):
    (tmp_path / "comp4_det_test_car.txt").write_text("excluded 0.9 1 1 9 9\na.jpg 0.5 1 1 9 9\n")
    (tmp_path / "comp4_det_test_dog.txt").write_text("invalid")
    assert read_results(find_result_files(tmp_path.iterdir()), ["a"], ["car"], {"excluded"}).scores.tolist() == [0.5]


def test_duplicate_result_files_raise():
    with pytest.raises(InputError, match="both contain"):
        find_result_files([Path("comp3_det_val_Car.txt"), Path("comp4_det_test_car.txt")])
