"""metrics.jsonl: one line for each step, and one for each evaluation."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...options import InputError
from ..files import encode_json
from .base import EvaluationRecord, RunInfo, StepRecord, Writer

METRICS_FILE_NAME = "metrics.jsonl"

type JSONRecord = dict[str, Any]


def read_records(path: Path, offset: int = 0) -> Iterator[tuple[JSONRecord, int]]:
    """Yield each complete line of `path` from byte `offset`, with its end offset. A crash may truncate the last one."""
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                return
            if line.endswith(b"\n"):
                offset += len(line)
                yield record, offset


def _serialize_step(record: StepRecord) -> JSONRecord:
    common_fields = {"step": record.step, "epoch": record.epoch, "lr": record.lr}
    if record.skip_reason:
        return common_fields | {"skipped": record.skip_reason}
    return common_fields | record.losses | {"images_per_second": record.images_per_second}


class JSONLWriter(Writer):
    def __init__(self) -> None:
        self.evaluations: list[JSONRecord] = []  # including those from before the run resumed

    def open(self, run: RunInfo) -> None:
        """Truncate the file after `run.completed_steps`, since any later steps are about to be repeated."""
        self._path = run.directory / METRICS_FILE_NAME
        kept_size = 0
        for record, end_offset in read_records(self._path):
            if (record.get("step") or record["after_step"]) > run.completed_steps:
                break
            kept_size = end_offset
            if "after_step" in record:
                self.evaluations.append(record)
        with self._path.open("ab") as file:
            file.truncate(kept_size)

    def write_steps(self, records: list[StepRecord]) -> None:
        self._append_lines(map(_serialize_step, records))

    def write_evaluation(self, record: EvaluationRecord) -> None:
        line = {"after_step": record.step, "epoch": record.epoch, "split": record.role} | record.metrics.to_dict()
        if record.losses:
            line["losses"] = record.losses
        self._append_lines([line])
        self.evaluations.append(line)

    def sync_to_disk(self) -> None:
        """Fsync the file. Call this before saving a checkpoint, so that every saved step has a line on disk."""
        self._append_lines([], fsync=True)

    def _append_lines(self, lines: Iterable[JSONRecord], fsync: bool = False) -> None:
        try:
            with self._path.open("ab") as file:
                file.writelines(encode_json(line) + b"\n" for line in lines)
                if fsync:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise InputError(f"{self._path}: it could not be written: {error.strerror}") from None
