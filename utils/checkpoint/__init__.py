"""Weights on disk: our checkpoints, the reference's, and pretrained backbones."""
