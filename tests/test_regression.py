"""Fixed numerical results, through the public API alone, so that no refactoring has a reason to change this file."""

import json
import math
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from frcnn import Detector, TrainConfig, fit

FORMAT_1_RUN = Path(__file__).with_name("format_1")
LOSS_NAMES = ("rpn_loc_loss", "rpn_cls_loss", "roi_loc_loss", "roi_cls_loss")
TINY_OPTIONS = {"channels": (4, 4, 8, 8, 8), "fc_size": 16, "min_size": 64, "max_size": 128, "test_num": 0}
EXPECTED = json.loads(Path(__file__).with_name("regression_values.json").read_text("utf-8"))


def train_and_read_losses(**options):
    """Return the four losses of every step in the run directory."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        unused_port = server.getsockname()[1]
    run_directory = fit(TrainConfig(device="cpu", port=unused_port, **options)).folder
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text("utf-8").splitlines())
    return [[record[name] for name in LOSS_NAMES] for record in records if "step" in record]


def compute_seeded_results(recipe, kernels):
    losses = train_and_read_losses(
        **TINY_OPTIONS,
        recipe=recipe,
        kernels=kernels,
        anchor_scales=(1, 2, 3),
        min_proposal_size=4,
        roi_samples=8,
        rpn_samples=16,
        pretrained_path="random",
        voc_data_dir=FORMAT_1_RUN / "data",
        max_steps=4,
        seed=3,
        out="run",
    )
    detector = Detector.load("run", device="cpu", kernels=kernels)
    prediction = detector.predict(FORMAT_1_RUN / "data/JPEGImages/002.png")
    order = np.lexsort((prediction.boxes @ [1, 10, 100, 1000], prediction.class_ids))  # Some scores are nearly tied.
    return {
        "losses": losses,
        "labels": [prediction.labels[index] for index in order],
        "boxes": prediction.boxes[order].tolist(),
        "scores": prediction.scores[order].tolist(),
    }


def resume_format_1_run():
    shutil.copytree(FORMAT_1_RUN, "run")
    return train_and_read_losses(resume=True, out="run", voc_data_dir="run/data", max_steps=8)


@pytest.mark.parametrize("kernels", ["plain", "fast"])
@pytest.mark.parametrize("recipe", ["paper", "modern"])
def test_seeded_losses_and_detections(recipe, kernels):
    actual, expected = compute_seeded_results(recipe, kernels), EXPECTED[recipe]
    np.testing.assert_allclose(actual["losses"], expected["losses"], rtol=1e-4, atol=1e-6)
    assert actual["labels"] == expected["labels"] != []
    np.testing.assert_allclose(actual["boxes"], expected["boxes"], atol=0.01)
    np.testing.assert_allclose(actual["scores"], expected["scores"], atol=1e-4)


def test_losses_after_resuming_format_1():
    np.testing.assert_allclose(resume_format_1_run(), EXPECTED["format_1"], rtol=1e-4, atol=1e-6)


def compute_constant_model_losses(object_counts):
    """Return the first step's losses of a model that outputs zero deltas and the logits (0, 1) everywhere.

    A 64 x 64 image has 16 anchors of 32 x 32, of which 4 lie inside it. Its object is the first of those, moved right
    by 4 pixels, so dx = 4 / 32.
    """
    corners = "<xmin>13</xmin><ymin>9</ymin><xmax>45</xmax><ymax>41</ymax>"
    for directory in ("Annotations", "JPEGImages"):
        Path("data", directory).mkdir(parents=True)
    for index, object_count in enumerate(object_counts):
        objects = f"<object><name>box</name><bndbox>{corners}</bndbox></object>" * object_count
        Path(f"data/Annotations/{index}.xml").write_text(f"<annotation>{objects}</annotation>")
        Image.new("RGB", (64, 64), (index, 0, 0)).save(f"data/JPEGImages/{index}.png")
    options = {"voc_data_dir": "data", "train_split": "all", "flip": False, "max_steps": 1}
    options |= TINY_OPTIONS | {"anchor_scales": (2,), "anchor_ratios": (1,), "batch_size": len(object_counts)}

    train_and_read_losses(**options, pretrained_path="random", out="initial")
    checkpoint = torch.load("initial/model.pt")
    for name, tensor in checkpoint["weights"].items():
        tensor.zero_()
        if name.endswith("score.bias"):
            tensor[1] = 1
    torch.save(checkpoint, "constant.pt")
    return train_and_read_losses(**options, load_path="constant.pt", out="run")[0]


POSITIVE_CROSS_ENTROPY = math.log(1 + math.exp(-1))
NEGATIVE_CROSS_ENTROPY = math.log(1 + math.exp(1))
# The inside anchors have IoUs of 0.78, 0.45, 0.28 and 0.19: 1 positive, 1 ignored and 2 negatives.
# The RoIs are the 16 anchors and the ground-truth box: 2 positives and 15 negatives.
ONE_OBJECT_LOSSES = [
    (4 / 32 - 0.5 / 3**2) / 3,
    (POSITIVE_CROSS_ENTROPY + 2 * NEGATIVE_CROSS_ENTROPY) / 3,
    (4 / 32 / 0.1 - 0.5) / 17,
    (2 * POSITIVE_CROSS_ENTROPY + 15 * NEGATIVE_CROSS_ENTROPY) / 17,
]
NO_OBJECT_LOSSES = [0, NEGATIVE_CROSS_ENTROPY, 0, NEGATIVE_CROSS_ENTROPY]


def test_each_loss_is_divided_by_the_number_of_all_samples():
    assert compute_constant_model_losses([1]) == pytest.approx(ONE_OBJECT_LOSSES, rel=1e-5)


def test_a_batch_averages_over_images_and_not_over_samples():
    expected = np.mean([ONE_OBJECT_LOSSES, NO_OBJECT_LOSSES], axis=0)
    assert compute_constant_model_losses([1, 0]) == pytest.approx(expected, rel=1e-5)
