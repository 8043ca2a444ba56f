"""The options and weights of a run that starts from `--load_path`."""

import pytest
import torch
from support import (
    TINY_OPTIONS,
    find_free_port,
    load_checkpoint_dict,
    run_cli,
)

from frcnn import Detector

pytestmark = pytest.mark.usefixtures("disable_curves")


def test_fine_tuning_keeps_compatible_weights_and_checkpoint_bound_options(dataset_directory, run_directory, caplog):
    options = {
        "voc_data_dir": dataset_directory,
        "max_steps": 1,
        "lr": 1e-12,
        "test_num": 0,
        "device": "cpu",
        "port": find_free_port(),
    }
    run_cli("train", load_path=run_directory, recipe="modern", out="tuned", **options)
    torch.testing.assert_close(
        load_checkpoint_dict("tuned/model.pt")["weights"], load_checkpoint_dict(run_directory / "model.pt")["weights"]
    )
    assert load_checkpoint_dict("tuned/model.pt")["settings"]["min_size"] == TINY_OPTIONS["min_size"]
    run_cli("train", load_path=run_directory, shared_boxes=True, out="shared", **options)
    assert "Reinitialized: head.loc." in caplog.text
    run_cli("train", load_path="shared", classes="red", out="red", **options)
    torch.testing.assert_close(
        *(load_checkpoint_dict(f"{name}/model.pt")["weights"]["head.loc.weight"] for name in ("shared", "red"))
    )
    assert Detector.load("red").classes == ("red",)
