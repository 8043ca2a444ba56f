"""Evaluation of detections against ground truth: VOC and COCO metrics, error analysis and result files."""
