"""The baseline: torchvision's FasterRCNN with frcnn's VGG16, weights, anchors and RoI counts; or its own ResNet-50 FPN.

It does not import frcnn. As a script it is the equivalent of frcnn's commands:

    torchvision_runner.py VARIANT DEVICE WEIGHTS_PATH predict|eval|train DATA_DIRECTORY IMAGE_COUNT OUTPUT_DIRECTORY
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.datasets import VOCDetection
from torchvision.io import ImageReadMode, decode_image, write_jpeg
from torchvision.models import vgg
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import MultiScaleRoIAlign, batched_nms, roi_pool
from torchvision.utils import draw_bounding_boxes

FLOAT32_VARIANTS = ("plain", "channels-last")  # Every variant but "plain" is channels-last with a fused optimizer.
AUTOCAST_VARIANT = "autocast"  # CUDA only
NEGLIGIBLE_LR = 1e-9  # The weights stay the same, so that every timed step does the same work.
CLASS_COUNT = 21  # VOC's, with the background
FPN_BACKBONE = "resnet50_fpn"
STRIDE = 16
FPN_STRIDES = (4, 8, 16, 32, 64)
POOL_SIZE = 7
BACKBONE_CHANNELS = 512
FC_SIZE = 4096
VISUALIZATION_SCORE_THRESH = 0.7

type BoxList = list[list[float]]  # x1, y1, x2, y2 of the objects in one image


class RoIPool(nn.Module):
    """The paper's RoI pooling, with the interface of `MultiScaleRoIAlign`."""

    output_size = (POOL_SIZE, POOL_SIZE)

    def forward(self, features: dict[str, Tensor], boxes: list[Tensor], _image_sizes: object) -> Tensor:
        return roi_pool(features["0"], boxes, POOL_SIZE, 1 / STRIDE)


def read_options(weights_path: Path) -> dict[str, Any]:
    """Return the options of frcnn's `train` that `inputs.write_weights` wrote beside `weights_path`."""
    return json.loads(weights_path.with_name("options.json").read_text("utf-8"))


def build_anchor_generator(options: dict[str, Any]) -> AnchorGenerator:
    strides = FPN_STRIDES if options["backbone"] == FPN_BACKBONE else (STRIDE,)
    sizes = tuple(tuple(stride * scale for scale in options["anchor_scales"]) for stride in strides)
    return AnchorGenerator(sizes, (options["anchor_ratios"],) * len(strides))


def build_fpn_model(options: dict[str, Any]) -> FasterRCNN:
    """Return `fasterrcnn_resnet50_fpn` as it is built for pretrained weights, with the image sizes of `options`."""
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None)  # frozen BatchNorm, 3 trainable stages
    return FasterRCNN(backbone, CLASS_COUNT, options["min_size"], options["max_size"])


def build_model(options: dict[str, Any]) -> FasterRCNN:
    """Return torchvision's model, with those of frcnn's `options` that change the amount of computation."""
    if options["backbone"] == FPN_BACKBONE:
        return build_fpn_model(options)
    backbone = vgg.make_layers(vgg.cfgs["D"])[:30]  # without the last pooling layer
    convs = [layer for layer in backbone if isinstance(layer, nn.Conv2d)]
    for conv in convs[: options["frozen_convs"]]:
        conv.requires_grad_(False)
    backbone.out_channels = BACKBONE_CHANNELS
    model = FasterRCNN(
        backbone,
        num_classes=CLASS_COUNT,
        min_size=options["min_size"],
        max_size=1000,
        size_divisible=1,
        rpn_anchor_generator=build_anchor_generator(options),
        rpn_pre_nms_top_n_train=12_000,
        rpn_post_nms_top_n_train=options["train_post_nms"],
        rpn_pre_nms_top_n_test=6000,
        rpn_post_nms_top_n_test=options["test_post_nms"],
        box_batch_size_per_image=options["roi_samples"],
        box_nms_thresh=options["nms_thresh"],
        box_detections_per_img=6000,
    )
    roi_heads = model.roi_heads
    roi_heads.box_roi_pool = MultiScaleRoIAlign(["0"], POOL_SIZE, 2) if options["roi_align"] else RoIPool()
    roi_heads.box_head.fc6 = nn.Linear(BACKBONE_CHANNELS * POOL_SIZE**2, FC_SIZE)
    roi_heads.box_head.fc7 = nn.Linear(FC_SIZE, FC_SIZE)
    roi_heads.box_predictor.cls_score = nn.Linear(FC_SIZE, CLASS_COUNT)
    roi_heads.box_predictor.bbox_pred = nn.Linear(FC_SIZE, 4 * CLASS_COUNT)
    return model


def convert_state_dict(frcnn_state_dict: dict[str, Tensor], options: dict[str, Any]) -> dict[str, Tensor]:
    """Return `frcnn_state_dict` for `build_model(options)`. Both models list their layers in the same order."""
    state_dict = dict(frcnn_state_dict)
    if options["shared_boxes"]:  # torchvision's box regression is always class-specific.
        for name in ("head.loc.weight", "head.loc.bias"):
            state_dict[name] = torch.cat([state_dict[name]] * CLASS_COUNT)
    for name in ("rpn.score.weight", "rpn.score.bias"):  # torchvision's RPN has one logit per anchor, not two.
        state_dict[name] = state_dict[name][1::2] - state_dict[name][::2]
    for name in ("head.fc6.weight", "head.fc7.weight"):
        state_dict[name] = state_dict[name].T
    with torch.device("meta"):
        torchvision_names = list(build_model(options).state_dict())
    return {name: tensor.contiguous() for name, tensor in zip(torchvision_names, state_dict.values(), strict=True)}


def parse_gt_boxes(voc_target: dict[str, Any]) -> BoxList:
    """Return the boxes in `voc_target`, an annotation from `VOCDetection`."""
    corner_names = ("xmin", "ymin", "xmax", "ymax")
    voc_objects = voc_target["annotation"]["object"]
    return [[float(voc_object["bndbox"][name]) for name in corner_names] for voc_object in voc_objects]


def write_visualization(image_path: str, prediction: dict[str, list], output_path: Path) -> None:
    """Draw the high-scoring boxes of `prediction` on the image in `image_path`, and save it as `output_path`."""
    boxes = torch.tensor(prediction["boxes"], dtype=torch.float32).view(-1, 4)
    scores = torch.tensor(prediction["scores"], dtype=torch.float32)
    boxes = boxes[scores > VISUALIZATION_SCORE_THRESH]
    image = decode_image(image_path, ImageReadMode.RGB)
    write_jpeg(draw_bounding_boxes(image, boxes) if len(boxes) else image, str(output_path))


class TorchvisionRunner:
    """Inference and training with torchvision's model, from image files."""

    def __init__(self, variant: str, device: str, weights_path: Path) -> None:
        options = read_options(weights_path)
        self.device = torch.device(device)
        self.use_autocast = variant == AUTOCAST_VARIANT
        with torch.device("meta"):  # This skips initialization, so it is the fastest way to load.
            self.model = build_model(options)
        self.model.load_state_dict(torch.load(weights_path, weights_only=True), assign=True)
        self.model.rpn.anchor_generator = build_anchor_generator(options)  # The first one has meta tensors.
        self.model.to(device, memory_format=torch.contiguous_format if variant == "plain" else torch.channels_last)

        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        optimizer_class = torch.optim.Adam if options["use_adam"] else partial(torch.optim.SGD, momentum=0.9)
        fused = None if variant == "plain" else True
        self.optimizer = optimizer_class(parameters, NEGLIGIBLE_LR, weight_decay=options["weight_decay"], fused=fused)

    def _read_images(self, image_paths: list[str]) -> list[Tensor]:
        return [decode_image(path, ImageReadMode.RGB).to(self.device) / 255 for path in image_paths]

    def _make_autocast_context(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_autocast)

    def set_min_size(self, min_size: int) -> None:
        self.model.transform.min_size = (min_size,)

    def predict_batch(self, image_paths: list[str]) -> list[dict[str, list]]:
        """Return the boxes, labels and scores for `image_paths`, from one forward pass."""
        self.model.eval()
        with torch.inference_mode(), self._make_autocast_context():
            outputs = self.model(self._read_images(image_paths))
            return [{name: tensor.tolist() for name, tensor in output.items()} for output in outputs]

    def _predict_image(self, image: Tensor) -> dict[str, Tensor]:
        """Return the detections in `image`, (3, height, width) uint8, on the CPU."""
        self.model.eval()
        with torch.inference_mode(), self._make_autocast_context():
            [output] = self.model([image.to(self.device) / 255])
        return {name: tensor.cpu() for name, tensor in output.items()}

    def annotate_video(self, video_path: str, output_path: Path) -> None:
        """Write the video in `video_path` to `output_path`, with boxes, by the encoder settings of frcnn."""
        import av  # The other jobs' times would include the import.

        with av.open(video_path) as source, av.open(output_path, "w") as target:
            stream = target.add_stream("libx264", 25, {"preset": "veryfast", "crf": "21", "bf": "0"})
            source_codec = source.streams.video[0].cctx
            stream.cctx.width, stream.cctx.height = source_codec.width, source_codec.height
            for frame in source.decode(video=0):
                image = torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1)
                output = self._predict_image(image)
                boxes = output["boxes"][output["scores"] > VISUALIZATION_SCORE_THRESH].float()
                image = draw_bounding_boxes(image, boxes) if len(boxes) else image
                target.mux(stream.encode(av.VideoFrame.from_ndarray(image.permute(1, 2, 0).numpy(), "rgb24")))
            target.mux(stream.encode())

    def predict_tiles(self, image_path: str, windows: list[tuple[int, int, int, int]]) -> Tensor:
        """Return the boxes in the whole image and in `windows`, squares of the model's `min_size`, merged by NMS."""
        image = decode_image(image_path, ImageReadMode.RGB)
        outputs = [self._predict_image(image)]
        for x1, y1, x2, y2 in windows:
            output = self._predict_image(image[:, y1:y2, x1:x2])
            outputs.append(output | {"boxes": output["boxes"] + torch.tensor([x1, y1, x1, y1])})
        boxes, scores, labels = (
            torch.cat([output[name] for output in outputs]) for name in ("boxes", "scores", "labels")
        )
        return boxes[batched_nms(boxes.float(), scores.float(), labels, self.model.roi_heads.nms_thresh)]

    def train_batch(self, image_paths: list[str], gt_boxes: list[BoxList]) -> None:
        """Run one optimizer step on `image_paths`. All of `gt_boxes` have the first class."""
        targets = []
        for image_boxes in gt_boxes:
            boxes = torch.tensor(image_boxes, dtype=torch.float32, device=self.device).view(-1, 4)
            targets.append({"boxes": boxes, "labels": torch.ones_like(boxes[:, 0], dtype=torch.int64)})
        self.model.train()
        with self._make_autocast_context():
            losses = self.model(self._read_images(image_paths), targets)
            loss = sum(losses.values())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def run_job(self, job: str, data_directory: Path, image_count: int, output_directory: Path) -> None:
        """Run `job` on the first `image_count` images of a VOC dataset. "eval" computes no mAP."""
        dataset = VOCDetection(data_directory, "2007", "trainval" if job == "train" else "test")
        predictions = []
        for index, image_path in enumerate(dataset.images[:image_count]):
            if job == "train":
                _, voc_target = dataset[index]
                self.train_batch([image_path], [parse_gt_boxes(voc_target)])
                continue
            predictions += self.predict_batch([image_path])
            if job == "predict":
                write_visualization(image_path, predictions[-1], output_directory / f"{index}.jpg")
        if job == "train":
            checkpoint = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save(checkpoint, output_directory / "last.pt")
        (output_directory / "detections.json").write_text(json.dumps(predictions), "utf-8")


def main() -> None:
    variant, device, weights_path, job, data_directory, image_count, output_directory = sys.argv[1:]
    runner = TorchvisionRunner(variant, device, Path(weights_path))
    runner.run_job(job, Path(data_directory), int(image_count), Path(output_directory))


if __name__ == "__main__":
    main()
