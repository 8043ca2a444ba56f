"""Paste VOC images 6 x 6 into large ones, and compare the mAP with `--tile_size` to that of the single images."""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image

from frcnn import Detector, EvalConfig
from frcnn.data.annotation import Annotation, Split
from frcnn.data.split_loading import load_evaluation_split
from frcnn.data.trained_images import TrainedImages
from frcnn.evaluator import compute_metrics, run_inference
from frcnn.utils.distributed import init_distributed

GRID_SIZE = 6
CELL_SIZE = (500, 375)  # VOC's most frequent size. Images that exceed it are not used.
BACKGROUND_COLOR = (128, 128, 128)


def write_mosaic(annotations: Sequence[Annotation], path: Path) -> Annotation:
    """Paste the images of `annotations`, unresized, into one at `path`, and return its annotation."""
    mosaic = Image.new("RGB", tuple(GRID_SIZE * side for side in CELL_SIZE), BACKGROUND_COLOR)
    boxes = []
    for index, annotation in enumerate(annotations):
        row, column = divmod(index, GRID_SIZE)
        offset = column * CELL_SIZE[0], row * CELL_SIZE[1]
        mosaic.paste(Image.open(annotation.image_path), offset)
        boxes.append(annotation.boxes + offset * 2)
    mosaic.save(path)
    fields = {
        name: np.concatenate([getattr(annotation, name) for annotation in annotations])
        for name in ("difficult", "is_crowd", "areas")
    }
    class_names = tuple(name for annotation in annotations for name in annotation.class_names)
    fields |= {"boxes": np.concatenate(boxes), "class_names": class_names}
    return replace(annotations[0], id=path.stem, image_path=path, size=mosaic.size, **fields)


def print_map(description: str, detector: Detector, annotations: list[Annotation]) -> None:
    split = Split(description, annotations)
    with init_distributed() as context:
        inference = run_inference(detector, split, context, worker_count=0)
    print(f"| {description} | {compute_metrics(inference, split, detector.classes).metrics.map:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--voc_data_dir", required=True, help="a VOC directory")
    parser.add_argument("--test_split", default="test")
    parser.add_argument("--load_path", default="voc")
    parser.add_argument("--tile_size", type=int, default=640)
    parser.add_argument("--mosaics", type=int, default=4, help="the number of large images")
    options = parser.parse_args()

    tiled_detector = Detector.load(options.load_path, tile_size=options.tile_size)
    config = EvalConfig(load_path=options.load_path, voc_data_dir=options.voc_data_dir, test_split=options.test_split)
    split, _ = load_evaluation_split(config, tiled_detector.classes, "headers", TrainedImages())
    annotations = [annotation for annotation in split.annotations if np.less_equal(annotation.size, CELL_SIZE).all()]
    annotations = annotations[: options.mosaics * GRID_SIZE**2]
    with tempfile.TemporaryDirectory() as directory:
        groups = batched(annotations, GRID_SIZE**2)
        mosaics = [write_mosaic(group, Path(directory, f"{index}.bmp")) for index, group in enumerate(groups)]
        print("| input | mAP |\n|---|---|")
        # An image that fits into one tile is not resized, so it has the same scale as in the mosaic.
        print_map(f"{len(annotations)} single images", tiled_detector, annotations)
        print_map(f"{len(mosaics)} mosaics, --tile_size={options.tile_size}", tiled_detector, mosaics)
        print_map(f"{len(mosaics)} mosaics, resized", Detector.load(options.load_path, tile_size=0), mosaics)


if __name__ == "__main__":
    main()
