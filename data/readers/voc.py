"""The PASCAL VOC format: one XML file per image, as VOC, LabelImg, Roboflow and CVAT write it."""

import io
from collections import defaultdict
from functools import lru_cache, partial
from pathlib import Path

from lxml import etree

from ...options import InputError
from .file_index import (
    FileIndex,
    get_image_key,
    normalize_unicode,
    read_bytes,
)
from .records import (
    AnnotatedObject,
    DatasetIndex,
    ImageRecord,
    RawAnnotation,
    ReadOptions,
    enclose_rotated_box,
    parse_bool,
    parse_declared_size,
    parse_number,
    parse_objects,
)
from .split_files import find_split_files, read_split_file

COORDINATE_TAGS = ("xmin", "ymin", "xmax", "ymax")


@lru_cache(maxsize=256)
def _get_local_name(tag: object) -> str:
    """Return `tag` in lowercase, without its XML namespace."""
    return str(tag).rpartition("}")[2].lower()


def _get_children(element: etree._Element | None) -> dict[str, etree._Element]:
    """Return only the direct children of `element`, by tag: <part> and <attributes> nest their own names and boxes."""
    if element is None:
        return {}
    return {_get_local_name(child.tag): child for child in element}


def _get_text(children: dict[str, etree._Element], tag: str) -> str:
    if tag not in children:
        return ""
    return children[tag].text or ""


def _get_rotation(children: dict[str, etree._Element]) -> str:
    """Return the value of CVAT's `rotation` attribute among the `children` of an <object>, or ""."""
    for attribute in map(_get_children, children.get("attributes", ())):
        if _get_text(attribute, "name").strip() == "rotation":
            return _get_text(attribute, "value")
    return ""


def _parse_object(element: etree._Element, apply_rotation: bool) -> AnnotatedObject:
    children = _get_children(element)
    if "bndbox" not in children:
        raise ValueError("it has no <bndbox>")
    coordinates = _get_children(children["bndbox"])
    # VOC coordinates are 1-based.
    x1, y1, x2, y2 = [parse_number(_get_text(coordinates, tag), f"<{tag}>") - 1 for tag in COORDINATE_TAGS]
    difficult = parse_bool(_get_text(children, "difficult"), "<difficult>")
    box = enclose_rotated_box((x1, y1, x2, y2), _get_rotation(children) if apply_rotation else 0)
    return AnnotatedObject(_get_text(children, "name"), box, difficult)


def read_xml(path: Path, apply_rotation: bool = True) -> RawAnnotation:
    """Parse the VOC annotation file at `path`. Raise InputError if it is invalid."""
    parser = etree.XMLParser(remove_comments=True, remove_blank_text=True)  # It loads no external entities.
    try:
        root = etree.fromstring(read_bytes(path).lstrip(), parser)
    except etree.XMLSyntaxError as error:
        raise InputError(f"{path}: the XML is truncated or malformed: {' '.join(error.msg.split())}") from None
    root_tag = _get_local_name(root.tag)
    if root_tag != "annotation":
        raise InputError(f"{path}: it is not VOC XML: its root is <{root_tag}>, not <annotation>")
    elements = (child for child in root if _get_local_name(child.tag) == "object")
    parsers = (
        (f"object {number}", partial(_parse_object, element, apply_rotation))
        for number, element in enumerate(elements, 1)
    )
    objects = parse_objects(path, parsers)
    size = _get_children(next(root.iterchildren("{*}size"), None))
    return RawAnnotation(objects, parse_declared_size(_get_text(size, "width"), _get_text(size, "height")))


def _is_unrelated_xml(path: Path) -> bool:
    """Return whether the root element of the file at `path` is not <annotation>."""
    try:
        _, root = next(etree.iterparse(io.BytesIO(read_bytes(path).lstrip()), ["start"]))
    except (etree.XMLSyntaxError, InputError):
        return False
    return _get_local_name(root.tag) != "annotation"


def _is_official_release(file_index: FileIndex) -> bool:
    """Return whether this is a VOC release. Its XML files also cover other tasks, and those lack some objects."""
    return {"ImageSets/Layout/trainval.txt", "ImageSets/Main/person_trainval.txt"} <= set(file_index.files)


def index_voc_dataset(file_index: FileIndex, options: ReadOptions) -> DatasetIndex | None:
    """Index the XML files in `file_index`. Return None if there are none.

    Annotations are matched to images by path, because the <filename> element is often wrong.
    """
    root = file_index.root
    keys = {file: get_image_key(file) for file in file_index.find_by_suffix(".xml")}
    if not keys:
        return None
    images_by_file = {file: file_index.find_matching_images(key) for file, key in keys.items()}
    has_images = any(images_by_file.values())
    dataset = DatasetIndex(root, [], trains_on_unlisted=not _is_official_release(file_index))
    records_by_name = defaultdict(list)
    for file, key in keys.items():
        path = root / file
        image_paths = [root / image for image in images_by_file[file]]
        if has_images and not image_paths and _is_unrelated_xml(path):
            continue
        read_annotation = partial(read_xml, path, apply_rotation=not options.use_format_1_labels)
        record = ImageRecord(key.id, path, image_paths, read_annotation, key.split)
        dataset.records.append(record)
        relative_name = normalize_unicode(file[: -len(".xml")]).removeprefix("Annotations/")
        for name in {key.id, relative_name}:
            records_by_name[name].append(record)
    for split, file in find_split_files(file_index, options.split_rule).items():
        dataset.explicit_splits[split] = partial(read_split_file, root / file, records_by_name)
    if not dataset.explicit_splits:
        dataset.warn_of_unannotated_images(file_index.images, "with no XML file")
    return dataset
