"""Backends: the plain operations in `base.py`, and optimized replacements that nothing else in `model/` needs."""
