"""The commands. Each imports what it needs when it runs, so that `--help` and option errors are fast."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

if not __package__:  # Run as a script: import this directory as the package `frcnn`.
    import importlib.util

    _spec = importlib.util.spec_from_file_location("frcnn", Path(__file__).resolve().with_name("__init__.py"))
    assert _spec is not None and _spec.loader is not None
    sys.modules["frcnn"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["frcnn"])

from frcnn.config import (
    CheckConfig,
    CompareConfig,
    DashboardConfig,
    DemoConfig,
    EvalConfig,
    ExplainConfig,
    ExportConfig,
    PredictConfig,
    ProfileConfig,
    TrainCommandConfig,
    TrainConfig,
)
from frcnn.utils import cli
from frcnn.utils.process import configure_malloc


def run_train(config: TrainCommandConfig) -> None:
    """Train a detector: by default, the paper's recipe on VOC2007."""
    flags = config.get_explicit_options(TrainConfig)
    if config.config:
        from frcnn.utils.config_files import load_config

        train_config = load_config(config.config, **flags)
    else:
        train_config = TrainConfig(**flags)

    from frcnn.trainer import fit

    fit(train_config)


def run_eval(config: EvalConfig) -> None:
    """Evaluate a checkpoint, or any detector's result files, on labeled images."""
    from frcnn import evaluator

    evaluator.evaluate(config)


def run_predict(config: PredictConfig, *source: str) -> None:
    """Detect objects in images, videos, directories, glob patterns, URLs or a camera (0)."""
    from frcnn.inference import predict_sources

    predict_sources(config, source)


def run_export(config: ExportConfig) -> None:
    """Write a detector as one ONNX file, which runs without PyTorch."""
    from frcnn import exporter

    exporter.export(config)


def run_profile(config: ProfileConfig) -> None:
    """Print a detector's parameters, GMACs and latency on this device, by stage."""
    from frcnn import profiler

    profiler.profile(config)


def run_compare(config: CompareConfig, *run: str) -> None:
    """Tabulate runs or `eval` outputs: the options that differ, metrics over seeds, and the mAP's interval."""
    from frcnn.utils.comparison.command import compare_results

    with redirect_stdout(sys.stderr):  # Only the table goes to stdout, so that it can be redirected to a file.
        table = compare_results(config, run)
    print(table, end="")


def run_demo(config: DemoConfig) -> None:
    """Generate a small dataset, train on it, evaluate and draw the detections, in a few minutes."""
    from frcnn.config import RuntimeConfig
    from frcnn.data.demo import make_demo_dataset
    from frcnn.trainer import fit
    from frcnn.utils.training.run_directory import create_demo_directory

    directory = create_demo_directory(config.out)
    test_image_paths = make_demo_dataset(directory / "data", config.seed)
    run_directory = fit(config.make_train_config(str(directory))).folder
    output_directory = str(run_directory / "pictures")
    predict_config = PredictConfig(**config.to_dict(RuntimeConfig), load_path=str(run_directory), out=output_directory)
    run_predict(predict_config, *map(str, test_image_paths))


def run_check(config: CheckConfig) -> None:
    """Validate a dataset directory, and report all errors and warnings."""
    from frcnn.checker import check_dataset

    check_dataset(config)


def run_explain(config: ExplainConfig, image: str) -> None:
    """Write a page that shows each stage of the detector on one image."""
    from frcnn.detector import Detector
    from frcnn.utils.reports.explain import write_explanation

    model = Detector.from_config(config.make_detector_config()).model if config.has_detector() else None
    write_explanation(image, config, model)


def run_dashboard(config: DashboardConfig) -> None:
    """Serve the visdom dashboard on localhost, with past runs loaded."""
    from frcnn.utils.writers.visdom.server import serve_dashboard

    serve_dashboard(config)


COMMANDS: dict[str, cli.Command] = {
    "train": run_train,
    "eval": run_eval,
    "predict": run_predict,
    "export": run_export,
    "profile": run_profile,
    "compare": run_compare,
    "demo": run_demo,
    "check": run_check,
    "explain": run_explain,
    "dashboard": run_dashboard,
}


def main() -> None:
    configure_malloc()
    cli.run_command(COMMANDS, sys.argv[1:])


if __name__ == "__main__":
    main()
