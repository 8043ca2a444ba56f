"""Backbones: the interface in `base.py`, VGG16, DINOv2, and a feature pyramid on a model from timm."""
