"""Adapting a trained detector's checkpoint to other classes or options, for fine-tuning."""

import logging
from dataclasses import replace

from ...config import ModelConfig
from ...data.classes import get_class_indices
from .format import Checkpoint

logger = logging.getLogger(__name__)

# The parameters that have rows for each class, with the number of rows per class.
SCORE_ROW_COUNTS = {"head.score.weight": 1, "head.score.bias": 1}
BOX_ROW_COUNTS = {"head.loc.weight": 4, "head.loc.bias": 4}


def adapt_checkpoint(
    source: Checkpoint, model_config: ModelConfig, class_names: tuple[str, ...], seed: int
) -> Checkpoint:
    """Return a checkpoint for `model_config` and `class_names`.

    It keeps every tensor of `source` whose shape matches, and the output rows of the background and of the classes
    that both have. `seed` initializes the rest.
    """
    target = Checkpoint(class_names, source.normalization, model_config, {}, trained_images=source.trained_images)
    shapes = target.get_expected_shapes()
    has_class_specific_boxes = not (model_config.shared_boxes or source.model_config.shared_boxes)
    row_counts = SCORE_ROW_COUNTS | (BOX_ROW_COUNTS if has_class_specific_boxes else {})
    kept_tensors = source.select_matching_tensors({name: shapes[name] for name in shapes.keys() - row_counts.keys()})
    state_dict = dict(replace(target, state_dict=kept_tensors).build_model(seed).state_dict())
    reinitialized_names = shapes.keys() - kept_tensors.keys() - row_counts.keys()
    reinitialized_layers = sorted({name.rpartition(".")[0] or name for name in reinitialized_names})

    can_copy_rows = all(
        name in source.state_dict and source.state_dict[name].shape[1:] == shapes[name][1:] for name in row_counts
    )
    source_indices = get_class_indices(class_names, source.class_names if can_copy_rows else ())
    if can_copy_rows:
        target_rows, source_rows = [0], [0]  # Row 0 is the background, so class i has row i + 1.
        for target_index, source_index in enumerate(source_indices):
            if source_index >= 0:
                target_rows.append(target_index + 1)
                source_rows.append(source_index + 1)
        for name, row_count in row_counts.items():
            source_tensor = source.state_dict[name].unflatten(0, (-1, row_count))
            state_dict[name].unflatten(0, (-1, row_count))[target_rows] = source_tensor[source_rows]

    if new_classes := [name for name, index in zip(class_names, source_indices, strict=True) if index < 0]:
        reinitialized_layers.append(f"the head's outputs for {', '.join(new_classes)}")
    if reinitialized_layers:
        logger.info(f"Reinitialized: {'; '.join(reinitialized_layers)}. All other weights are the checkpoint's.")
    else:
        logger.info("All weights are the checkpoint's.")
    if source.modified_modules:
        names = "; ".join(source.modified_modules)
        logger.warning(
            f"the checkpoint's model had the modified modules {names}. To keep them, repeat them and pass model="
        )
    return replace(target, state_dict=state_dict)
