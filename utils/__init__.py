"""Infrastructure that supports the model: checkpoints, metrics, export, reports, writers and the command line."""
