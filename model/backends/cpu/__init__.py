"""Optimized float32 CPU kernels for the operations in `../base.py`. The algorithm does not depend on them.

In this package's shapes, C and K are a layer's input and output channels.
"""
