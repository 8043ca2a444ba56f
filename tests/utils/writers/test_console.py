from unittest.mock import Mock

import pytest
from writer_support import make_evaluation_record, make_run_info, make_step_record

from frcnn.utils.writers import console


@pytest.fixture
def progress_bar():
    return Mock()


@pytest.fixture
def writer(progress_bar, monkeypatch):
    monkeypatch.setattr(console, "make_progress_bar", Mock(return_value=progress_bar))
    console_writer = console.ConsoleWriter()
    console_writer.open(make_run_info())
    return console_writer


def test_skipped_step_is_logged_and_excluded_from_the_means(writer, progress_bar, caplog):
    writer.write_steps([make_step_record(1), make_step_record(2), make_step_record(3, "NaN loss")])
    assert caplog.messages == ["step 3 is skipped: NaN loss"]
    expected = "2.00 img/s, total 6.000 rpn_loc 1.500 rpn_cls 1.500 roi_loc 1.500 roi_cls 1.500"
    progress_bar.set_postfix_str.assert_called_once_with(expected, refresh=False)
    progress_bar.update.assert_called_once_with(3)


def test_evaluation_is_logged(writer, caplog):
    record = make_evaluation_record(4)
    writer.write_evaluation(record)
    assert caplog.messages == [f"Epoch 1, step 4: 'test2007' {record.metrics.format_summary()}"]


def test_broken_pipe_does_not_propagate(writer, progress_bar):
    progress_bar.update.side_effect = BrokenPipeError
    progress_bar.close.side_effect = BrokenPipeError
    writer.write_steps([make_step_record(1)])
    writer.close()
    progress_bar.close.assert_called_once()
