"""Classification of a detector's errors at one score threshold."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from .boxes import BoxTable, find_best_overlaps
from .voc import IOU_THRESH, MatchResult

MIN_LOCALIZATION_IOU = 0.1


class DetectionType(IntEnum):
    """A true positive, or one of the four types of false positive."""

    TRUE_POSITIVE = 0
    WRONG_CLASS = 1  # IoU of at least IOU_THRESH with an object of another class
    LOCALIZATION = 2  # correct class, with an IoU in [MIN_LOCALIZATION_IOU, IOU_THRESH)
    DUPLICATE = 3  # matches an object that a higher-scoring detection has matched
    BACKGROUND = 4  # any other false positive


# The confusion matrix has a row for each of these after the classes' rows.
UNMATCHED_TYPES = (DetectionType.LOCALIZATION, DetectionType.DUPLICATE, DetectionType.BACKGROUND)


@dataclass(frozen=True)
class ErrorAnalysis:
    """The errors among the K detections above a score threshold, for C classes."""

    detections: BoxTable  # K rows, excluding ignored detections
    detection_types: np.ndarray  # (K,) `DetectionType` values
    false_negatives: BoxTable  # ground-truth boxes that are not difficult and have no true positive
    type_counts: np.ndarray  # (C, 5) detections by predicted class and `DetectionType`
    confusion_matrix: np.ndarray  # (C + 3, C + 1) ground truth by prediction; the last column counts `false_negatives`

    def count_errors_per_image(self) -> np.ndarray:
        """Return the number of false positives and false negatives by image index, up to the last image with any."""
        false_positives = self.detections.select(self.detection_types != DetectionType.TRUE_POSITIVE)
        return np.bincount(np.concatenate([false_positives.image_indices, self.false_negatives.image_indices]))


def analyze_errors(matches: MatchResult, gt_table: BoxTable, class_count: int, score_thresh: float) -> ErrorAnalysis:
    """Classify the errors among the detections of `matches` whose score exceeds `score_thresh`."""
    keep_mask = ~matches.is_ignored & (matches.detections.scores > score_thresh)
    detections = matches.detections.select(keep_mask)
    is_true_positive = matches.is_true_positive[keep_mask]
    same_class_ious = matches.ious[keep_mask]
    any_class_ious, any_class_gt_indices = find_best_overlaps(detections, gt_table, same_class=False)
    conditions = {  # The first condition that holds determines the type.
        DetectionType.TRUE_POSITIVE: is_true_positive,
        DetectionType.DUPLICATE: same_class_ious >= IOU_THRESH,
        DetectionType.WRONG_CLASS: any_class_ious >= IOU_THRESH,
        DetectionType.LOCALIZATION: same_class_ious >= MIN_LOCALIZATION_IOU,
    }
    detection_types = np.select(list(conditions.values()), list(conditions), default=DetectionType.BACKGROUND)
    type_counts = np.zeros((class_count, len(DetectionType)), int)
    np.add.at(type_counts, (detections.labels, detection_types), 1)

    is_false_negative = ~gt_table.difficult
    is_false_negative[matches.gt_indices[keep_mask][is_true_positive]] = False
    false_negatives = gt_table.select(is_false_negative)

    is_wrong_class = detection_types == DetectionType.WRONG_CLASS
    confusion_matrix = np.zeros((class_count + len(UNMATCHED_TYPES), class_count + 1), int)
    confusion_matrix[:class_count, :class_count] = np.diag(type_counts[:, DetectionType.TRUE_POSITIVE])
    confused_gt_labels = gt_table.labels[any_class_gt_indices[is_wrong_class]]
    np.add.at(confusion_matrix, (confused_gt_labels, detections.labels[is_wrong_class]), 1)
    confusion_matrix[class_count:, :class_count] = type_counts[:, UNMATCHED_TYPES].T
    confusion_matrix[:class_count, class_count] = np.bincount(false_negatives.labels, minlength=class_count)
    return ErrorAnalysis(detections, detection_types, false_negatives, type_counts, confusion_matrix)
