"""The parts of a training run that `trainer.py` combines."""
