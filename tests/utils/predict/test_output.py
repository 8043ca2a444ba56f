import json
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import write_files

from frcnn import InputError, Prediction
from frcnn.config import PredictConfig
from frcnn.data.trained_images import TrainedImages
from frcnn.utils.predict.output import write_predictions

PREDICTION = Prediction(np.array([[1.004, 2, 3, 4]]), ["cat"], np.array([0.5]), np.array([0]), (96, 64))
IMAGE_PATHS = ["a.jpg", "b.jpg", "c.jpg"]


@pytest.fixture(autouse=True)
def _write_images(_isolate_test):
    write_files(".", dict.fromkeys(IMAGE_PATHS))


def write_results(image_paths, results=None, save_visualizations=True):
    results = [PREDICTION] * len(image_paths) if results is None else results
    results = (
        result if isinstance(result, InputError) else replace(result, source=path, image=Path(path))
        for path, result in zip(image_paths, results, strict=False)
    )
    config = PredictConfig(out="out", pictures=save_visualizations)
    write_predictions(image_paths, results, ["cat"], TrainedImages(), config)


def read_records():
    return json.loads(Path("out/detections.json").read_bytes())


def read_visible_files():
    return {path.name: path.read_bytes() for path in Path("out").iterdir() if not path.name.startswith(".")}


def fail_after_first_result(exception):
    yield PREDICTION
    raise exception


def test_readable_images_are_written_before_the_error_is_raised():
    with pytest.raises(InputError, match=r"1 file\(s\) could not be read or written:\n  a.jpg: invalid"):
        write_results(["a.jpg", "b.jpg"], [InputError("a.jpg: invalid"), PREDICTION], save_visualizations=False)
    assert read_records() == [
        {"image": "b.jpg", "boxes": [[1, 2, 3, 4]], "labels": ["cat"], "scores": [0.5], "width": 96, "height": 64}
    ]


def test_failure_preserves_the_earlier_output():
    write_results(["b.jpg"])
    expected = read_visible_files()
    for results in ([InputError("invalid")] * 3, fail_after_first_result(InputError("invalid: out of memory"))):
        with pytest.raises(InputError, match="invalid"):
            write_results(IMAGE_PATHS, results)
        assert read_visible_files() == expected


@pytest.mark.parametrize("exception_type", [InputError, KeyboardInterrupt])
def test_exception_keeps_the_results_so_far(exception_type):
    with pytest.raises(exception_type):
        write_results(IMAGE_PATHS, fail_after_first_result(exception_type()))
    assert [record["image"] for record in read_records()] == ["a.jpg"]


@pytest.mark.parametrize(
    ("signal_number", "expected_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129)]
)
def test_signal_keeps_the_results_so_far(signal_number, expected_code, request):
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under `nohup`.
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, previous_handler))

    def generate_results():
        yield PREDICTION
        signal.raise_signal(signal_number)
        yield from [PREDICTION] * 2

    with pytest.raises(SystemExit, match=str(expected_code)):
        write_results(IMAGE_PATHS, generate_results())
    assert [record["image"] for record in read_records()] == ["a.jpg", "b.jpg"]
    assert read_visible_files().keys() == {"detections.json", "a.boxes.jpg", "b.boxes.jpg"}


def test_image_deleted_after_its_inference_keeps_its_detections():
    Path("b.jpg").unlink()
    with pytest.raises(InputError, match=r"b\.jpg: No such file"):
        write_results(IMAGE_PATHS)
    assert [record.get("picture") for record in read_records()] == ["a.boxes.jpg", None, "c.boxes.jpg"]
    assert read_records()[1]["scores"] == [0.5]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_stale_visualizations_are_removed_but_inputs_and_foreign_files_stay(has_manifest):
    write_results(IMAGE_PATHS)
    write_files("out", {"photo.jpg": None, "foreign.boxes.jpg": None})
    earlier_files = read_visible_files()
    if not has_manifest:
        Path("out/.frcnn-predict.manifest").unlink()
    write_results(["a.jpg", "out/a.boxes.jpg", "out/photo.jpg"])
    files = read_visible_files()
    kept_names = {"a.boxes.jpg", "photo.jpg", "foreign.boxes.jpg"}
    assert files.keys() - kept_names == {"detections.json", "a-2.boxes.jpg", "a.boxes.boxes.jpg", "photo.boxes.jpg"}
    assert all(files[name] == earlier_files[name] for name in kept_names)


@pytest.mark.parametrize("name", ["detections.json", "c.boxes.jpg"])
def test_foreign_file_is_an_error_before_any_inference(name):
    write_files("out", {name: "[]" if name.endswith(".json") else None})
    results = iter([PREDICTION] * 3)
    with pytest.raises(InputError, match=f"--out=out: predict would overwrite out.{name}"):
        write_results(IMAGE_PATHS, results)
    assert len(list(results)) == 3
