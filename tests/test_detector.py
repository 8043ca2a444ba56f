"""`Detector`: the accepted inputs, batching and streaming."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    make_random_image,
    write_files,
)

from frcnn import Detector, InputError


def assert_same_prediction(actual, expected):
    assert expected.labels
    assert actual.labels == expected.labels
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-3)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)


def test_every_input_type_gives_the_same_prediction(run_directory):
    detector = Detector.load(run_directory, device="cpu")
    pixels = make_random_image(200, 150)
    write_files(".", {"a.png": pixels})
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    sources = [
        Path("a.png"),
        Image.open("a.png"),
        pixels,
        pixels / 255,
        pixels.transpose(2, 0, 1) / 1,
        tensor,
        tensor / 255,
    ]
    expected = detector.predict("a.png")
    for actual in [*detector.predict(sources), *detector.predict(tensor[None]), detector.predict(pixels[::-1][::-1])]:
        assert_same_prediction(actual, expected)
    assert detector.predict([]) == []
    assert expected.boxes[:, 2].max() > 128  # This exceeds max_size, so the boxes are in original pixels.
    assert (expected.boxes <= [200, 150, 200, 150]).all()
    with pytest.raises(InputError, match=r"absent\.jpg"):
        detector.predict("absent.jpg")


def test_predictions_do_not_depend_on_batch_size(run_directory):
    images = [
        make_random_image(*size, seed)
        for seed, size in enumerate([(96, 64), (64, 80), (96, 64), (75, 64), (96, 64)] * 8)
    ]
    results = (Detector.load(run_directory, device="cpu", batch_size=size).predict(images) for size in (1, 2))
    for first, second in zip(*results, strict=True):
        assert_same_prediction(first, second)


@pytest.mark.parametrize("training", [False, True])
def test_predict_does_not_change_the_model_state(run_directory, training):
    detector = Detector.load(run_directory, device="cpu")
    detector.model.train(training)
    expected = detector.predict(make_random_image(96, 64))
    assert not detector.predict(make_random_image(96, 64), score_thresh=0.99).labels
    assert_same_prediction(detector.predict(make_random_image(96, 64)), expected)
    assert detector.model.training == training


def test_stream_accepts_a_generator_or_one_image(run_directory, dataset_directory):
    detector = Detector.load(run_directory, device="cpu")
    paths = sorted((dataset_directory / "JPEGImages").iterdir())[:3]
    expected = [prediction.scores.tolist() for prediction in detector.predict(paths)]
    assert [prediction.scores.tolist() for prediction in detector.stream(iter(paths))] == expected
    assert [prediction.scores.tolist() for prediction in detector.stream(str(paths[0]))] == expected[:1]
