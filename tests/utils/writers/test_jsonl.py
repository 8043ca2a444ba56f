from pathlib import Path

import pytest
from support import read_metrics, read_step_numbers
from writer_support import make_evaluation_record, make_run_info, make_step_record, write_metrics_file

from frcnn import InputError
from frcnn.utils.writers.jsonl import JSONLWriter, read_records

METRICS_PATH = Path("metrics.jsonl")


def test_steps_and_evaluations_are_serialized():
    write_metrics_file([make_step_record(1), make_step_record(2, "NaN loss")], [make_evaluation_record(2)])
    step, skipped_step, evaluation = read_metrics(".")
    assert step == {"step": 1, "epoch": 1, "lr": 0.001, "images_per_second": 2} | make_step_record(1).losses
    assert skipped_step == {"step": 2, "epoch": 1, "lr": 0.001, "skipped": "NaN loss"}
    assert (evaluation["after_step"], evaluation["split"], evaluation["map"]) == (2, "test", 1)


def test_resume_truncates_after_the_completed_steps():
    writer = write_metrics_file([make_step_record(1), make_step_record(2)], [make_evaluation_record(2)])
    writer.write_steps([make_step_record(3)])
    writer.write_evaluation(make_evaluation_record(3))
    resumed_writer = JSONLWriter()
    resumed_writer.open(make_run_info(completed_steps=2))
    assert read_step_numbers(".") == [1, 2]
    assert [record["after_step"] for record in resumed_writer.evaluations] == [2]


@pytest.mark.parametrize("last_line", [b'{"step": 2', b'{"step": 2}'])
def test_incomplete_last_line_is_ignored(last_line):
    METRICS_PATH.write_bytes(b'{"step": 1}\n' + last_line)
    assert list(read_records(METRICS_PATH)) == [({"step": 1}, 12)]


def test_write_failure_raises_input_error():
    writer = write_metrics_file([])
    METRICS_PATH.unlink()
    METRICS_PATH.mkdir()
    with pytest.raises(InputError, match=r"metrics\.jsonl"):
        writer.write_steps([make_step_record(1)])
