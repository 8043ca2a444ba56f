"""Evaluation: inference over a split, then its metrics. Another detector's result files can replace the inference."""

import logging
from collections import ChainMap
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .config import EvalConfig
from .data.annotation import Annotation, Split
from .data.classes import parse_classes_option
from .data.progress import make_progress_bar
from .data.split_loading import load_evaluation_split
from .detector import Detector
from .model.faster_rcnn import FasterRCNN
from .options import InputError
from .utils.console import log_to_console
from .utils.distributed import DistributedContext, init_distributed
from .utils.evaluation.boxes import (
    BoxTable,
    concatenate_tables,
    find_best_overlaps,
    make_detection_table,
    make_gt_table,
)
from .utils.evaluation.coco_ids import COCOIdMapping
from .utils.evaluation.coco_results import COCO_RESULTS_FILE_NAME, write_coco_results
from .utils.evaluation.detection_files import find_detection_files, read_detections
from .utils.evaluation.metrics import DetectionMetrics
from .utils.evaluation.output import REPORT_FILE_NAME, SUMMARY_FILE_NAMES, Evaluation, write_evaluation
from .utils.evaluation.result_files import get_result_file_name, write_results
from .utils.evaluation.trained_images_file import read_trained_images, write_trained_images
from .utils.evaluation.voc import match_detections
from .utils.outputs import StagedOutput, open_output
from .utils.scoped_state import preserve_config
from .utils.training.run_splits import resolve_trained_images

logger = logging.getLogger(__name__)


class InferenceResult(NamedTuple):
    """A detector's output on a split."""

    detections: BoxTable
    proposal_ious: np.ndarray | None = None  # for each row of `make_gt_table`, its highest IoU with a proposal


class _EvaluationData(NamedTuple):
    inference: InferenceResult
    split: Split
    class_names: Sequence[str]  # the labels of the detections index these
    output: StagedOutput | None


def _compute_proposal_ious(proposals: np.ndarray, annotation: Annotation, class_names: Sequence[str]) -> np.ndarray:
    """Return, for each object of `class_names` in `annotation`, its highest IoU with one of `proposals` (R, 4)."""
    zeros = np.zeros(len(proposals), int)
    proposal_table = make_detection_table(zeros, zeros, proposals, zeros)
    ious, _ = find_best_overlaps(make_gt_table([annotation], class_names), proposal_table, same_class=False)
    return ious


def run_inference(
    detector: Detector,
    split: Split,
    context: DistributedContext,
    worker_count: int | None,
    stop_signals: Sequence[int] = (),
) -> InferenceResult | None:
    """Return the detections on all images of a split, or None if a signal interrupted the inference.

    Args:
        detector: runs the inference.
        split: supplies the images.
        context: its processes divide the images, and each receives all detections.
        worker_count: threads that decode images, or None for the default.
        stop_signals: the inference stops when this list becomes non-empty.
    """
    local_indices = range(context.rank, len(split.annotations), context.world_size)
    annotations = [split.annotations[index] for index in local_indices]
    tables = []
    proposal_ious = {}  # by image index
    error = None
    with closing(detector.stream(annotations, workers=worker_count)) as results:
        progress_bar = make_progress_bar(results, f"Evaluating {split.name}", len(annotations))
        for image_index, result in zip(local_indices, progress_bar, strict=True):
            if isinstance(result, InputError):
                error = result  # It is raised after the all-gather, so that no other rank waits forever.
                break
            if stop_signals:
                break
            image_indices = np.full(len(result.scores), image_index)
            tables.append(make_detection_table(image_indices, result.class_ids, result.boxes, result.scores))
            if result.proposals is not None:
                annotation = split.annotations[image_index]
                proposal_ious[image_index] = _compute_proposal_ious(result.proposals, annotation, detector.classes)

    per_rank_results = context.all_gather((concatenate_tables(tables), proposal_ious, len(tables), error))
    rank_tables, rank_proposal_ious, image_counts, errors = zip(*per_rank_results, strict=True)
    if first_error := next(filter(None, errors), None):
        raise first_error
    if sum(image_counts) < len(split.annotations):
        return None
    detections = concatenate_tables(rank_tables)
    detections = detections.select(detections.image_indices.argsort(kind="stable"))
    sorted_ious = [ious for _, ious in sorted(ChainMap(*rank_proposal_ious).items())]
    return InferenceResult(detections, np.concatenate(sorted_ious) if sorted_ious else None)


def _add_coco_metrics(
    metrics: DetectionMetrics, detections: BoxTable, gt: BoxTable, split: Split, max_detections: int
) -> DetectionMetrics:
    """Return `metrics` with COCO's, which include `max_detections` detections per image and class."""
    from .utils.evaluation.coco import compute_coco_metrics  # It is slow to import.

    class_count = len(metrics.classes)
    objects = gt.select(~gt.difficult)
    keys, object_counts = np.unique(objects.image_indices * class_count + objects.labels, return_counts=True)
    dense_image_indices = keys[object_counts > max_detections] // class_count
    if dense_image_count := len(np.unique(dense_image_indices)):
        logger.warning(
            f"{dense_image_count:,} image(s) have more objects of one class (up to {object_counts.max():,}) than "
            f"--max_detections={max_detections}, which limits the recall of the COCO metrics; raise it"
        )
    # pycocotools orders detections with equal scores by image id.
    image_ranks = np.array(COCOIdMapping(split.annotations).get_image_ranks())
    detections, gt = (table._replace(image_indices=image_ranks[table.image_indices]) for table in (detections, gt))
    summary, class_aps = compute_coco_metrics(detections, gt, len(image_ranks), class_count, max_detections)
    coco_by_class = dict(zip(metrics.classes, class_aps, strict=True))
    return replace(metrics, coco=summary, coco_by_class=coco_by_class, max_detections=max_detections)


def compute_metrics(
    inference: InferenceResult,
    split: Split,
    class_names: Sequence[str],
    metric: str = "voc",
    max_detections: int = EvalConfig.max_detections,
    f1_thresh: float | None = None,
) -> Evaluation:
    """Match detections to the ground truth, and return the metrics with those matches.

    Args:
        inference: the output for all images in `split`.
        split: supplies the ground truth.
        class_names: the detections' labels are indices into these.
        metric: "coco" adds COCO's metrics to VOC's.
        max_detections: the number of detections per image and class that COCO's metrics include.
        f1_thresh: the score threshold of precision, recall and F1, or None for the one with the highest F1.
    """
    gt = make_gt_table(split.annotations, class_names)
    matches = match_detections(inference.detections, gt)
    metrics = DetectionMetrics.from_matches(matches, gt, class_names, f1_thresh, inference.proposal_ious)
    if metric == "coco":
        metrics = _add_coco_metrics(metrics, inference.detections, gt, split, max_detections)
    return Evaluation(metrics, split, matches, gt)


def _check_proposal_count(detector: Detector, split: Split) -> None:
    """Warn if an image of `split` has more objects than `detector` has proposals."""
    config = detector.predictor.config
    if config.tile_size:  # Each tile has its own proposals.
        return
    object_counts = np.array([(~annotation.difficult).sum() for annotation in split.annotations])
    if dense_image_count := (object_counts > config.test_post_nms).sum():
        logger.warning(
            f"{dense_image_count:,} image(s) have more objects (up to {object_counts.max():,}) than the "
            f"--test_post_nms={config.test_post_nms} proposals, which limits the recall; raise it"
        )


def _open_output(
    config: EvalConfig,
    result_file_names: Sequence[str],
    input_paths: Sequence[Path],
    context: DistributedContext,
    stack: ExitStack,
) -> StagedOutput | None:
    """Return the output in `config.out`, open until `stack` closes. It is None without `config.out` and on other ranks.

    An `InputError` is raised on every rank.
    """
    output = None

    def open_on_main_process() -> None:
        nonlocal output
        file_names = [*SUMMARY_FILE_NAMES, *result_file_names]
        output = stack.enter_context(open_output("eval", config.out, file_names, input_paths))

    if config.out:
        context.run_on_main_process(open_on_main_process)
    return output


def _run_detector(
    config: EvalConfig, model: FasterRCNN | None, context: DistributedContext, stack: ExitStack
) -> _EvaluationData:
    """Run the detector of `config` on its split, and stage the result files. The output is open on `stack`."""
    detector = Detector.from_config(config, model)
    score_thresh = detector.predictor.config.score_thresh
    if config.f1_thresh is not None and config.f1_thresh < score_thresh:
        raise InputError(f"--f1_thresh={config.f1_thresh:g} is below --score_thresh={score_thresh:g}; lower that too")
    class_names = detector.classes
    result_file_names = [COCO_RESULTS_FILE_NAME, *map(get_result_file_name, class_names)]
    output = _open_output(config, result_file_names, [], context, stack)
    trained_images = resolve_trained_images(detector.predictor.trained_images, str(config.load_path), config)
    split, _ = load_evaluation_split(config, class_names, "headers", trained_images)
    _check_proposal_count(detector, split)
    inference = run_inference(detector, split, context, config.test_num_workers)
    assert inference is not None
    if output:
        image_ids = [annotation.id for annotation in split.annotations]
        write_results(output.staging_directory, inference.detections, image_ids, class_names)
        write_coco_results(output.staging_directory, inference.detections, split.annotations, class_names)
        write_trained_images(output.staging_directory, "eval", trained_images)
    return _EvaluationData(inference, split, class_names, output)


def _load_detections(config: EvalConfig, context: DistributedContext, stack: ExitStack) -> _EvaluationData:
    """Read `config.detections` and the split, and stage them as COCO results. The output is open on `stack`."""
    input_paths = find_detection_files(Path(str(config.detections)).expanduser())
    # A converted copy beside the input could overwrite it, or make the directory ambiguous as --detections.
    should_convert = not config.out or input_paths[0].parent.resolve() != Path(config.out).expanduser().resolve()
    output = _open_output(config, [COCO_RESULTS_FILE_NAME] if should_convert else [], input_paths, context, stack)
    class_names: Sequence[str] = parse_classes_option(config.classes)
    trained_images = read_trained_images(input_paths[0])
    split, excluded_ids = load_evaluation_split(config, class_names, "annotations", trained_images)
    detections, class_names = read_detections(input_paths, split, excluded_ids, class_names, config.voc_data_dir)
    if output and should_convert:
        write_coco_results(output.staging_directory, detections, split.annotations, class_names)
        write_trained_images(output.staging_directory, "eval", trained_images)
    elif output and input_paths[0].name in (earlier_names := output.find_earlier_files()):
        # All result files of the earlier output contain the detections that are evaluated, so none is stale.
        output.keep_files(output.directory / name for name in earlier_names if name not in SUMMARY_FILE_NAMES)
    return _EvaluationData(InferenceResult(detections), split, class_names, output)


@log_to_console()
def evaluate(config: EvalConfig, model: FasterRCNN | None = None) -> DetectionMetrics:
    """Evaluate a detector, as `python train.py eval` does.

    Args:
        config: the command's options.
        model: for a checkpoint of a modified model, a model with the same modifications. It receives the weights.

    Returns:
        The metrics: `map`, `map_area`, `ap` by class name, and the others of `DetectionMetrics`.
    """
    if config.detections and model is not None:
        raise InputError(f"model= has no effect with --detections={config.detections}, which evaluates result files")
    with ExitStack() as stack:
        with init_distributed() as context, preserve_config(model):
            if config.detections:
                inference, split, class_names, output = _load_detections(config, context, stack)
            else:
                inference, split, class_names, output = _run_detector(config, model, context, stack)
        evaluation = compute_metrics(
            inference, split, class_names, config.metric, config.max_detections, config.f1_thresh
        )
        logger.info(f"'{split.name}', {len(split.annotations):,} images\n{evaluation.metrics.format_table()}")
        if output:
            write_evaluation(output.staging_directory, evaluation, config)
            output.commit()
            logger.info(f"The report is {output.directory / REPORT_FILE_NAME}")
    return evaluation.metrics
