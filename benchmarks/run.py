"""Time frcnn and torchvision's Faster R-CNN alternately, and print a table of ratios. See docs/speed.md."""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property, partial
from pathlib import Path

import inputs
import torch
from inputs import DEFAULT_IMAGE_SIZE
from runners import FRCNN_RUNNER_NAME, Measurement, RunnerProcess, RunnerSpec, measure_command
from torchvision_runner import AUTOCAST_VARIANT, FLOAT32_VARIANTS, FPN_BACKBONE

from frcnn import TrainConfig
from frcnn.config import resolve_config
from frcnn.data.tiles import get_tile_windows
from frcnn.data.transforms import Size
from frcnn.utils.checkpoint.format import Checkpoint

PART_NAMES = ["predict", "train", "modern", "exported", "jobs", "fpn", "video", "tiles"]
# The height x width after resizing -> the original (width, height), and min_size.
INPUT_SIZES = {
    "300x400": (DEFAULT_IMAGE_SIZE, 300),
    "600x800": (DEFAULT_IMAGE_SIZE, 600),
    "901x600": ((333, 500), 600),
    "600x1000": ((500, 300), 600),
}
MODERN_DATASET_SIZES = {"modern, 600x800": 5011, "modern on a small set, 480x640": 300}  # These select the recipe.
CUDA_CALLS_PER_ROUND = 20
VIDEO_SIZE = (1280, 720)
TILED_IMAGE_SIZE = (1050, 1000)


def compare_runners(
    row_name: str, measure_functions: dict[str, Callable[[], Measurement]], round_count: int, warmup_count: int
) -> None:
    """Print one row of the table. Every runner runs once per round, so that other load on the machine affects all.

    Args:
        row_name: the first cell.
        measure_functions: a runner's name -> a function that measures it once.
        round_count: the number of rounds of which the median time is printed.
        warmup_count: the number of discarded rounds before those.
    """
    rounds = []
    for _ in range(warmup_count + round_count):
        rounds.append({name: measure() for name, measure in measure_functions.items()})
    measurements = {name: [results[name] for results in rounds[warmup_count:]] for name in measure_functions}
    seconds = {name: statistics.median(value.seconds for value in values) for name, values in measurements.items()}
    peak_gb = {name: max(value.peak_gb for value in values) for name, values in measurements.items()}
    baseline_name = min(FLOAT32_VARIANTS, key=lambda name: seconds[name])

    cells = [row_name, *(f"{value:.3g}" for value in seconds.values())]
    cells.append(f"**{seconds[baseline_name] / seconds[FRCNN_RUNNER_NAME]:.2f}**")
    if AUTOCAST_VARIANT in seconds:
        cells.append(f"{seconds[AUTOCAST_VARIANT] / seconds[FRCNN_RUNNER_NAME]:.2f}")
    cells.append(f"{peak_gb[FRCNN_RUNNER_NAME]:.1f} / {peak_gb[baseline_name]:.1f}")
    print(f"| {' | '.join(cells)} |", flush=True)


class Benchmark:
    """The inputs of one benchmark run. `run_part` prints the table's rows for one of `PART_NAMES`."""

    def __init__(self, options: argparse.Namespace, input_directory: Path) -> None:
        self.options = options
        self.input_directory = input_directory
        self.is_cuda = options.device == "cuda"
        self.variants = [*FLOAT32_VARIANTS, AUTOCAST_VARIANT] if self.is_cuda else list(FLOAT32_VARIANTS)
        self.batch_size = options.batch or (8 if self.is_cuda else 2)
        self.image_count = options.images or (1000 if self.is_cuda else 12)
        inputs.write_voc_dataset(input_directory, self.image_count, options.voc_data_dir)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The VGG16 detector."""
        return inputs.load_or_make_checkpoint(self.options.load_path)

    def print_header(self) -> None:
        hardware = torch.cuda.get_device_name() if self.is_cuda else f"{torch.backends.cpu.get_cpu_capability()} CPU"
        print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}; times in seconds\n")
        ratio_columns = ["ratio", "ratio to autocast"] if self.is_cuda else ["ratio"]
        columns = ["job", FRCNN_RUNNER_NAME, *self.variants, *ratio_columns, "peak GB, frcnn / baseline"]
        print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")

    def run_part(self, part_name: str) -> None:
        match part_name:
            case "predict" | "train":
                self._compare_input_sizes(part_name)
            case "modern":
                self._compare_modern_recipe()
            case "exported":
                self._compare_exported_models()
            case "jobs":
                self._compare_complete_jobs()
            case "fpn":
                self._compare_fpn()
            case "video":
                self._compare_video()
            case "tiles":
                self._compare_tiles()

    def _prepare_runners(
        self, config: TrainConfig, export_options: dict[str, object] | None = None
    ) -> list[RunnerSpec]:
        """Write the weights for `config`, and return every runner's spec. With `export_options`, frcnn's is ONNX."""
        device = self.options.device
        if config.backbone == FPN_BACKBONE:
            inputs.write_fpn_weights(self.input_directory, config)
        else:
            inputs.write_weights(self.input_directory, self.checkpoint, config)
        if export_options is None:
            frcnn_path = self.input_directory / inputs.FRCNN_WEIGHTS_NAME
            runtime_options = {"compile": self.options.compile, "kernels": self.options.kernels}
        else:
            frcnn_path = inputs.export_weights(self.input_directory, export_options)
            runtime_options = {}
        torchvision_path = self.input_directory / inputs.TORCHVISION_WEIGHTS_NAME
        torchvision_specs = [RunnerSpec(variant, device, torchvision_path) for variant in self.variants]
        return [RunnerSpec(FRCNN_RUNNER_NAME, device, frcnn_path, runtime_options), *torchvision_specs]

    def _compare_api_calls(
        self, processes: dict[str, RunnerProcess], job: str, description: str, size: Size, batch_size: int = 1
    ) -> None:
        """Print the row for one call of `job`, "predict" or "train", on `batch_size` images of `size`."""
        image_paths = inputs.write_images(self.input_directory, batch_size, size)
        if job == "predict":
            request = ("predict_batch", image_paths)
        else:
            request = ("train_batch", image_paths, [inputs.make_gt_boxes(size)] * batch_size)
        call_count = CUDA_CALLS_PER_ROUND if self.is_cuda else 1
        measure_functions = {
            name: partial(process.measure_call, *request, call_count=call_count) for name, process in processes.items()
        }
        compare_runners(f"API {job}, {description}", measure_functions, self.options.rounds, warmup_count=1)

    def _compare_input_sizes(self, job: str) -> None:
        with start_processes(self._prepare_runners(TrainConfig())) as processes:
            for description, (size, min_size) in INPUT_SIZES.items():
                for process in processes.values():
                    process.measure_call("set_min_size", min_size)
                self._compare_api_calls(processes, job, description, size)
            description = f"600x800, batch {self.batch_size}"
            self._compare_api_calls(processes, job, description, DEFAULT_IMAGE_SIZE, self.batch_size)

    def _compare_modern_recipe(self) -> None:
        for description, dataset_size in MODERN_DATASET_SIZES.items():
            with start_processes(self._prepare_runners(inputs.make_modern_config(dataset_size))) as processes:
                for job in ("predict", "train"):  # Inference is first: a model in training caches no packed weights.
                    self._compare_api_calls(processes, job, description, DEFAULT_IMAGE_SIZE)

    def _compare_fpn(self) -> None:
        config = resolve_config(TrainConfig(backbone=FPN_BACKBONE))
        with start_processes(self._prepare_runners(config)) as processes:
            for job in ("predict", "train"):
                self._compare_api_calls(processes, job, f"{FPN_BACKBONE}, 600x800", DEFAULT_IMAGE_SIZE)

    def _compare_method(self, row_name: str, method_name: str, *arguments: object) -> None:
        """Print the row `row_name`, for the call of each VGG16 runner's `method_name` with `arguments`."""
        with start_processes(self._prepare_runners(TrainConfig())) as processes:
            measure_functions = {
                name: partial(process.measure_call, method_name, *arguments) for name, process in processes.items()
            }
            compare_runners(row_name, measure_functions, self.options.rounds, warmup_count=1)

    def _compare_video(self) -> None:
        video_path = inputs.write_video(self.input_directory, self.image_count, VIDEO_SIZE)
        row_name = f"API annotated video, {self.image_count} frames of {VIDEO_SIZE[1]}x{VIDEO_SIZE[0]}"
        self._compare_method(row_name, "annotate_video", video_path, self.input_directory / "annotated.mp4")

    def _compare_tiles(self) -> None:
        [image_path] = inputs.write_images(self.input_directory, 1, TILED_IMAGE_SIZE)
        windows = list(map(tuple, get_tile_windows(TILED_IMAGE_SIZE, TrainConfig.min_size)))
        row_name = f"API predict, {len(windows)} tiles of {TrainConfig.min_size} and the whole image"
        self._compare_method(row_name, "predict_tiles", image_path, windows)

    def _compare_exported_models(self) -> None:
        if self.is_cuda:  # An exported model runs only on the CPU.
            return
        quantization_options = {"int8": True, "int4_fc6": True, "voc_data_dir": self.input_directory}
        for description, export_options in (("ONNX", {}), ("ONNX with --int8 --int4_fc6", quantization_options)):
            with start_processes(self._prepare_runners(TrainConfig(), export_options)) as processes:
                self._compare_api_calls(processes, "predict", f"{description}, 600x800", DEFAULT_IMAGE_SIZE)

    def _compare_complete_jobs(self) -> None:
        """Print the rows that include loading and saving: the API's `evaluate`, and the commands."""
        specs = self._prepare_runners(TrainConfig())
        with start_processes(specs) as processes:
            measure_functions = {}
            for name, process in processes.items():
                measure_evaluation = partial(process.measure_call, "evaluate_dataset", self.input_directory)
                measure_evaluation(1)  # This excludes the time of the imports from the row.
                measure_functions[name] = partial(measure_evaluation, self.image_count)
            compare_runners(f"API eval, {self.image_count} images", measure_functions, round_count=1, warmup_count=0)

        self._compare_commands(specs, "predict", 1)
        for job in ("predict", "eval", "train"):
            self._compare_commands(specs, job, self.image_count)

    def _compare_commands(self, specs: list[RunnerSpec], job: str, image_count: int) -> None:
        round_count = self.options.rounds if image_count == 1 else 1
        with tempfile.TemporaryDirectory() as output_directory:
            measure_functions = {}
            for spec in specs:  # frcnn does not overwrite another program's output.
                runner_directory = Path(output_directory, spec.name)
                runner_directory.mkdir()
                arguments = (spec, job, self.input_directory, image_count, runner_directory)
                measure_functions[spec.name] = partial(measure_command, *arguments)
            compare_runners(f"command {job}, {image_count} image(s)", measure_functions, round_count, warmup_count=0)


@contextmanager
def start_processes(specs: list[RunnerSpec]) -> Iterator[dict[str, RunnerProcess]]:
    """Yield one process per element of `specs`, by runner name, and terminate them afterwards."""
    with ExitStack() as stack:
        yield {spec.name: stack.enter_context(closing(RunnerProcess(spec))) for spec in specs}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--load_path", help="a trained VOC detector (default: random weights as sparse as VGG16's)")
    parser.add_argument("--voc_data_dir", help="a VOC directory for `jobs` (default: scikit-image's photographs)")
    parser.add_argument("--only", nargs="+", choices=PART_NAMES, default=PART_NAMES, help="the parts to run")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds per API call")
    parser.add_argument("--batch", type=int, help="the larger batch size (default: 2, or 8 on CUDA)")
    parser.add_argument("--images", type=int, help="images in `jobs`, frames in `video` (default: 12, or 1000 on CUDA)")
    parser.add_argument("--compile", action="store_true", help="pass --compile to frcnn")
    parser.add_argument("--kernels", choices=["auto", "fast", "plain"], default="auto", help="frcnn's --kernels")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory() as input_directory:
        benchmark = Benchmark(options, Path(input_directory))
        benchmark.print_header()
        for part_name in options.only:
            benchmark.run_part(part_name)


if __name__ == "__main__":
    main()
