import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from box_tables import BoxRow, evaluate_rows
from PIL import Image
from support import get_cli_error, run_cli
from torchvision.ops import box_iou

from frcnn import Detector, EvalConfig, evaluate
from frcnn.data.split_loading import load_evaluation_split
from frcnn.data.trained_images import TrainedImages
from frcnn.utils.evaluation.output import SUMMARY_FILE_NAMES, write_evaluation
from frcnn.utils.output_signatures import has_output_signature

BOX = (0, 0, 9, 9)


def test_console_json_and_csv_have_the_same_class_metrics(run_directory, dataset_directory, capsys):
    run_cli("eval", load_path=run_directory, voc_data_dir=dataset_directory, metric="coco", f1_thresh=0.1, out="out")
    metrics = json.loads(Path("out/metrics.json").read_bytes())
    assert (metrics["f1_thresh"], metrics["split"], metrics["images"]) == (0.1, "test", 3)
    assert metrics["options"]["load_path"] == str(run_directory / "model.pt")
    console_rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    rows = list(csv.DictReader(Path("out/metrics.csv").read_text("utf-8-sig").splitlines()))
    assert [row["class"] for row in rows] == ["blue", "red"]
    for row in rows:
        class_name = row.pop("class")
        assert row.keys() >= {"AP50", "AP50:95", "precision", "recall", "f1", "proposal_recall"}
        assert {name: float(text) if text else None for name, text in row.items()} == metrics["classes"][class_name]
        [cells] = [cells[1:] for cells in console_rows if cells[:1] == [class_name]]
        assert [None if cell == "n/a" else float(cell) for cell in cells] == pytest.approx(
            list(metrics["classes"][class_name].values()), abs=5e-5
        )


@pytest.mark.parametrize("proposal_count", [1, 3, 20])
def test_proposal_recall_counts_the_objects_that_a_proposal_matches(run_directory, dataset_directory, proposal_count):
    config = EvalConfig(
        load_path=run_directory,
        voc_data_dir=dataset_directory,
        test_split="trainval",
        include_trained=True,
        test_post_nms=proposal_count,
        batch_size=2,
    )
    split, _ = load_evaluation_split(config, ("blue", "red"), "headers", TrainedImages())
    detector = Detector.from_config(config)
    is_hit = []
    for annotation in split.annotations:
        proposals = detector(annotation.image_path).proposals
        assert len(proposals) <= proposal_count and (proposals[:, 2:] <= np.add(annotation.size, 1e-3)).all()
        inclusive_boxes = [torch.tensor(boxes + np.array([0, 0, 1, 1])) for boxes in (annotation.boxes, proposals)]
        is_hit += (box_iou(*inclusive_boxes).amax(1) >= 0.5).tolist()
    assert evaluate(config).proposal_recall == pytest.approx(np.mean(is_hit))


def test_proposal_recall_is_by_class_and_excludes_difficult_objects():
    gt_rows = [BoxRow(0, 0, BOX), BoxRow(1, 0, BOX), BoxRow(2, 1, BOX), BoxRow(3, 1, BOX, difficult=True)]
    metrics = evaluate_rows([], gt_rows, list("abc"), proposal_ious=np.array([0.5, 0.49, 0.1, 0.9])).metrics
    assert [record["proposal_recall"] for record in metrics.get_class_records().values()] == [0.5, 0, None]
    assert metrics.proposal_recall == 1 / 3


def test_precision_recall_curve_starts_at_recall_zero():
    rows = [BoxRow(0, 0, BOX)]
    curve = evaluate_rows(rows, rows, ["a"]).metrics.classes["a"].get_precision_recall_curve()
    assert np.array(curve).tolist() == [[0, 1], [1, 1]]


def test_f1_threshold_below_the_score_threshold_is_an_error(run_directory):
    assert "--f1_thresh=0.01 is below --score_thresh=0.05" in get_cli_error(
        "eval", load_path=run_directory, f1_thresh=0.01
    )


@pytest.mark.figures
def test_figures_have_literal_labels_and_are_recognized_without_a_manifest():
    class_names = [r"=$\invalid{$", "_b"]
    rows = [BoxRow(0, 0, BOX), BoxRow(0, 1, BOX)]
    annotations = [SimpleNamespace(id="image", image_path=None)]
    write_evaluation(Path(), evaluate_rows(rows[:1], rows, class_names, annotations), EvalConfig(detections="results"))
    for stem in ("pr_curves", "f1_curves", "confusion_matrix"):
        assert min(Image.open(f"{stem}.png").size) > 300
        pdf = Path(f"{stem}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
    assert Path("metrics.csv").read_text("utf-8-sig").splitlines()[1].startswith("'=")
    assert all(has_output_signature("eval", Path(name)) for name in SUMMARY_FILE_NAMES if not name.startswith("."))
    shutil.copy("metrics.json", "pr_curves.png")
    assert not has_output_signature("eval", Path("pr_curves.png"))
