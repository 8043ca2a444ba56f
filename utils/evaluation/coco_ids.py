"""The image and category ids that COCO results have for a split."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from ...data.annotation import Annotation
from ...data.classes import get_class_indices
from ...data.readers.file_index import get_basename, normalize_unicode
from .result_files import normalize_image_id

type COCOId = int | str

_INTEGER_PATTERN = re.compile(r"[0-9]{1,15}")  # A longer integer is not exact in every JSON parser.


def _parse_integer_ids(names: Sequence[str]) -> list[COCOId] | None:
    """Return `names` as integers, or None unless all of them are numbers and differ in value."""
    if not all(map(_INTEGER_PATTERN.fullmatch, names)):
        return None
    integers: list[COCOId] = [int(name) for name in names]
    return integers if len(set(integers)) == len(names) else None


def _index_numeric_names(index_by_name: Mapping[str, int]) -> dict[int, int]:
    """Return the entries of `index_by_name` whose names are numbers, by value. Ambiguous values are omitted."""
    entries = [(int(name), index) for name, index in index_by_name.items() if _INTEGER_PATTERN.fullmatch(name)]
    value_counts = Counter(value for value, _ in entries)
    return {value: index for value, index in entries if value_counts[value] == 1}


def _merge_dataset_ids(annotations: Sequence[Annotation]) -> tuple[list[COCOId], dict[COCOId, str]] | None:
    """Return the image ids and the category names by id of the COCO files, or None if any is missing or ambiguous."""
    all_ids = [annotation.coco_ids for annotation in annotations if annotation.coco_ids]
    if len({str(ids.image_id) for ids in all_ids}) < len(annotations):
        return None
    category_names: dict[COCOId, str] = {}
    # The images of a file share one dict, so its identity deduplicates them.
    category_names_by_file = {id(ids.category_names): ids.category_names for ids in all_ids}
    for names in category_names_by_file.values():
        if category_names and names != category_names:
            return None
        category_names = names
    return [ids.image_id for ids in all_ids], category_names


class COCOIdMapping:
    """Maps between a split and COCO ids: the dataset's own if it has them, and otherwise derived ones.

    Attributes:
        image_ids: by image index. A derived id is the image's name, or its value if all names are distinct numbers.
        category_names: the dataset's categories by id, or None if the ids are derived.
        has_conflicting_ids: whether the split has COCO ids, but they are ambiguous because it has several sources.
    """

    def __init__(self, annotations: Sequence[Annotation]) -> None:
        names = [annotation.id for annotation in annotations]
        dataset_ids = _merge_dataset_ids(annotations)
        self.has_conflicting_ids = not dataset_ids and any(annotation.coco_ids for annotation in annotations)
        self.category_names = dataset_ids[1] if dataset_ids else None
        self.image_ids: Sequence[COCOId] = names
        if dataset_ids:
            self.image_ids = dataset_ids[0]
        elif not self.has_conflicting_ids:  # An integer would be mistaken for one of the dataset's ids.
            self.image_ids = _parse_integer_ids(names) or names

        self._index_by_id = {str(image_id): index for index, image_id in enumerate(self.image_ids)}
        stem_counts = Counter(map(get_basename, names))
        self._index_by_name = {
            get_basename(name): index for index, name in enumerate(names) if stem_counts[get_basename(name)] == 1
        }
        self._index_by_name |= {name: index for index, name in enumerate(names)}
        self._index_by_number: dict[int, int] = {}
        if not dataset_ids and not self.has_conflicting_ids:
            self._index_by_number = _index_numeric_names(self._index_by_name)

    def get_image_ranks(self) -> list[int]:
        """Return the position of each image in the sorted `image_ids`."""
        sorted_ids = sorted(self.image_ids, key=lambda image_id: (isinstance(image_id, str), image_id))
        rank_by_id = {image_id: rank for rank, image_id in enumerate(sorted_ids)}
        return [rank_by_id[image_id] for image_id in self.image_ids]

    def find_image_index(self, image_id: COCOId) -> int | None:
        """Return the index of the image with `image_id`, or None. A string may also be an image's name or file name."""
        if isinstance(image_id, int) and self.category_names is None:
            return self._index_by_number.get(image_id)
        if str(image_id) in self._index_by_id or isinstance(image_id, int):
            return self._index_by_id.get(str(image_id))
        return self._index_by_name.get(normalize_image_id(image_id))

    def get_category_ids(self, class_names: Sequence[str]) -> list[COCOId | None]:
        """Return the id of each class, or None if the dataset has no such category. Derived ids count from 1."""
        if self.category_names is None:
            return list(range(1, len(class_names) + 1))
        labels = get_class_indices(map(normalize_unicode, self.category_names.values()), class_names)
        # Of equal names the last is used: Roboflow's first category is an unused parent, often named as a class.
        id_by_label = dict(zip(labels, self.category_names, strict=True))
        return [id_by_label.get(label) for label in range(len(class_names))]
