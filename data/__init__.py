"""Dataset reading, validation, augmentation and batching."""
