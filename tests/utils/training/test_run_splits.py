"""A format 1 run keeps the splits that it had. The expected values were computed with release 0.5.0."""

import shutil
from pathlib import Path

import pytest
import torch
from dataset_support import VALID_XML, YOLO_LINE, get_image_stems, make_coco_json
from support import ROOT, load_checkpoint_dict, make_random_image, write_files

from frcnn import EvalConfig, TrainConfig, fit
from frcnn.data.split_loading import load_evaluation_split
from frcnn.trainer import Trainer
from frcnn.utils.checkpoint.loading import load_checkpoint
from frcnn.utils.training.run_splits import resolve_trained_images

STEMS = "abcdefghij"
XML = VALID_XML.replace("car", "blue")
IMAGES = {stem: make_random_image(96, 64, seed) for seed, stem in enumerate(STEMS)}


def make_xml_layout(directory, stems=STEMS):
    files = {f"{directory}/{stem}.bmp": IMAGES[stem] for stem in stems}
    return files | {f"{directory}/{stem}.xml": XML for stem in stems}


def make_pooled_coco_layout():
    files = {f"{stem}.bmp": IMAGES[stem] for stem in STEMS}
    for stem in STEMS:
        files[f"x_test_{stem}.json"] = make_coco_json([("blue", [9, 9, 30, 30])], file_name=f"{stem}.bmp")
    return files


def make_repeated_row_layout():
    files = {"data.yaml": "train: .\nvalidation: a.txt\nnames: [blue]"}
    for stem in STEMS:
        files |= {f"{stem}.bmp": IMAGES[stem], f"{stem}.txt": f"{YOLO_LINE}\n{YOLO_LINE}"}
    return files


# The files when the run began, its training fingerprint, and the stems of its test split.
LAYOUTS = {
    "only directory": (
        make_xml_layout("parts"),
        "17600e3f0f9fe7c7ac7c432e08749b2b7522371ee631cf07f2d73a919e37257f",
        "cdfj",
    ),
    "directory with a sibling": (
        make_xml_layout("parts") | {"script.py": ""},
        "faeec25093b7792577f87259278b7822473c004f6d4b04a803b98f5397176908",
        "e",
    ),
    "unlisted images": (
        make_xml_layout(".") | {"train.txt": "a\nb", "test.txt": "c"},
        "4f6b557f3cd01150e3bd0ad6577f879c7f3d09200a99a3d3cc4c2a82e71235a4",
        "c",
    ),
    "class directories": (
        make_xml_layout("bus", "abc") | make_xml_layout("train", "defghij"),
        "2224e87e61d08145378aa1f9b4422e3e1b06651a1ab37928d61d476dcdc7540a",
        "dfj",
    ),
    "pooled COCO files": (
        make_pooled_coco_layout(),
        "4143469b55f042e19ae1f27704cc2bc41e083b41d54c29e94e308f901650e164",
        "cdfj",
    ),
    "repeated YOLO rows": (
        make_repeated_row_layout(),
        "da7bc88bf78763e12c6b059b3c8c34ffe2e16692fa8524ca96a1500873fc5dd7",
        "cdfj",
    ),
}


def write_format_1_run(layout):
    """Write the dataset `layout`, and inside it a format 1 run on it. Return the run directory and its test stems."""
    files, fingerprint, test_stems = LAYOUTS[layout]
    run_directory = Path("dataset/runs/old")
    write_files("dataset", files)
    shutil.copytree(ROOT / "tests/format_1", run_directory, ignore=shutil.ignore_patterns("data"))
    content = load_checkpoint_dict(run_directory / "last.pt")
    content["training"]["data"] = {"train": fingerprint}
    content["training"]["options"] |= {"voc_data_dir": (str(Path("dataset").absolute()),), "test_num": None}
    torch.save(content, run_directory / "last.pt")
    return run_directory, list(test_stems)


@pytest.fixture
def set_up_run(monkeypatch):
    """Return a function that returns the `TrainingSetup` of `fit` with its options, without training."""
    monkeypatch.setattr(Trainer, "run", lambda trainer, _writers: trainer.setup)
    return lambda **options: fit(TrainConfig(**options))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_format_1_run_resumes_and_evaluates_with_its_splits(layout, set_up_run):
    run_directory, test_stems = write_format_1_run(layout)
    config = EvalConfig(voc_data_dir="dataset", load_path=run_directory)
    trained_images = resolve_trained_images(load_checkpoint(run_directory).trained_images, run_directory, config)
    assert trained_images.entries
    assert get_image_stems(load_evaluation_split(config, (), "headers", trained_images).split) == test_stems

    data = set_up_run(resume=True, out=run_directory, max_steps=6).data
    assert get_image_stems(data.evaluation_splits["test"]) == test_stems
    assert data.trained_images == trained_images


@pytest.mark.parametrize("has_last_checkpoint", [True, False])
def test_fine_tuning_a_format_1_run_on_its_dataset_keeps_the_hold_out(has_last_checkpoint, set_up_run):
    run_directory, test_stems = write_format_1_run("only directory")
    load_path = run_directory if has_last_checkpoint else shutil.copy(run_directory / "last.pt", "model.pt")
    data = set_up_run(load_path=load_path, voc_data_dir="dataset", out="new").data
    assert get_image_stems(data.evaluation_splits["test"]) == test_stems
