"""Class names. Two names denote the same class if they differ only in case or whitespace."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from ..options import InputError
from .readers.file_index import read_lines

VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
MAX_NAME_BYTES = 200  # A class name becomes part of a result file's name.


@lru_cache(maxsize=4096)
def normalize_class_name(name: str) -> str:
    """Return `name` in Unicode NFC with collapsed whitespace. Raise ValueError if it is not a valid class name."""
    name = unicodedata.normalize("NFC", " ".join(name.split()))
    if not name:
        raise ValueError("the class name is empty")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise ValueError(f"the class name {name[:40]!r} contains a control character")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"the class name exceeds the limit of {MAX_NAME_BYTES} bytes")
    return name


def get_class_indices(names: Iterable[str], classes: Sequence[str]) -> list[int]:
    """Return the index in `classes` of every name in `names`, ignoring case. An unknown name has the index -1."""
    index_by_name = _build_class_lookup(tuple(classes))
    return [index_by_name.get(name.casefold(), -1) for name in names]


@lru_cache(maxsize=8)
def _build_class_lookup(classes: tuple[str, ...]) -> dict[str, int]:
    return {name.casefold(): index for index, name in enumerate(classes)}


def infer_class_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct classes in `names`, sorted alphabetically as in VOC, in their most frequent spelling."""
    spellings: dict[str, str] = {}
    for name, _ in Counter(names).most_common():
        spellings.setdefault(name.casefold(), name)
    return tuple(spellings[key] for key in sorted(spellings))


def _read_class_file(path: Path) -> list[str]:
    if path.suffix in (".yaml", ".yml", ".json") or path.name == "labelmap.txt":
        raise InputError(
            f"--classes={path}: expected one class name per line. Omit --classes to infer them from the annotations"
        )
    names = [line for line in read_lines(path) if line]
    if not names:
        raise InputError(f"{path}: the file contains no class names")
    return names


def parse_classes_option(option: Sequence[str]) -> tuple[str, ...]:
    """Return the class names of `--classes`. `option` is the names, or the path of a file with one name per line."""
    if len(option) == 1 and (os.path.isfile(option[0]) or option[0].endswith((".txt", ".names"))):
        option = _read_class_file(Path(option[0]))
    try:
        names = tuple(map(normalize_class_name, option))
    except ValueError as error:
        raise InputError(f"--classes: {error}") from None
    for name, count in Counter(name.casefold() for name in names).items():
        if count > 1:
            raise InputError(f"--classes: '{name}' is given {count} times")
    return names
