"""The `predict` command and `Detector.stream` on videos, streams, URLs, patterns and tiles."""

import errno
import itertools
import json
import signal
import threading
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
from support import COLORS, get_cli_error, make_random_image, make_tiny_config, make_voc_xml, run_cli, write_files
from video_support import decode_video, encode_image, make_frames, serve_files, write_video

from frcnn import Detector, EvalConfig, ExportConfig, InputError, evaluate, export, fit
from frcnn.utils.predict import output
from frcnn.utils.predict.video_writer import VideoWriter


@pytest.fixture(scope="module")
def detector(run_directory):
    return Detector.load(run_directory, device="cpu")


def read_records(directory="predictions"):
    return json.loads(Path(directory, "detections.json").read_bytes())


@pytest.mark.parametrize("batch_size", [1, 2])
def test_the_detections_of_a_video_equal_those_of_its_frames(run_directory, batch_size):
    detector = Detector.load(run_directory, device="cpu", batch_size=batch_size)
    path = write_video("a.mp4", make_frames(5))
    times, frames = decode_video(path)
    results = list(detector.stream(path))
    assert [result.time for result in results] == pytest.approx(times)
    for result, pixels, expected in zip(results, frames, detector(frames), strict=True):
        assert len(result) > 0
        np.testing.assert_equal((result.boxes, result.scores, result.image), (expected.boxes, expected.scores, pixels))
    assert [(result.frame, result.image) for result in detector(path)] == [(index, None) for index in range(5)]


def test_the_annotated_video_has_the_timing_rotation_and_colors_of_its_source(run_directory):
    pixels = np.full((63, 96, 3), (200, 40, 90), np.uint8)
    milliseconds = [0, 40, 100, 400, 440, 480, 1000]
    write_video("a.mov", [pixels] * 7, milliseconds, "png", lambda stream: stream.set_display_rotation(90))
    run_cli("predict", "a.mov", load_path=run_directory, frame_stride=2, score_thresh=1)
    keys = "image", "frame", "time", "width", "height", "picture"
    assert [tuple(map(record.get, keys)) for record in read_records()] == [
        ("a.mov", index, milliseconds[index] / 1000, 63, 96, "a.boxes.mp4") for index in (0, 2, 4, 6)
    ]
    times, frames = decode_video("predictions/a.boxes.mp4")
    assert times == pytest.approx([0, 0.1, 0.44, 1])
    np.testing.assert_allclose(frames[-1].astype(int), np.full((96, 64, 3), (200, 40, 90)), atol=4)
    with av.open("predictions/a.boxes.mp4") as container:
        codec = container.streams.video[0].cctx
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    content = Path("predictions/a.boxes.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")  # A browser can start before the download ends.


def test_a_truncated_video_is_named_and_all_other_results_are_written(run_directory):
    Path("in").mkdir()
    path = write_video("in/a.mp4", make_frames(30), movflags="+faststart")
    write_video("in/b.mkv", make_frames(2))
    write_files("in", {"a.png": None, "c.mp4": "text"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    error = get_cli_error("predict", "in", load_path=run_directory)
    pictures = [record["picture"] for record in read_records()]
    frame_count = pictures.count("a.boxes.mp4")
    assert f"a.mp4: only {frame_count} frame(s) were read" in error
    assert "c.mp4: it cannot be opened as a video" in error
    assert pictures[frame_count:] == ["a-2.boxes.jpg", "b.boxes.mp4", "b.boxes.mp4"]
    assert len(decode_video("predictions/a.boxes.mp4")[0]) == frame_count > 5


def test_a_video_that_cannot_be_written_keeps_the_detections(run_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(VideoWriter, "_write_packets", raise_disk_full)
    error = get_cli_error("predict", write_video("a.mp4", make_frames(8)), load_path=run_directory)
    assert "a.boxes.mp4: it could not be written: No space left on device" in error
    assert [record["frame"] for record in read_records()] == list(range(8))
    assert not Path("predictions/a.boxes.mp4").exists()


def test_a_live_stream_runs_until_sigint_and_keeps_its_results(run_directory, detector, monkeypatch, capsys):
    make_record = output._make_record
    result_counter = itertools.count(1)

    def interrupt_at_third_result(prediction):
        if next(result_counter) == 3:
            signal.raise_signal(signal.SIGINT)
        return make_record(prediction)

    monkeypatch.setattr(output, "_make_record", interrupt_at_third_result)
    with serve_files() as server:
        url = server.url.replace("://", "://user:secret@") + "/live"
        with pytest.raises(SystemExit, match="130"):
            run_cli("predict", url, load_path=run_directory)
        with pytest.raises(InputError, match="it is live"):
            detector.predict(url)
    assert [record["image"] for record in read_records()] == [f"{server.url}/live"] * 3
    assert len(decode_video("predictions/live.boxes.mp4")[0]) == 3
    assert "secret" not in "".join(capsys.readouterr())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("frcnn-")]


def test_urls_patterns_and_directories_give_the_results_of_their_files(run_directory, detector):
    write_files(".", dict.fromkeys(["in/a.png", "in/b[1].png", "in/deep/c.jpg"]))
    expected = detector("in/a.png").scores
    assert [Path(result.source).name for result in detector("in/**/*.*g")] == ["a.png", "b[1].png", "c.jpg"]
    assert len(detector("in")) == len(list(detector.stream(["in/deep", "in/*.png"]))) == 3
    assert detector("in/b[1].png").source == str(Path("in/b[1].png"))
    files = {"/photo": ("image/png", Path("in/a.png").read_bytes()), "/page": ("text/html", b"<html>")}
    with serve_files(files) as server:
        np.testing.assert_array_equal(detector(f"{server.url}/photo").scores, expected)
        run_cli("explain", f"{server.url}/photo", load_path=run_directory)
        error = get_cli_error("predict", f"{server.url}/photo", f"{server.url}/page", "in/a*", load_path=run_directory)
    assert f"{server.url}/photo" in Path("explained/index.html").read_text("utf-8")
    assert f"{server.url}/page: it is not a JPEG" in error
    assert [record["picture"] for record in read_records()] == ["photo.boxes.jpg", "a.boxes.jpg"]


def test_a_result_keeps_its_pixels_when_the_caller_reuses_the_buffer(detector):
    pixels = make_random_image(96, 64)
    result = detector(pixels)
    pixels[:] = 0
    np.testing.assert_array_equal(result[:0].plot(), make_random_image(96, 64))


def test_keep_classes_filters_the_detections_and_the_labels(run_directory, detector):
    write_files(".", {"a.png": encode_image(make_random_image(96, 64))})
    run_cli("predict", "a.png", load_path=run_directory, score_thresh=0.05, keep_classes="red", save_labels="yolo")
    all_labels = detector("a.png").labels
    assert read_records()[0]["labels"] == ["red"] * all_labels.count("red") != all_labels
    assert Path("predictions/dataset/classes.txt").read_text() == "red\n"
    assert len(Path("predictions/dataset/labels/a.txt").read_text().splitlines()) == all_labels.count("red") > 0


def test_a_second_run_keeps_the_earlier_dataset_and_does_not_read_it(run_directory):
    write_files(".", {"a.png": None})
    run_cli("predict", ".", load_path=run_directory, save_labels="yolo", out="out")
    Path("out/dataset/labels/a.txt").write_text("corrected")
    run_cli("predict", ".", load_path=run_directory, save_labels="yolo", out="out")
    assert Path("out/dataset/labels/a.txt").read_text() == "corrected"
    assert [path.name for path in Path("out/dataset-2/images").iterdir()] == ["a.png"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.png", "--keep_classes=rad"], "no class 'rad'. It has blue, red; did you mean red?"),
        (["a.png", "--frame_stride=2"], "--frame_stride=2 has no effect"),
        (["a.png", "--tile_size=8"], "--tile_size=8: expected 0, or at least 64"),
        (["[a].png"], "[a].png: no such file or directory"),
        (["*.jpg"], "*.jpg: no such file or directory, and as a pattern it matches no file"),
        (["ftp://user:secret@host/a.jpg"], "ftp://host/a.jpg: its scheme is not supported"),
        (["987"], "camera 987: it cannot be opened as a video"),
    ],
)
def test_invalid_arguments_are_named(run_directory, arguments, message):
    write_files(".", {"a.png": None})
    assert message in get_cli_error("predict", *arguments, load_path=run_directory)


@pytest.mark.slow
def test_memory_is_constant_over_10000_frames(run_directory, monkeypatch):
    frames = (np.full((120, 160, 3), index % 256, np.uint8) for index in range(10_000))  # 576 MB in all
    write_video("a.mp4", frames)
    make_record = output._make_record
    resident_bytes = {}

    def record_memory(prediction):
        if prediction.frame % 1000 == 999:
            resident_bytes[prediction.frame] = psutil.Process().memory_info().rss
        return make_record(prediction)

    monkeypatch.setattr(output, "_make_record", record_memory)
    run_cli("predict", "a.mp4", load_path=run_directory, device="cpu", kernels="plain", min_size=32)
    assert resident_bytes[9999] - resident_bytes[999] < 15e6


def write_large_dataset():
    """Write images of 1000 x 700 with squares of 56 pixels, which resizing to 128 would reduce to 10."""
    files = {"ImageSets/Main/train.txt": "0", "ImageSets/Main/test.txt": "1"}
    for index in range(2):
        pixels = make_random_image(1000, 700, index) // 4 + 96
        objects = []
        for number, (x, y) in enumerate(itertools.product(range(30 + index, 940, 215), range(40, 640, 190))):
            name = list(COLORS)[number % 2]
            pixels[y : y + 56, x : x + 56] = COLORS[name]
            objects.append((name, (x + 1, y + 1, x + 57, y + 57)))
        files |= {f"JPEGImages/{index}.png": pixels, f"Annotations/{index}.xml": make_voc_xml(objects, (1000, 700))}
    return write_files("data", files)


def test_tiles_find_the_objects_that_resizing_loses(trained_run_directory, capsys):
    options = {"load_path": trained_run_directory, "voc_data_dir": write_large_dataset(), "device": "cpu"}
    assert evaluate(EvalConfig(**options)).map < 0.2
    assert evaluate(EvalConfig(**options, tile_size=160)).map > 0.8
    run_cli("check", voc_data_dir="data", min_size=128)
    assert "--tile_size=640 would keep their full resolution" in capsys.readouterr().out


@pytest.mark.slow
def test_an_exported_model_tiles_like_its_checkpoint(trained_run_directory):
    export(ExportConfig(load_path=trained_run_directory, tile_size=160))
    image_path = Path(write_large_dataset(), "JPEGImages/0.png")
    expected = Detector.load(trained_run_directory, tile_size=160, min_size=160, device="cpu")(image_path, 0.5)
    exported_detector = Detector.load("model.onnx")
    actual = exported_detector(image_path, 0.5)
    assert len(expected) >= 15
    np.testing.assert_allclose(np.sort(actual.boxes, axis=0), np.sort(expected.boxes, axis=0), atol=0.1)
    padded_boxes = exported_detector(make_random_image(300, 50) // 4 + 96).boxes
    assert (padded_boxes[:, 2:] > padded_boxes[:, :2]).all()
    with pytest.raises(InputError, match="would resize a tile to 160 pixels"):
        Detector.load("model.onnx", tile_size=200)


def test_a_checkpoint_remembers_its_tile_size(disable_curves):
    result = fit(make_tiny_config(write_large_dataset(), "run", tile_size=256, max_steps=2, test_num=0))
    assert Detector.load(result.folder).model.config.tile_size == 256
    assert Detector.load(result.folder, tile_size=0).model.config.tile_size == 0
    run_cli("explain", "data/JPEGImages/1.png", load_path=result.folder, annotation="data/Annotations/1.xml")
    assert "1.png, the tile at (372, " in Path("explained/index.html").read_text("utf-8")
