"""`train --config`: options from a YAML file, or from a run's config.json."""

import json
import logging
import os
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from ..config import INITIAL_WEIGHTS_OPTIONS, TrainConfig, UncheckedTrainConfig, remove_superseded_options
from ..data.readers.file_index import read_text
from ..options import InputError, format_option
from .checkpoint.format import FORMAT_1_OPTIONS, FORMAT_VERSION
from .files import require_file
from .training.provenance import Provenance

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**20
YAML_NULLS = ("", "~", "null", "Null", "NULL", "None")
DEFAULTS = {option.name: option.default for option in fields(TrainConfig)}


def _collect_options(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Return the name and value `pairs` of a file as a dict. A name may be spelled as a flag, but may not repeat."""
    options = {}
    for key, value in pairs:
        name = str(key).removeprefix("--").replace("-", "_")
        if name in options:
            raise InputError(f"{name} is set twice")
        if name in ("names", "nc"):
            raise InputError("it describes a dataset; pass it as --voc_data_dir")
        if name.startswith("_"):
            raise InputError(f"unknown option {key}")
        options[name] = value
    return options


def _convert_yaml_value(name: str, node: yaml.Node) -> str | list[str] | None:
    """Return the text of the value `node` of the option `name`. The option's type decides what it means."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value in YAML_NULLS else node.value
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise InputError(f"line {node.start_mark.line + 1}: {name} is nested, expected one value or a list of values")


def _parse_yaml(text: str) -> Any:
    """Return the options in `text`. It is not converted to YAML's types, where 1e-3 is a string and `no` a boolean."""
    root = yaml.compose(text, yaml.BaseLoader)
    if not isinstance(root, yaml.MappingNode):
        return None
    nodes = _collect_options((key.value if isinstance(key, yaml.ScalarNode) else "?", node) for key, node in root.value)
    return {name: _convert_yaml_value(name, node) for name, node in nodes.items()}


def _read_options(path: Path, text: str) -> dict[str, Any]:
    """Return the options in `text`, the content of `path`."""
    is_json = path.suffix.lower() == ".json"
    try:
        options = json.loads(text, object_pairs_hook=_collect_options) if is_json else _parse_yaml(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"the {'JSON' if is_json else 'YAML'} is malformed: {' '.join(str(error).split())}") from None
    if not isinstance(options, dict):
        raise InputError("expected a mapping of option names to values, such as 'lr: 0.001'")
    return {name: () if value is None and DEFAULTS.get(name) == () else value for name, value in options.items()}


def _log_unreproduced_changes(provenance: Provenance, options: dict[str, Any]) -> None:
    """Log what the run with `provenance` did that a new one with `options` does not."""
    batch_config = UncheckedTrainConfig(**{name: options[name] for name in ("batch_size", "accumulate")})
    global_batch_size = batch_config.get_global_batch_size(int(os.environ.get("WORLD_SIZE", "1")))
    if global_batch_size != provenance.global_batch_size:
        logger.warning(
            f"the run had a global batch size of {provenance.global_batch_size}, but --batch_size x --accumulate x "
            f"processes is now {global_batch_size}"
        )
    if provenance.modifications:
        logger.warning(f"--config does not repeat the run's changes in Python: {'; '.join(provenance.modifications)}")
    if provenance.resume_changes:
        logger.warning(f"--config has the run's last options, but {'; '.join(provenance.resume_changes)}")


def _select_run_options(run_options: dict[str, Any], run_directory: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the `run_options`, from the config.json in `run_directory`, that a run with `overrides` repeats."""
    format_version = run_options["format"]
    if str(format_version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise InputError(f"its format is {format_version}, expected 1 to {FORMAT_VERSION}; upgrade frcnn")
    options = {name: value for name, value in run_options.items() if name not in ("format", "out", "resume")}
    if str(format_version) == "1":
        options |= FORMAT_1_OPTIONS
    stored_options = DEFAULTS | options
    if overrides.get("recipe", stored_options["recipe"]) != stored_options["recipe"]:
        raise InputError(f"--recipe={overrides['recipe']} has no effect, because a run's file sets every option")
    if overrides.get("backbone", stored_options["backbone"]) != stored_options["backbone"]:
        flag = format_option("backbone", overrides["backbone"])
        logger.warning(f"{flag} takes the anchors, head and learning rate of the run, not its own defaults")
    if "voc_data_dir" in overrides and "classes" not in overrides:
        logger.info("The classes are those of the run; pass --classes for others")
    if overrides.get("resume") and not overrides.keys() & {"env", "out"}:
        return options | {"out": str(run_directory)}
    if provenance := Provenance.load(run_directory):
        _log_unreproduced_changes(provenance, stored_options | overrides)
        for name in filter(options.get, INITIAL_WEIGHTS_OPTIONS):
            original_path = Path(provenance.working_directory, str(options[name]))
            if provenance.working_directory != os.getcwd() and original_path.exists():
                options[name] = str(original_path)
    return options


def load_config(path: str | os.PathLike[str], **overrides: Any) -> TrainConfig:
    """Return the training options in a file, as `python train.py train --config` does.

    Args:
        path: a YAML or JSON file of option names and values, or a run directory or its config.json.
        overrides: options that take precedence over the file's.
    """
    overrides = UncheckedTrainConfig(**overrides).get_explicit_options()
    path = Path(path).expanduser()
    if path.is_dir():
        path /= "config.json"
    require_file(path)
    text = read_text(path, MAX_FILE_BYTES)
    try:
        options = _read_options(path, text)
        if "format" in options:
            options = _select_run_options(options, path.parent, overrides)
        options = remove_superseded_options(UncheckedTrainConfig(**options).get_explicit_options(), overrides)
        if any(overrides.get(name) for name in INITIAL_WEIGHTS_OPTIONS):
            replaced_names = (*INITIAL_WEIGHTS_OPTIONS, "caffe_pretrain")
            options = {name: value for name, value in options.items() if name not in replaced_names}
        return TrainConfig(**options | overrides)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
