"""Factories of small datasets and models, and helpers that run commands and read run directories."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pytest
import torch
from PIL import Image

from frcnn import TrainConfig, fit
from frcnn.config import ModelConfig, resolve_config
from frcnn.data.samples import make_training_sample, prepare_image
from frcnn.model.backbones.vgg16 import CONV_NAMES
from frcnn.model.backends.base import Backend
from frcnn.model.faster_rcnn import FasterRCNN
from frcnn.train import COMMANDS
from frcnn.trainer import TrainingStep
from frcnn.utils import cli

ROOT = Path(__file__).resolve().parents[1]
CPU = torch.device("cpu")
TINY_MODEL = {
    "channels": (4, 4, 8, 8, 8),
    "fc_size": 16,
    "min_size": 64,
    "max_size": 128,
    "anchor_scales": (1, 2, 3),
    "min_proposal_size": 4,
    "roi_samples": 16,
    "test_post_nms": 20,
}
TINY_OPTIONS = TINY_MODEL | {"pretrained_path": "random", "device": "cpu", "kernels": "plain"}
# timm's test_resnet has 0.5 million weights.
TINY_FPN_MODEL = {name: value for name, value in TINY_MODEL.items() if name != "channels"} | {
    "backbone": "test_resnet_fpn",
    "fpn_channels": 8,
    "anchor_scales": (4,),
    "train_pre_nms": 100,
    "test_pre_nms": 30,
}
MODERN_FLAGS = ["roi_align", "shared_boxes", "edge_anchors", "balance", "box_voting", "joint_scores"]
MODERN_MODEL = dict.fromkeys(MODERN_FLAGS, True) | {"jittered_rois": 32}
COLORS = {"blue": (30, 30, 230), "red": (230, 30, 30)}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def make_tiny_config(dataset_directory, output_directory, **options):
    run_options = {"voc_data_dir": dataset_directory, "out": output_directory, "port": find_free_port()}
    return TrainConfig(**TINY_OPTIONS | run_options | options)


def make_tiny_model(class_count=2, backend=None, **options):
    class_names = ["blue", "red"] if class_count == 2 else [f"class {index}" for index in range(class_count)]
    model = FasterRCNN(ModelConfig(**TINY_MODEL | options), class_names)
    return model.init_weights(seed=1).set_backend(backend or Backend())


def make_tiny_fpn_model(**options):
    config = resolve_config(ModelConfig(**TINY_FPN_MODEL | options))
    return FasterRCNN(config, ["blue", "red"]).init_weights(seed=1)


def randomize_batch_norms(model):
    """Give every BatchNorm of `model` random values, so that it changes its input and makes zero padding nonzero."""
    state_dict = model.state_dict()
    for prefix in [name.removesuffix("running_var") for name in state_dict if name.endswith("running_var")]:
        state_dict[f"{prefix}weight"].uniform_(0.4, 0.9)
        state_dict[f"{prefix}bias"].normal_(0, 0.1)
        state_dict[f"{prefix}running_mean"].normal_(0, 0.1)
        state_dict[f"{prefix}running_var"].uniform_(0.5, 1.5)
    return model


def make_random_image(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def make_tiny_sample(width=96, height=64, boxes=((10, 10, 50, 40),), seed=0, config=None):
    image = prepare_image(make_random_image(width, height, seed), config or ModelConfig(**TINY_MODEL))
    return make_training_sample(f"image{seed}", image, np.array(boxes, float).reshape(-1, 4), [0] * len(boxes), seed)


def make_voc_xml(objects=(("car", (11, 21, 51, 41)),), size=(96, 64)):
    """Return a VOC annotation. `objects` are (name, 1-based box) or (name, box, difficult)."""
    text = f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    for name, box, *difficult in objects:
        coordinates = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
        corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in coordinates)
        text += f"<object><name>{escape(name)}</name><difficult>{sum(difficult)}</difficult>"
        text += f"<bndbox>{corners}</bndbox></object>"
    return text + "</annotation>"


def write_files(root, files):
    """Write `files` under `root`: text, bytes or pixels by relative path. None writes a unique 96 x 64 image."""
    for index, (name, content) in enumerate(files.items()):
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None or isinstance(content, np.ndarray):
            Image.fromarray(make_random_image(96, 64, index) if content is None else content).save(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def make_voc_dataset(root, train_count=6, test_count=3, names=("blue", "red")):
    """Write `train_count` + `test_count` images of colored squares on noise, as VOC. Image 1 has no objects."""
    rng = np.random.default_rng(0)
    image_count = train_count + test_count
    files = {}
    for index in range(image_count):
        width, height = [(96, 64), (64, 80), (75, 64)][index % 3]
        pixels = make_random_image(width, height, index) // 4 + 96
        objects = []
        if index != 1:
            x, y, side = rng.integers([2, 2, 24], [26, 26, 36]).tolist()
            pixels[y : y + side, x : x + side] = list(COLORS.values())[index % 2]
            objects = [(names[index % len(names)], (x + 1, y + 1, x + side + 1, y + side + 1))]
        files[f"JPEGImages/{index:03}.png"] = pixels
        files[f"Annotations/{index:03}.xml"] = make_voc_xml(objects, (width, height))
    for split, indices in (("trainval", range(train_count)), ("test", range(train_count, image_count))):
        files[f"ImageSets/Main/{split}.txt"] = "".join(f"{index:03}\n" for index in indices)
    return write_files(root, files)


def format_flags(**options):
    return [
        f"--{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in options.items()
    ]


def run_cli(*arguments, **options):
    """Run a command in this process."""
    cli.run_command(COMMANDS, [*map(str, arguments), *format_flags(**options)])


def get_cli_error(*arguments, **options):
    """Run a command that must fail, and return its error message."""
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*arguments, **options)
    assert str(exit_info.value.code).startswith("error: ")
    return exit_info.value.code


def start_cli_process(*arguments, launcher=(), **options):
    """Run `python train.py ...` in a subprocess, in a new session."""
    command = [sys.executable, *launcher, str(ROOT / "train.py"), *map(str, arguments), *format_flags(**options)]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "PYTHONWARNINGS": "error::FutureWarning,error::DeprecationWarning",
    }
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment, start_new_session=True
    )


def wait_for_process(process, timeout=240):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def interrupt_training(config, step_count):
    """Call `fit(config)`, and raise SIGINT so that it saves and exits after `step_count` more steps."""
    original_run = TrainingStep.run
    step_counter = itertools.count(1)

    def run_and_raise_sigint(*args):
        if next(step_counter) == step_count:
            signal.raise_signal(signal.SIGINT)
        return original_run(*args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(TrainingStep, "run", run_and_raise_sigint)
        fit(config)


def read_metrics(run_directory):
    return [json.loads(line) for line in Path(run_directory, "metrics.jsonl").read_text("utf-8").splitlines()]


def read_step_numbers(run_directory):
    return [record["step"] for record in read_metrics(run_directory) if "step" in record]


def load_checkpoint_dict(path):
    return torch.load(path, weights_only=True)


def assert_same_weights(first, second):
    torch.testing.assert_close(
        *(load_checkpoint_dict(Path(run, "model.pt"))["weights"] for run in (first, second)), rtol=0, atol=0
    )


def make_reference_state_dict(model, dropout=False):
    """Return the weights of `model` with the reference's keys and layouts."""
    reference_state_dict = {}
    indices = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
    layers = {f"backbone.{name}": f"extractor.{i}" for name, i in zip(CONV_NAMES, indices, strict=True)}
    layers |= {"rpn.conv": "rpn.conv1", "head.loc": "head.cls_loc", "head.fc6": "head.classifier.0"}
    layers |= {"head.fc7": f"head.classifier.{3 if dropout else 2}"}
    for name, tensor in model.state_dict().items():
        layer, kind = name.rsplit(".", 1)
        if layer.endswith("loc"):
            tensor = tensor[torch.arange(len(tensor)) ^ 1]  # Swap x and y.
        if "fc" in layer and kind == "weight":
            tensor = tensor.T
        reference_state_dict[f"{layers.get(layer, layer)}.{kind}"] = tensor
    return reference_state_dict


def compute_pycocotools_stats(dataset, rows, category_id=None):
    """Return pycocotools' six APs on `dataset`, for `rows` of image id, x, y, width, height, score and category id.

    With `category_id`, they are those of that category alone.
    """
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    coco_gt = COCO()
    coco_gt.dataset = dataset | {"info": {}}
    coco_gt.createIndex()
    evaluator = COCOeval(coco_gt, coco_gt.loadRes(rows), "bbox")
    if category_id is not None:
        evaluator.params.catIds = [category_id]
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats[:6].tolist()
