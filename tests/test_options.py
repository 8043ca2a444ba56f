"""Declaring, validating and copying options."""

import pickle
from dataclasses import FrozenInstanceError

import pytest

from frcnn import InputError, TrainConfig


def test_config_is_validated_frozen_and_records_explicit_options():
    with pytest.raises(InputError, match="did you mean --lr"):
        TrainConfig(lrr=1)
    config = pickle.loads(pickle.dumps(TrainConfig(min_size=600)))
    with pytest.raises(FrozenInstanceError):
        config.lr = 1
    merged = config.with_defaults({"min_size": 300, "max_size": 500})
    assert (merged.min_size, merged.max_size) == (600, 500)
