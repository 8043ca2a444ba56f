from pathlib import Path
from unittest.mock import Mock

import pytest
from PIL import Image
from writer_support import make_evaluation_record, make_run_info, make_step_record, read_history, write_metrics_file

from frcnn import InputError
from frcnn.utils.writers import curves


@pytest.fixture
def writer():
    curves_writer = curves.CurvesWriter()
    curves_writer.open(make_run_info(total_steps=4))
    return curves_writer


@pytest.fixture
def mock_draw_curves(monkeypatch):
    monkeypatch.setattr(curves, "draw_curves", Mock())
    return curves.draw_curves


def test_evaluation_writes_the_png_file(writer):
    write_metrics_file([make_step_record(1)], [make_evaluation_record(1)])
    writer.write_steps([make_step_record(1)])
    assert not Path("curves.png").exists()
    writer.write_evaluation(make_evaluation_record(1))
    with Image.open("curves.png") as image:
        assert (image.format, image.size) == ("PNG", (1260, 540))


@pytest.mark.parametrize(("last_step", "expected_draw_count"), [(3, 0), (4, 1)])
def test_close_draws_only_a_completed_run(writer, mock_draw_curves, last_step, expected_draw_count):
    writer.write_steps([make_step_record(last_step)])
    writer.close()
    assert mock_draw_curves.call_count == expected_draw_count


def test_write_failure_does_not_propagate(writer, mock_draw_curves):
    mock_draw_curves.side_effect = InputError("curves.png is locked")
    writer.write_evaluation(make_evaluation_record(1))
    mock_draw_curves.assert_called_once()


@pytest.mark.figures
def test_loss_figure_replaces_only_its_own_files(caplog):
    write_metrics_file([make_step_record(1)], [make_evaluation_record(1, "val", losses={"total_loss": 3.0})])
    for _ in range(2):
        curves.draw_losses(read_history(plot_every=1), Path())
    assert Path("losses.png").read_bytes().startswith(b"\x89PNG") and not caplog.text
    Path("losses.pdf").write_text("mine")
    curves.draw_losses(read_history(plot_every=1), Path())
    assert Path("losses.pdf").read_text() == "mine" and "which no run wrote" in caplog.text


def test_finished_run_has_the_loss_figure(run_directory):
    assert Image.open(run_directory / "losses.png").width > 1000 and (run_directory / "losses.pdf").exists()
