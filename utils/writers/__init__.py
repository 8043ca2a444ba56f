"""Writers record a training run: the interface in `base.py`, then one module for each."""
