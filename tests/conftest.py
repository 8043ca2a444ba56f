import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import make_tiny_config, make_tiny_model, make_voc_dataset

from frcnn import fit
from frcnn.config import TORCHVISION_NORMALIZATION
from frcnn.model.backbones import dinov2_small
from frcnn.model.backbones.vgg16 import CONV_NAMES
from frcnn.utils.checkpoint.format import Checkpoint

settings.register_profile(
    "quick", max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # The CUDA kernels then run on NumPy.


def pytest_collection_modifyitems(items):
    skip_reasons = {
        "cuda": not torch.cuda.is_available() and "no CUDA device",
        "real": not os.environ.get("FRCNN_SHARED") and "FRCNN_SHARED is not set",
        "slow": not os.environ.get("FRCNN_SLOW") and "FRCNN_SLOW is not set",
    }
    for item in items:
        for marker, reason in skip_reasons.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True, scope="session")
def _isolate_session(tmp_path_factory):
    """Keep the session's fixtures out of the user's run registry, and within this worker's part of the CPU."""
    worker_count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    torch.set_num_threads(max(1, torch.get_num_threads() // worker_count))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _skip_figures(request, monkeypatch):
    """Skip the figure files, which would dominate the duration of a tiny run or evaluation."""
    if not request.node.get_closest_marker("figures"):
        monkeypatch.setattr("frcnn.utils.writers.curves.draw_losses", lambda *arguments: None)
        monkeypatch.setattr("frcnn.utils.evaluation.output.write_evaluation_figures", lambda *arguments: None)
        monkeypatch.setattr("frcnn.utils.comparison.command.write_comparison_figure", lambda *arguments: None)


@pytest.fixture(autouse=True)
def _isolate_test(request, tmp_path, tmp_path_factory, monkeypatch):
    """Run each test in `tmp_path` with a fixed seed, and on one thread, where tiny models are faster."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "states" / tmp_path.name))
    thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count if request.node.get_closest_marker("real") else 1)
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # CUDA's fp32 then matches the CPU's.
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def disable_curves(monkeypatch):
    """Skip drawing curves.png, which dominates the duration of a tiny run."""
    monkeypatch.setattr("frcnn.utils.writers.curves.draw_curves", lambda history, path: None)


@pytest.fixture
def shrink_dinov2(monkeypatch):
    """Give `dinov2_small` two narrow transformer blocks and a narrow neck."""
    for name, value in {"TOKEN_CHANNELS": 64, "BLOCK_COUNT": 2, "OUTPUT_BLOCKS": (1, 2)}.items():
        monkeypatch.setattr(dinov2_small, name, value)
    monkeypatch.setattr(dinov2_small.DINOv2SmallBackbone, "out_channels", 16)


@pytest.fixture(scope="session")
def dataset_directory(tmp_path_factory):
    return make_voc_dataset(tmp_path_factory.mktemp("squares"))


@pytest.fixture(scope="session")
def run_directory(dataset_directory, tmp_path_factory):
    """Return the run directory of a completed run of 2 epochs of 6 steps."""
    return fit(make_tiny_config(dataset_directory, tmp_path_factory.mktemp("run"), epoch=2, plot_every=3)).folder


@pytest.fixture(scope="session")
def trained_run_directory(tmp_path_factory):
    """Return the run directory of a detector that has converged on its `data` subdirectory (11 test images).

    The trained weights depend on the processor's rounding, so the recipe must reach its mAP with a margin for any seed.
    """
    run_directory = tmp_path_factory.mktemp("trained")
    options = {"channels": (8, 16, 16, 16, 16), "fc_size": 64}
    options |= {"min_size": 128, "max_size": 256, "anchor_scales": (3, 4, 5)}  # A square spans 3 to 4 feature cells.
    # Averaging many proposals keeps a box stable when a rounding error changes which proposal scores highest.
    options |= {"box_voting": True, "test_post_nms": 100, "rpn_nms_thresh": 0.9}
    options |= {"joint_scores": True}  # The objectness factor keeps background scores below `score_thresh`.

    # An identity component in each convolution propagates the color, which determines the class, through 13 layers.
    model = make_tiny_model(**options)
    state_dict = model.state_dict()
    for name in CONV_NAMES[1:]:
        weight = state_dict[f"backbone.{name}.weight"]
        weight.mul_(0.6).add_(torch.nn.init.dirac_(torch.empty_like(weight)), alpha=0.8)
    initial_path = tmp_path_factory.mktemp("initial_weights") / "model.pt"
    Checkpoint(("blue", "red"), TORCHVISION_NORMALIZATION, model.config, state_dict).save(initial_path)

    options |= {"load_path": initial_path, "pretrained_path": None, "frozen_convs": 0, "scale_jitter": 0.2}
    options |= {"use_adam": True, "schedule": "cosine", "new_lr_factor": 3, "max_steps": 500, "eval_every": 99}
    options |= {"edge_anchors": True, "rpn_positive_iou": 0.5, "train_post_nms": 50}
    options |= {"roi_samples": 32, "jittered_rois": 64, "roi_positive_share": 0.5}
    return fit(make_tiny_config(make_voc_dataset(run_directory / "data", 60, 11), run_directory, **options)).folder
