import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TINY_OPTIONS, make_random_image, make_voc_xml, write_files

from frcnn import TrainConfig, build_dataset
from frcnn.data import samples, tile_reader
from frcnn.data.tiles import get_tile_windows


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(64, 1024))
def test_tiles_cover_the_image_and_overlap_by_a_quarter(width, height, tile_size):
    windows = get_tile_windows((width, height), tile_size)
    assert {window.size for window in windows} == {(min(width, tile_size), min(height, tile_size))}
    assert (windows[0][:2], windows[-1][2:]) == ((0, 0), (width, height))
    for starts in ({window.x1 for window in windows}, {window.y1 for window in windows}):
        assert (np.diff(sorted(starts)) <= 0.75 * tile_size).all()


@pytest.fixture
def config():
    """Return the options for one image of 13 x 9 tiles, with a red square that lies on a seam."""
    pixels = make_random_image(640, 448) // 2
    pixels[100:120, 136:166] = (255, 0, 0)
    xml = make_voc_xml([("red", (137, 101, 167, 121))], (640, 448))
    write_files("data", {"JPEGImages/a.png": pixels, "Annotations/a.xml": xml, "ImageSets/Main/train.txt": "a"})
    return TrainConfig(**TINY_OPTIONS, voc_data_dir="data", tile_size=64, test_num=0)


def test_samples_are_unresized_tiles_and_the_whole_image(config):
    dataset = build_dataset(config)
    *tiles, whole_image = (dataset[index] for index in range(len(dataset)))
    assert (whole_image.id, whole_image.image.size, len(whole_image.boxes)) == ("a", (91, 64), 1)
    assert sorted(len(tile.boxes) for tile in tiles) == [0] * (len(tiles) // 2) + [1] * (len(tiles) // 2)
    assert len(tiles) >= 4
    for tile in tiles:
        assert tile.pixels.shape == (64, 64, 3)
        for x1, y1, x2, y2 in tile.boxes.astype(int):
            is_red = tile.pixels[..., 0] == 255
            assert is_red[y1:y2, x1:x2].all()
            assert is_red.sum() == (x2 - x1) * (y2 - y1)


def test_an_image_is_decoded_once_unless_the_disk_is_full(config, monkeypatch, caplog):
    paths = []
    read_image = samples.read_image
    monkeypatch.setattr(samples, "read_image", lambda path, *args: paths.append(path) or read_image(path, *args))
    pixels_by_run = []
    for min_free_bytes in (0, 2**60):
        monkeypatch.setattr(tile_reader, "MIN_FREE_BYTES", min_free_bytes)
        dataset = pickle.loads(pickle.dumps(build_dataset(replace(config, flip=False))))
        paths.clear()
        indices = [*reversed(range(len(dataset)))] * 2
        pixels_by_run.append([dataset[index].pixels.numpy() for index in indices])
        assert len(paths) == (len(indices) if min_free_bytes else 1)
    np.testing.assert_equal(*pixels_by_run)
    assert caplog.text.count("has no space for further tiles") == 1
