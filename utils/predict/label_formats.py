"""The annotation files of `--save_labels`, in the layouts that docs/predict.md lists."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lxml import etree
from lxml.builder import E

from ..files import encode_json
from ..predictions import Prediction


def _get_image_size(prediction: Prediction) -> tuple[int, int]:
    assert prediction.image_size is not None
    return prediction.image_size


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _encode_lines(lines: Sequence[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


class LabelFormat:
    """Writes the annotations of a dataset directory, one image at a time."""

    image_directory_name = "images"

    def __init__(self, root: Path, class_names: Sequence[str]) -> None:
        """Prepare to write below `root`, for detections of `class_names`."""
        self.root = root
        self.class_names = class_names
        self.class_indices = {name: index for index, name in enumerate(class_names)}

    def write_annotation(self, image_name: str, prediction: Prediction) -> None:
        """Record `prediction` as the annotation of the file `image_name` in the image directory."""
        raise NotImplementedError

    def write_metadata(self) -> None:
        """Write the files that describe the whole dataset."""
        raise NotImplementedError


class COCOFormat(LabelFormat):
    """One JSON file. Ids start at 1, because CVAT reads the category id 0 as no label."""

    def __init__(self, root: Path, class_names: Sequence[str]) -> None:
        super().__init__(root, class_names)
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []

    def write_annotation(self, image_name: str, prediction: Prediction) -> None:
        image_id = len(self._images) + 1
        width, height = _get_image_size(prediction)
        self._images.append({"id": image_id, "file_name": image_name, "width": width, "height": height})
        for label, (x1, y1, x2, y2) in zip(prediction.labels, prediction.boxes.tolist(), strict=True):
            annotation = {
                "id": len(self._annotations) + 1,
                "image_id": image_id,
                "category_id": self.class_indices[label] + 1,
                "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
                "area": round((x2 - x1) * (y2 - y1), 2),
                "segmentation": [],
                "iscrowd": 0,
            }
            self._annotations.append(annotation)

    def write_metadata(self) -> None:
        content = {
            "info": {"description": "Model-labelled by frcnn"},
            "licenses": [],
            "categories": [
                {"id": index + 1, "name": name, "supercategory": ""} for name, index in self.class_indices.items()
            ],
            "images": self._images,
            "annotations": self._annotations,
        }
        _write_file(self.root / "annotations/instances_default.json", encode_json(content) + b"\n")


class YOLOFormat(LabelFormat):
    """One text file per image, with each box's center and size as fractions of the image's size."""

    def write_annotation(self, image_name: str, prediction: Prediction) -> None:
        normalized_boxes = prediction.boxes.astype(float) / (_get_image_size(prediction) * 2)
        lines = []
        for label, (x1, y1, x2, y2) in zip(prediction.labels, normalized_boxes.tolist(), strict=True):
            values = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
            lines.append(f"{self.class_indices[label]} " + " ".join(f"{value:.7f}" for value in values))
        _write_file(self.root / f"labels/{Path(image_name).stem}.txt", _encode_lines(lines))

    def write_metadata(self) -> None:
        # Label Studio's converter reads the first file, and LabelImg reads and updates the second.
        for name in ("classes.txt", "labels/classes.txt"):
            _write_file(self.root / name, _encode_lines(self.class_names))


class VOCFormat(LabelFormat):
    """One XML file per image, with 1-based coordinates."""

    image_directory_name = "JPEGImages"

    def write_annotation(self, image_name: str, prediction: Prediction) -> None:
        width, height = _get_image_size(prediction)
        root = E.annotation(
            E.folder(self.image_directory_name),
            E.filename(image_name),
            E.size(E.width(str(width)), E.height(str(height)), E.depth("3")),
            E.segmented("0"),
        )
        for label, box in zip(prediction.labels, prediction.boxes.tolist(), strict=True):
            x1, y1, x2, y2 = (f"{value + 1:.2f}" for value in box)
            corners = E.bndbox(E.xmin(x1), E.ymin(y1), E.xmax(x2), E.ymax(y2))
            root.append(E.object(E.name(label), E.pose("Unspecified"), E.truncated("0"), E.difficult("0"), corners))
        content = etree.tostring(root, encoding="utf-8", pretty_print=True)
        _write_file(self.root / f"Annotations/{Path(image_name).stem}.xml", content)

    def write_metadata(self) -> None:
        """Write nothing: a list of the images would hide those that are added later."""


LABEL_FORMAT_CLASSES: dict[str, type[LabelFormat]] = {"coco": COCOFormat, "yolo": YOLOFormat, "voc": VOCFormat}
