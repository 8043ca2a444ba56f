"""A run's config.json, and a record of what else determines its weights."""

import ast
import hashlib
import json
import os
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint.format import FORMAT_VERSION
from ..files import write_json
from .resume import find_changed_options, serialize_options
from .run_directory import read_run_options
from .setup import TrainingSetup

FILE_NAME = ".frcnn-train.provenance"
PACKAGE_DIRECTORY = Path(__file__).parents[2]
SOURCE_PATTERNS = ("trainer.py", "data/augmentations.py", "model/*.py", "model/backbones/*.py")
HASH_LENGTH = 8
# These do not change the weights after any step.
RESULT_INDEPENDENT_OPTIONS = {
    *("env", "out", "resume", "port", "plot_every", "tensorboard", "save_epochs", "save_every", "metric"),
    *("eval_every", "num_workers", "test_num_workers", "feature_cache_dir", "feature_cache_gb"),
}
# A run may resume on another machine with other values of these, and still train the same way.
MACHINE_OPTIONS = {"device", "voc_data_dir", "batch_size", "accumulate", "kernels", "compile", "classes"}


class Provenance(NamedTuple):
    run_id: str  # random; it distinguishes the runs that a directory has had
    working_directory: str  # the base of relative paths in the options
    global_batch_size: int  # includes torchrun's processes
    training_data: str  # the start of the training split's fingerprint
    source_code: str  # `compute_source_hash`
    modifications: list[str]  # the modules, losses and augmentations that the caller of `fit` changed
    resume_changes: list[str]  # the previous values of the options that changed when the run resumed

    def save(self, run_directory: Path) -> None:
        write_json(run_directory / FILE_NAME, self._asdict())

    @classmethod
    def load(cls, run_directory: Path) -> "Provenance | None":
        """Return the record of the run in `run_directory`, or None if it is missing or corrupt."""
        try:
            return cls(**json.loads((run_directory / FILE_NAME).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None


@cache
def compute_source_hash() -> str:
    """Return a hash of the source files that users edit to change the detector, without comments and layout."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in SOURCE_PATTERNS for path in PACKAGE_DIRECTORY.glob(pattern)):
        with suppress(OSError, SyntaxError):  # The file may be an editor's, or a backbone that is being written.
            digest.update(ast.unparse(ast.parse(path.read_bytes())).encode())
    return digest.hexdigest()[:HASH_LENGTH]


def write_run_description(setup: TrainingSetup, global_batch_size: int, training_fingerprint: str) -> None:
    """Write the config.json and the provenance of `setup`, a run that starts or resumes.

    `global_batch_size` is the images of one step, and `training_fingerprint` that of the training split.
    """
    directory, state = setup.run_directory, setup.training_state
    provenance = Provenance.load(directory) if state else None
    provenance = provenance or Provenance(
        run_id=uuid.uuid4().hex,
        working_directory=os.getcwd(),
        global_batch_size=global_batch_size,
        training_data=training_fingerprint[:HASH_LENGTH],
        source_code=compute_source_hash(),
        modifications=[description for descriptions in setup.customizations.values() for description in descriptions],
        resume_changes=[],
    )
    if state:
        changes = [
            f"{name} was {old_value} until step {state['step']}"
            for name, (old_value, _) in find_changed_options(setup.config, state["options"]).items()
            if name not in RESULT_INDEPENDENT_OPTIONS | MACHINE_OPTIONS
        ]
        provenance = provenance._replace(resume_changes=list(dict.fromkeys(provenance.resume_changes + changes)))
    provenance.save(directory)
    options = serialize_options(setup.config) | {"classes": setup.model.class_names}
    write_json(directory / "config.json", {"format": FORMAT_VERSION} | options)


def describe_run(directory: Path) -> dict[str, Any] | None:
    """Return the `options` and any `provenance` of the run in `directory` as JSON values, or None without a run."""
    options = read_run_options(directory)
    if not options:
        return None
    provenance = Provenance.load(directory)
    return {"options": options, "provenance": provenance._asdict() if provenance else None}
