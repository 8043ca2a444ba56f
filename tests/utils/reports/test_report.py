import os
from pathlib import Path
from types import SimpleNamespace

import lxml.html
import pytest
from box_tables import BoxRow, evaluate_rows
from support import run_cli
from writer_support import open_browser_page

from frcnn import EvalConfig
from frcnn.data.annotation import Split
from frcnn.utils.evaluation.output import write_evaluation
from frcnn.utils.reports import confusion, report

BOX = (0, 0, 9, 9)


def render_report(detection_rows, gt_rows, class_names, name="test", image_path=None):
    """Return the parsed report of a split with one image. `name` names both."""
    split = Split(name, [SimpleNamespace(id=name, image_path=image_path, apply_exif_orientation=True)])
    evaluation = evaluate_rows(detection_rows, gt_rows, class_names)._replace(split=split)
    write_evaluation(Path(), evaluation, EvalConfig(detections="results.json", voc_data_dir="dataset"))
    return lxml.html.fromstring(Path("index.html").read_text("utf-8"))


def get_table_cells(document, table_index):
    rows = document.xpath("//table")[table_index].xpath(".//tr[td]")
    return [[cell.text_content() for cell in row] for row in rows]


def test_tables_contain_metrics_error_counts_and_confusion_matrix():
    gt_rows = [BoxRow(0, 0, BOX), BoxRow(0, 0, (50, 50, 59, 59))]
    document = render_report([BoxRow(0, 0, BOX, 0.5), BoxRow(0, 1, gt_rows[1].box, 0.9)], gt_rows, ["a", "b"])
    assert get_table_cells(document, 0) == [
        ["a", "0.5455", "0.5000", "1.0000", "0.5000", "0.6667", "0.5000", "2", "1"],
        ["b", "n/a", "n/a", "0.0000", "n/a", "n/a", "n/a", "0", "1"],
    ]
    assert {row[0]: int(row[1]) for row in get_table_cells(document, 1)} == {
        "localization": 0,
        "wrong class": 1,
        "duplicate": 0,
        "background": 0,
        "missed": 1,
        "(true positive)": 1,
    }
    assert get_table_cells(document, 2) == [["a", "1", "0", "0", "0", "0", "1"], ["b", "0", "1", "0", "0", "0", "0"]]
    empty_rows = [[name, "", "", ""] for name in ("b", "(localization)", "(duplicate)", "(background)")]
    assert get_table_cells(document, 3) == [["a", "1", "1", "1"], *empty_rows]
    assert [code.text for code in document.xpath("//code")[:2]] == [
        os.path.abspath(name) for name in ("results.json", "dataset")
    ]
    assert len(document.xpath("//img")) == 2  # The precision-recall chart of class a, and the threshold chart.
    assert "test: 2 error(s) (no image file)" in document.text_content()


def test_names_are_rendered_as_literal_text():
    name = r"<b>$\invalid{$ & 猫"
    document = render_report([], [BoxRow(0, 0, BOX)], [name], name)
    assert not document.xpath("//b")
    assert document.findtext(".//h1") == f"Evaluation on '{name}'"
    assert get_table_cells(document, 0)[0][0] == name
    assert f"{name}: 1 error(s)" in document.text_content()


def test_report_without_detections_or_ground_truth():
    text = render_report([], [], ["a"]).text_content()
    assert "There are no detections." in text
    assert "No image has an error." in text


def test_chart_count_and_confusion_matrix_size_are_limited(monkeypatch):
    monkeypatch.setattr(report, "MAX_PRECISION_RECALL_CHARTS", 1)
    monkeypatch.setattr(confusion, "MAX_DISPLAYED_CLASSES", 2)
    document = render_report([], [BoxRow(0, label, BOX) for label in (0, 1, 1, 2, 2, 2)], ["a", "b", "c"])
    assert len(document.xpath("//img")) == 1
    assert "2 most frequent of 3 classes" in document.text_content()
    assert get_table_cells(document, 3)[:2] == [["b", "", "", "2"], ["c", "", "", "3"]]


def test_image_deleted_after_inference_is_omitted(caplog):
    document = render_report([], [BoxRow(0, 0, BOX)], ["a"], image_path=Path("deleted.jpg"))
    assert "test: 1 error(s) (no image file)" in document.text_content()
    assert "deleted.jpg" in caplog.text


def test_weakest_classes_are_marked_unless_all_are_equal():
    gt_rows = [BoxRow(0, label, BOX) for label in range(4)]
    document = render_report(gt_rows[:2] + gt_rows[3:], gt_rows, list("abcd"))
    assert [row[0].text_content() for row in document.xpath("//tr[@class='weakest']")] == ["c", "c"]
    assert not render_report(gt_rows, gt_rows, list("abcd")).xpath("//tr[@class='weakest'] | //mark")


@pytest.mark.slow
def test_both_pages_fit_a_phone_and_row_names_stay_in_view(run_directory, dataset_directory):
    class_names = [f"a_rather_long_class_name_{index}" for index in range(20)]
    gt_rows = [BoxRow(0, label, (20 * label, 0, 20 * label + 9, 9)) for label in range(20)]
    render_report(gt_rows, gt_rows, class_names)
    annotation_path = dataset_directory / "Annotations/000.xml"
    run_cli("explain", dataset_directory / "JPEGImages/000.png", load_path=run_directory, annotation=annotation_path)
    with open_browser_page(400, 800) as page:
        for path in ("explained/index.html", "index.html"):
            page.goto(Path(path).absolute().as_uri())
            assert "width=device-width" in page.get_attribute("meta[name=viewport]", "content")
            assert page.evaluate("document.documentElement.scrollWidth") == 400
        assert page.locator(".matrix").evaluate("matrix => { matrix.scrollLeft = 9999; return matrix.scrollLeft }") > 0
        assert 0 <= page.locator(".matrix tbody th").first.bounding_box()["x"] < 30
