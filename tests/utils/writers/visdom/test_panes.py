from pathlib import Path

import numpy as np
from writer_support import make_evaluation_record, make_step_record, read_history, write_metrics_file

from frcnn.utils.writers.visdom.panes import make_confusion_pane, make_run_panes


def get_first_traces(class_names):
    """Return the first trace of every pane of metrics.jsonl, by title."""
    return {pane["win"]: pane["data"][0] for pane in make_run_panes(Path(), read_history(plot_every=1), class_names)}


def test_long_curve_is_downsampled_by_averaging():
    write_metrics_file(map(make_step_record, range(1, 1001)))
    trace = get_first_traces(["blue"])["rpn_loc_loss"]
    assert trace["x"] == list(range(2, 1001, 2))
    assert trace["y"] == [step - 0.5 for step in trace["x"]]


def test_class_names_are_escaped():
    write_metrics_file([], [make_evaluation_record(1, class_name="<b>$x$")])
    traces = get_first_traces(["<b>$x$"])
    expected = "&lt;b&gt;&#36;x&#36;"
    assert traces["class_ap"]["x"] == [expected]
    assert f"1 {expected}" in traces["labels"]["content"]


def test_confusion_colors_are_row_normalized():
    [trace] = make_confusion_pane("rpn_cm", np.array([[3, 1], [0, 0]]), ["object"])["data"]
    assert trace["z"] == [[0.75, 0.25], [0, 0]]
    assert trace["text"] == [[3, 1], [0, 0]]


def test_images_come_first_and_validation_losses_share_the_training_pane():
    write_metrics_file([make_step_record(1)], [make_evaluation_record(1, "val", losses={"total_loss": 3.0})])
    panes = {pane["win"]: pane["data"] for pane in make_run_panes(Path(), read_history(plot_every=1), ["blue"])}
    assert list(panes)[:2] == ["gt_img", "pred_img"]
    assert [(trace["name"], trace["y"]) for trace in panes["total_loss"]] == [("train", [4]), ("val", [3])]
