"""The manual's examples run, and its links and source paths exist."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from support import (
    ROOT,
    TINY_OPTIONS,
    find_free_port,
    load_checkpoint_dict,
    make_random_image,
    make_tiny_config,
    read_metrics,
    run_cli,
)

import frcnn
from frcnn import Detector, InputError, fit
from frcnn.model import backbones

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SECTIONS = re.split(r"^## ", (ROOT / "docs/modifying.md").read_text("utf-8"), flags=re.MULTILINE)[1:]
EXAMPLES = {
    section.partition("\n")[0]: re.search(r"```python\n(.*?)```", section, re.DOTALL)[1] for section in SECTIONS
}


def read_total_losses(run_directory):
    return [record["total_loss"] for record in read_metrics(run_directory)]


@pytest.fixture
def namespace(dataset_directory, disable_curves, monkeypatch):
    """Return the variables after the first example, in which a config describes a tiny model and three steps."""

    def make_config(voc_data_dir, **options):
        return make_tiny_config(dataset_directory, None, max_steps=3, test_num=0, **options)

    monkeypatch.setattr(frcnn, "TrainConfig", make_config, raising=False)
    variables = {}
    exec(EXAMPLES["The model"], variables)
    variables["unmodified_losses"] = read_total_losses(fit(variables["config"]).folder)
    return variables


def test_model_example(namespace):
    run_directory = namespace["result"].folder
    assert read_total_losses(run_directory) != namespace["unmodified_losses"]
    saved_weights = load_checkpoint_dict(run_directory / "model.pt")["weights"]
    torch.testing.assert_close(dict(namespace["detector"].model.state_dict()), saved_weights, rtol=0, atol=0)
    assert "backbone.conv5_3.1.weight" in saved_weights
    with pytest.raises(InputError, match=r"backbone\.conv5_1.*model="):
        Detector.load(run_directory)


def test_loss_example(namespace):
    exec(EXAMPLES["A loss"], namespace)
    first_step = read_metrics(namespace["result"].folder)[0]
    assert first_step["total_loss"] < namespace["unmodified_losses"][0] - 0.3
    assert Detector.load(namespace["result"].folder).classes == ("blue", "red")


def test_augmentation_example(namespace):
    exec(EXAMPLES["An augmentation"], namespace)
    losses = read_total_losses(namespace["result"].folder)
    assert losses != namespace["unmodified_losses"]
    assert losses == pytest.approx(namespace["unmodified_losses"], rel=0.2)


def test_writer_example(namespace):
    exec(EXAMPLES["A writer"], namespace)
    rows = np.loadtxt(namespace["result"].folder / "losses.csv", delimiter=",")
    assert rows.tolist() == [[step, loss] for step, loss in enumerate(namespace["unmodified_losses"], 1)]


def test_backend_example(namespace):
    expected = namespace["detector"].predict(make_random_image(96, 64))
    exec(EXAMPLES["A backend"], namespace)
    detector = Detector.from_model(namespace["detector"].model)
    assert type(detector.model.head.backend).__name__ == "InPlaceBackend"
    assert len(expected.boxes) > 0
    np.testing.assert_array_equal(detector.predict(make_random_image(96, 64)).boxes, expected.boxes)


def test_training_loop_example(namespace):
    example = EXAMPLES["Your own training loop"]
    assert len(example.splitlines()) <= 20
    exec(example, namespace)
    initial_weights = frcnn.build_model(namespace["config"]).state_dict()
    trained_weights = Detector.load("my_model.pt", device="cpu").model.state_dict()
    assert torch.equal(trained_weights["backbone.conv1_1.weight"], initial_weights["backbone.conv1_1.weight"])
    assert not torch.equal(trained_weights["head.score.weight"], initial_weights["head.score.weight"])
    assert list(namespace["losses"]) == ["rpn_loc_loss", "rpn_cls_loss", "roi_loc_loss", "roi_cls_loss"]


def test_backbone_example_needs_only_its_file(dataset_directory, monkeypatch, request):
    Path("backbones").mkdir()
    Path("backbones/resnet18.py").write_text(EXAMPLES["A backbone"])
    monkeypatch.setattr(backbones, "__path__", [*backbones.__path__, str(Path("backbones").resolve())])
    request.addfinalizer(lambda: sys.modules.pop(f"{backbones.__name__}.resnet18", None))
    pretrained_weights = torchvision.models.resnet18().state_dict()
    safetensors.torch.save_file(pretrained_weights, "resnet18.safetensors")

    options = TINY_OPTIONS | {"backbone": "resnet18", "pretrained_path": "resnet18.safetensors", "lr": 1e-12}
    del options["channels"]  # an option of VGG16
    run_cli("train", **options, voc_data_dir=dataset_directory, out="run", max_steps=2, port=find_free_port())
    weights = load_checkpoint_dict("run/model.pt")["weights"]
    torch.testing.assert_close(weights["backbone.layer3.1.conv2.weight"], pretrained_weights["layer3.1.conv2.weight"])
    run_cli("eval", load_path="run", voc_data_dir=dataset_directory, out="report")
    run_cli("check", backbone="resnet18", voc_data_dir=dataset_directory)
    run_cli("explain", dataset_directory / "JPEGImages/000.png", load_path="run")
    assert "model/backbones/resnet18.py" in Path("explained/index.html").read_text("utf-8")
    assert Path("report/comp4_det_test_red.txt").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_exist(page):
    text = page.read_text("utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target_path = page.parent / target if target else page
        assert target_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]
    if page.name != "reference.md":  # That page also names the reference's files.
        source_paths = set(re.findall(r"`((?:model|data|utils|tests|benchmarks)/[\w/.]*)`", text))
        assert {path for path in source_paths if not (ROOT / path).exists()} <= {"model/backbones/resnet18.py"}
