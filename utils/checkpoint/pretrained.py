"""The pretrained backbone weights from which a new run starts."""

import logging
from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

from ...config import CAFFE_NORMALIZATION, FPN_SUFFIX, TORCHVISION_NORMALIZATION, ModelConfig, TrainConfig
from ...data.download import describe_download_error
from ...model.backbones.base import get_backbone_class
from ...options import InputError
from .conversion import convert_state_dict
from .format import Checkpoint
from .reference import has_torchvision_weights
from .tensor_files import read_tensor_file

logger = logging.getLogger(__name__)

HUB_FILE_NAME = "model.safetensors"
MAX_HUB_TIMEOUT_SECONDS = 24 * 3600


def find_cached_weights(hub_id: str) -> Path | None:
    """Return the path of the weights of `hub_id` in the Hugging Face cache, or None if they are not there."""
    cached_path = try_to_load_from_cache(hub_id, HUB_FILE_NAME)
    return Path(cached_path) if isinstance(cached_path, str) else None


def fetch_hub_weights(hub_id: str, offline_advice: str, revision: str | None = None) -> Path:
    """Return the weights file of `hub_id`, from the cache or a download.

    `offline_advice` follows the error of a download. `revision` is a commit of the repository, by default the newest.
    """
    if revision is None and (cached_path := find_cached_weights(hub_id)):
        return cached_path
    logger.info(f"Downloading the pretrained weights from huggingface.co/{hub_id}")
    # A mirror's setup may make this practically infinite, but httpcore2 raises OverflowError above 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_TIMEOUT_SECONDS)
    try:
        return Path(hf_hub_download(hub_id, HUB_FILE_NAME, revision=revision))
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        raise InputError(
            f"the pretrained weights could not be downloaded: {describe_download_error(error)}.\n{offline_advice}"
        ) from None


def load_pretrained_backbone(config: TrainConfig, class_names: tuple[str, ...]) -> Checkpoint:
    """Return a checkpoint for `config` and `class_names` whose state dict has only the pretrained layers."""
    pretrained = get_backbone_class(config.backbone).get_pretrained_config(config.backbone)
    is_caffe = bool(config.caffe_pretrain or config.caffe_pretrain_path)
    normalization = pretrained.normalization if pretrained else TORCHVISION_NORMALIZATION
    model_config = ModelConfig(**config.to_dict(ModelConfig))
    checkpoint = Checkpoint(class_names, CAFFE_NORMALIZATION if is_caffe else normalization, model_config, {})

    weights_option = config.caffe_pretrain_path or config.pretrained_path
    if weights_option == "random" or not (pretrained or weights_option):
        return checkpoint
    if pretrained is None:
        raise InputError(f"{weights_option}: --backbone={config.backbone} has no key map for pretrained weights")
    if weights_option:
        path = Path(weights_option).expanduser()
    elif pretrained.hub_id:
        advice = f"Download {HUB_FILE_NAME} from huggingface.co/{pretrained.hub_id} and pass it as --pretrained_path."
        path = fetch_hub_weights(pretrained.hub_id, advice)
    else:
        raise InputError(
            f"--backbone={config.backbone} has no weights on the hub; pass --pretrained_path=FILE or random"
        )

    state_dict = convert_state_dict(read_tensor_file(path), pretrained.key_map)
    expected_shapes = checkpoint.get_expected_shapes()
    for name, shape in expected_shapes.items():
        if not pretrained.has_parameter(name):
            continue
        if name not in state_dict:
            raise InputError(
                f"{path}: it has no weights for {name} of --backbone={config.backbone} "
                "(pass a trained detector as --load_path)"
            )
        if state_dict[name].shape != shape:
            advice = f"These are not the weights of --backbone={config.backbone}"
            if config.backbone == "vgg16":
                advice = "Other values of --channels and --fc_size need --pretrained_path=random"
            raise InputError(
                f"{path}: {name} has shape {tuple(state_dict[name].shape)}, expected {tuple(shape)}. {advice}"
            )
    # A frozen BatchNorm has no batch counter. Any other unexpected key is of a deeper model of the same family.
    state_dict = {name: tensor for name, tensor in state_dict.items() if not name.endswith(".num_batches_tracked")}
    if config.backbone.endswith(FPN_SUFFIX) and (unexpected_keys := state_dict.keys() - expected_shapes.keys()):
        raise InputError(f"{path}: it has weights for {min(unexpected_keys)}, which --backbone={config.backbone} lacks")
    if is_caffe and has_torchvision_weights(state_dict):
        raise InputError(f"{path}: these are torchvision's weights, not Caffe's; pass them as --pretrained_path alone")
    return replace(checkpoint, state_dict=state_dict)
