"""Fine-tuning a trained detector on other classes."""

import torch
from support import load_checkpoint_dict, make_tiny_config, make_voc_dataset

from frcnn import fit


def test_fine_tuning_keeps_the_output_rows_of_common_classes(run_directory, caplog):
    """The checkpoint's classes are blue and red, so rows 0 (the background) and 2 are kept."""
    dataset_directory = make_voc_dataset("other", names=("apple", "RED"))
    options = {"pretrained_path": None, "load_path": run_directory, "max_steps": 1, "lr": 1e-12, "test_num": 0}
    fit(make_tiny_config(dataset_directory, "run", **options))
    assert "Reinitialized: the head's outputs for apple." in caplog.text
    source = load_checkpoint_dict(run_directory / "model.pt")["weights"]
    adapted = load_checkpoint_dict("run/model.pt")["weights"]
    torch.testing.assert_close(adapted["head.fc6.weight"], source["head.fc6.weight"])
    torch.testing.assert_close(adapted["head.score.weight"][[0, 2]], source["head.score.weight"][[0, 2]])
    torch.testing.assert_close(adapted["head.loc.weight"][8:], source["head.loc.weight"][8:])
    assert not torch.allclose(adapted["head.score.weight"][1], source["head.score.weight"][1])
