import json
import re
import shutil
from pathlib import Path

import pytest
from support import get_cli_error, make_tiny_config, make_voc_dataset, make_voc_xml, read_metrics, run_cli, write_files

from frcnn import EvalConfig, evaluate, fit

ANNOTATION_FILES = {"test/a b.xml": make_voc_xml(), "test/empty.xml": make_voc_xml([])}


def run_evaluation(**options):
    return evaluate(EvalConfig(**options))


def test_eval_matches_training_metrics_and_its_result_files(trained_run_directory, capsys):
    dataset_directory = trained_run_directory / "data"
    checkpoint_path = trained_run_directory / "last.pt"
    run_cli("eval", load_path=checkpoint_path, voc_data_dir=dataset_directory, out="out", metric="coco", device="cpu")
    output = capsys.readouterr().out
    for metric_name in ("11-point", "area", "AP50:95"):
        assert metric_name in output
    assert "AP50:95" in Path("out/index.html").read_text("utf-8")
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert metrics["map"] > 0.5
    assert metrics["map"] == pytest.approx(read_metrics(trained_run_directory)[-1]["map"])
    assert list(metrics["ap"]) == ["blue", "red"]

    expected_ap = pytest.approx(metrics["ap"])
    shutil.copytree(dataset_directory, "annotations_only", ignore=shutil.ignore_patterns("*.png"))
    assert run_evaluation(detections="out", voc_data_dir="annotations_only").ap == expected_ap
    batched_metrics = run_evaluation(
        load_path=trained_run_directory, voc_data_dir=dataset_directory, batch_size=2, device="cpu"
    )
    assert batched_metrics.ap == expected_ap


def test_size_options_and_test_num_change_box_counts(run_directory, dataset_directory):
    def count_boxes(**options):
        metrics = run_evaluation(load_path=run_directory, voc_data_dir=dataset_directory, **options)
        return [(class_metrics.gt_count, class_metrics.detection_count) for class_metrics in metrics.classes.values()]

    resized_counts = count_boxes(min_size=32)
    assert resized_counts != count_boxes()
    assert resized_counts != count_boxes(min_size=32, max_size=16)
    assert sum(gt_count for gt_count, _ in count_boxes(test_num=2)) == 2


def test_classes_are_matched_by_name(trained_run_directory, caplog):
    original_metrics = run_evaluation(load_path=trained_run_directory, voc_data_dir=trained_run_directory / "data")
    renamed_dataset = make_voc_dataset("renamed", 60, 11, names=("apple", "RED"))
    renamed_metrics = run_evaluation(load_path=trained_run_directory, voc_data_dir=renamed_dataset)
    assert renamed_metrics.ap == {"blue": None, "red": original_metrics.ap["red"]}
    assert "apple (6)" in caplog.text

    disjoint_dataset = make_voc_dataset("disjoint", names=("x", "y"))
    assert "none of blue, red" in get_cli_error("eval", load_path=trained_run_directory, voc_data_dir=disjoint_dataset)


def test_false_positive_on_image_without_objects_reduces_map():
    write_files("dataset", ANNOTATION_FILES)
    write_files("results", {"comp4_det_test_Car.txt": "\ufeffempty 0.9 11 21 51 41\r\n\r\na b.jpg 0.5 11 21 51 41"})
    assert run_evaluation(detections="results", voc_data_dir="dataset").map == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a b 0.5 1 2 3", "line 1: expected `id score x1 y1 x2 y2`"),
        ("z 1 1 1 9 9", "'z' is not in the split"),
        ("a b nan 1 1 9 9", "line 1: expected a finite score"),
        ("a b 0.5 9 1 1 9", "non-negative width and height"),
    ],
)
def test_invalid_result_line_is_an_error(line, message):
    write_files("dataset", ANNOTATION_FILES)
    write_files("results", {"comp4_det_test_car.txt": line})
    assert message in get_cli_error("eval", detections="results", voc_data_dir="dataset")


def test_special_characters_in_class_names_are_preserved_and_escaped():
    class_names = ["$x$", "<b>", "=1+1", "a/b", "traffic light", "кот", "猫"]
    dataset_directory = make_voc_dataset("dataset", train_count=9, test_count=7, names=class_names)
    run_directory = fit(make_tiny_config(dataset_directory, "run", max_steps=2)).folder
    run_cli("eval", load_path=run_directory, voc_data_dir=dataset_directory, out="out")
    run_cli("explain", f"{dataset_directory}/JPEGImages/000.png", load_path=run_directory, score_thresh=0.01)

    metrics = json.loads(Path("out/metrics.json").read_bytes())
    assert list(metrics["ap"]) == class_names
    assert json.loads((run_directory / "config.json").read_bytes())["classes"] == class_names
    assert len(list(Path("out").glob("comp4_det_test_*.txt"))) == len(class_names)
    assert run_evaluation(detections="out", voc_data_dir=dataset_directory).ap == pytest.approx(metrics["ap"])

    report_html = Path("out/index.html").read_text("utf-8")
    assert "<b>" not in report_html
    for fragment in (
        "&lt;b&gt;",
        "猫",
        "Precision and recall",
        "has the highest F1",
        "Confusion",
        "duplicate",
        "image/jpeg",
    ):
        assert fragment in report_html
    for html in (report_html, Path("explained/index.html").read_text("utf-8")):
        assert not re.search(r'<script|(src|href)="(?!data:)', html)


def list_visible_files(directory):
    return {path.name for path in Path(directory).iterdir() if not path.name.startswith(".")}


@pytest.mark.parametrize("name", ["index.html", "metrics.json", "coco_results.json", "comp4_det_test_red.txt"])
def test_foreign_file_in_out_is_an_error_before_the_dataset_is_read(name, run_directory):
    write_files("site", {name: "[1]"})
    message = get_cli_error("eval", load_path=run_directory, voc_data_dir="missing", out="site")
    assert message.startswith(f"error: --out=site: eval would overwrite {Path('site', name)}")
    assert list_visible_files("site") == {name}
    assert Path("site", name).read_text() == "[1]"


@pytest.mark.parametrize("has_manifest", [True, False])
def test_reused_out_keeps_inputs_and_removes_stale_result_files(
    has_manifest, run_directory, dataset_directory, monkeypatch
):
    monkeypatch.setattr("frcnn.utils.reports.report._render_precision_recall_charts", lambda metrics: {})
    monkeypatch.setattr("frcnn.utils.reports.report._render_threshold_chart", lambda curve: None)
    options = {"voc_data_dir": dataset_directory, "out": "out"}
    write_files("out", {"notes.txt": "text"})
    expected_ap = run_evaluation(load_path=run_directory, **options).ap
    common_names = {"notes.txt", "metrics.json", "metrics.csv", "index.html", "coco_results.json"}
    all_names = common_names | {"comp4_det_test_blue.txt", "comp4_det_test_red.txt"}
    assert list_visible_files("out") == all_names
    if not has_manifest:
        Path("out/.frcnn-eval.manifest").unlink()

    write_files(".", {"invalid.json": "[1]", "empty.json": "[]"})
    assert "record 1" in get_cli_error("eval", detections="invalid.json", **options)
    for detections in ("out", "out/coco_results.json"):
        assert run_evaluation(detections=detections, **options).ap == pytest.approx(expected_ap)
        assert list_visible_files("out") == all_names
    assert run_evaluation(detections="empty.json", **options).map == 0
    assert list_visible_files("out") == common_names
    assert run_evaluation(detections="out", voc_data_dir=dataset_directory).map == 0


def test_detections_of_predict_give_the_same_ap_as_the_model(trained_run_directory, caplog):
    dataset_directory = trained_run_directory / "data"
    image_paths = sorted((dataset_directory / "JPEGImages").iterdir())[-13:]  # Two are training images.
    run_cli("predict", *image_paths, load_path=trained_run_directory, score_thresh=0.05, pictures=False, device="cpu")
    expected = run_evaluation(load_path=trained_run_directory, voc_data_dir=dataset_directory, device="cpu")
    assert expected.map > 0.5
    assert run_evaluation(detections="predictions", voc_data_dir=dataset_directory).ap == pytest.approx(expected.ap)
    assert "skipped 2 image(s) of the dataset" in caplog.text


def test_more_objects_than_proposals_gives_a_warning(run_directory, caplog):
    write_files("dataset", {"test/a.xml": make_voc_xml([("red", (1, 1, 9, 9))] * 3), "test/a.jpg": None})
    run_evaluation(load_path=run_directory, voc_data_dir="dataset", test_post_nms=3)
    assert "--test_post_nms" not in caplog.text
    run_evaluation(load_path=run_directory, voc_data_dir="dataset", test_post_nms=2)
    assert "1 image(s) have more objects (up to 3) than the --test_post_nms=2" in caplog.text
