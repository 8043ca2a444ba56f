import pytest
from box_tables import BoxRow, make_box_table

from frcnn.utils.evaluation.boxes import concatenate_tables, find_best_overlaps


@pytest.mark.parametrize(("same_class", "expected_iou", "expected_index"), [(True, 0.5, 2), (False, 1, 1)])
def test_best_overlap_uses_inclusive_pixels_and_lowest_tied_index(same_class, expected_iou, expected_index):
    box = (0, 0, 9, 9)
    half_box = (0, 0, 9, 4)
    gt_table = make_box_table([BoxRow(1, 0, box), BoxRow(0, 1, box), BoxRow(0, 0, half_box), BoxRow(0, 0, half_box)])
    detections = make_box_table([BoxRow(0, 0, box), BoxRow(2, 0, box)])
    ious, gt_indices = find_best_overlaps(detections, gt_table, same_class)
    assert ious.tolist() == [expected_iou, 0]
    assert gt_indices.tolist() == [expected_index, 0]


def test_concatenating_no_tables_returns_empty_columns():
    assert [column.shape for column in concatenate_tables([])] == [(0,), (0,), (0, 4), *[(0,)] * 4]
