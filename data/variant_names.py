"""The source image of an augmented variant, by its file name."""

import re
from collections.abc import Container, Iterable

from .readers.file_index import get_basename

# Roboflow names the variants of x.jpg `x_jpg.rf.<hash>.jpg`, and repeats the suffix in each further export.
_ROBOFLOW_PATTERN = re.compile(r"(.+?)(?:[_-][a-z]{3,4}){0,4}\.rf\.[0-9a-z]+", re.IGNORECASE)
_AUGMENTATION = (
    r"(?:(?:horizontal|vertical)[ _-]?)?"
    r"(?:aug(?:ment(?:ed|ation)?)?|[hv]?flip(?:ped)?|mirror(?:ed)?|rot(?:ated?|ation)?|blur(?:red)?|nois[ey]"
    r"|bright(?:ness)?|dark|contrast|crop(?:ped)?|shear|zoom|scaled?|resized?|gr[ae]y|hsv|copy)"
)
_PARAMETERS = r"(?:[ _.-]*\d{1,5}(?!\d)|[ _-](?:[hv]|lr|ud|horizontal|vertical)){0,3}"
_SUFFIX_PATTERN = re.compile(rf"(.+?)(?:[ _.-]+|(?<=\d)){_AUGMENTATION}{_PARAMETERS}", re.IGNORECASE)
_SERIAL_NUMBER_PATTERN = re.compile(r"[ _-]0\d+$")  # as in cam1_dark_001, which is one of many source images
_PREFIX_PATTERN = re.compile(rf"{_AUGMENTATION}\d?[ _-](.+)", re.IGNORECASE)


def get_source_name(image_id: str, known_names: Container[str] = ()) -> str:
    """Return the name of the source image from which `image_id` was augmented, or else its own name.

    An augmentation's word can be part of an ordinary name, such as `black_rot_7`. So it counts only if the rest of the
    name is one of `known_names`, or precedes it and ends in a number.
    """
    source_name = name = get_basename(image_id)
    while True:
        if match := _ROBOFLOW_PATTERN.fullmatch(name):
            is_source = True
        elif match := _SUFFIX_PATTERN.fullmatch(name):
            is_source = match[1] in known_names or (match[1][-1].isdigit() and not _SERIAL_NUMBER_PATTERN.search(name))
        elif match := _PREFIX_PATTERN.fullmatch(name):
            is_source = match[1] in known_names
        else:
            return source_name
        name = match[1]
        if is_source:
            source_name = name


def get_source_names(image_ids: Iterable[str]) -> dict[str, str]:
    """Return `get_source_name` for each of `image_ids`, whose own names are the known ones."""
    names = {image_id: get_basename(image_id) for image_id in image_ids}
    known_names = set(names.values())
    return {image_id: get_source_name(image_id, known_names) for image_id in names}
