from box_tables import BoxRow, evaluate_rows

from frcnn.utils.evaluation.errors import DetectionType, analyze_errors


def test_errors_are_classified_at_the_best_f1_threshold():
    gt_rows = [BoxRow(0, 0, (100 * index, 0, 100 * index + 50, 50)) for index in range(9)]
    true_positives = [row._replace(score=0.9 if index < 2 else 0.4) for index, row in enumerate(gt_rows[:7])]
    false_positives = [
        BoxRow(0, 0, (0, 0, 50, 49), 0.8),  # duplicate
        BoxRow(0, 1, (700, 0, 750, 50), 0.8),  # wrong class
        BoxRow(0, 0, (830, 0, 880, 50), 0.8),  # localization
        BoxRow(1, 0, (0, 0, 50, 50), 0.8),  # background
        BoxRow(1, 1, (0, 0, 50, 50), 0.1),  # below the threshold
    ]
    metrics, _, matches, gt_table = evaluate_rows(true_positives + false_positives, gt_rows, ["a", "b"])

    analysis = analyze_errors(matches, gt_table, 2, metrics.f1_thresh)

    assert metrics.f1_thresh == 0.399
    assert metrics.curve.thresholds.tolist() == [0.9, 0.8, 0.4, 0.1]
    assert metrics.curve.f1.tolist() == [4 / 11, 4 / 15, 14 / 20, 14 / 21]
    assert analysis.type_counts.tolist() == [[7, 0, 1, 1, 1], [0, 1, 0, 0, 0]]
    assert analysis.detection_types[analysis.detections.scores == 0.8].tolist() == [
        DetectionType.DUPLICATE,
        DetectionType.LOCALIZATION,
        DetectionType.BACKGROUND,
        DetectionType.WRONG_CLASS,
    ]
    assert analysis.false_negatives.boxes[:, 0].tolist() == [700, 800]
    assert analysis.confusion_matrix.tolist() == [[7, 1, 2], [0, 0, 0], [1, 0, 0], [1, 0, 0], [1, 0, 0]]
    assert analysis.count_errors_per_image().tolist() == [5, 1]
