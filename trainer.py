"""Training: the step (forward, losses, backward, update), the loop around it, and `fit`."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .config import TrainConfig
from .data.annotation import Split
from .data.augmentations import Augmentation
from .data.collate import collate_ground_truth, collate_images
from .data.sampler import SampleSpec, TrainingBatchSampler
from .data.samples import TrainingSample
from .data.workers import map_in_workers, resolve_worker_count
from .detector import Detector
from .evaluator import compute_metrics, run_inference
from .model.backends.cuda.graphs import CUDAGraphCache
from .model.faster_rcnn import FasterRCNN, FasterRCNNWithLoss, check_model_argument
from .model.losses import Losses
from .model.structures import GroundTruth, ImageBatch
from .options import InputError
from .predictors import TorchPredictor
from .utils.checkpoint.format import Checkpoint
from .utils.console import log_to_console
from .utils.devices import Runtime, handle_out_of_memory
from .utils.distributed import DistributedContext, init_distributed
from .utils.evaluation.output import Evaluation
from .utils.feature_cache import FeatureCache
from .utils.scoped_state import eval_mode, seed_generators
from .utils.training.metric_buffer import MetricBuffer, PendingStep, StepResult
from .utils.training.optimizer import build_optimizer, get_optimizer_state, load_optimizer_state
from .utils.training.provenance import write_run_description
from .utils.training.resume import compute_fingerprints, format_resume_command, serialize_options
from .utils.training.run_directory import get_matches_path
from .utils.training.schedule import LRSchedule
from .utils.training.setup import TrainingSetup, set_up_training
from .utils.training.signals import capture_stop_signals
from .utils.training.validation_loss import compute_validation_losses
from .utils.writers.base import EvaluationRecord, RunInfo, VisualizationRecord, Writer, select_visible_detections
from .utils.writers.console import ConsoleWriter
from .utils.writers.curves import CurvesWriter
from .utils.writers.jsonl import JSONLWriter
from .utils.writers.snapshot import SnapshotWriter
from .utils.writers.tensorboard import TensorBoardWriter
from .utils.writers.visdom.writer import VisdomWriter

logger = logging.getLogger(__name__)

INITIAL_LOSS_SCALE = 1024.0
GRAPH_BOX_COUNT_MULTIPLE = 64  # One CUDA graph serves all images with up to this many ground-truth boxes.
MAX_LOSS = 1e4  # An untrained detector's loss is about 5.
MAX_SECONDS_BETWEEN_SAVES = 14 * 60
MAX_CONSECUTIVE_SKIPS = 8
MAX_BUFFERED_STEPS = 50
MIN_VISUALIZED_SCORE = 0.01
OUT_OF_MEMORY_ADVICE = (
    "Lower --batch_size and raise --accumulate to match, use --precision=bf16 or fp16 on a GPU, "
    "or lower --min_size, --max_size or --roi_samples."
)


class TrainingStep:
    """One optimizer step. If a loss or a gradient is not finite, the update is skipped."""

    def __init__(self, model: FasterRCNN, runtime: Runtime, config: TrainConfig, process_group: Any = None) -> None:
        """Put the model in training mode, and create the optimizer.

        Args:
            model: the result of `runtime.prepare_model`.
            runtime: the device, precision and batch size.
            config: the optimizer's options.
            process_group: the processes that average their gradients, or None.
        """
        self.model = model
        self.runtime = runtime
        if not model.training:  # Otherwise each submodule keeps the mode that the caller gave it.
            model.train()
        model.backend.set_training_memory_format(model)
        self.model_with_loss: nn.Module = FasterRCNNWithLoss(model)
        if process_group is not None:
            self.model_with_loss = DistributedDataParallel(self.model_with_loss, process_group=process_group)
        self.optimizer = build_optimizer(model, config, runtime.device)
        self.optimizer.zero_grad()  # The caller may have run a backward pass.
        # The forward pass updates these, before it is known whether the step is skipped.
        self.running_statistics = [
            buffer
            for module in model.modules()
            if getattr(module, "track_running_stats", False)
            for buffer in module.buffers(recurse=False)
        ]
        self.scaler = torch.amp.GradScaler(runtime.device.type, INITIAL_LOSS_SCALE, enabled=runtime.precision == "fp16")
        # A CUDA graph includes the update, so it cannot wait for other batches or processes.
        use_graphs = runtime.use_cuda_graphs and process_group is None and config.accumulate == 1
        use_graphs = use_graphs and model.has_static_shapes() and not config.feature_cache
        self.graph_cache = CUDAGraphCache() if use_graphs else None
        self.feature_cache = FeatureCache(model.backbone, runtime, config) if config.feature_cache else None
        self.should_flip_features = config.flip

    def run(self, samples: Sequence[TrainingSample], lr: float) -> StepResult:
        """Update the model at learning rate `lr` from `samples`, of which `runtime.batch_size` form a batch."""
        batch_size, device = self.runtime.batch_size, self.runtime.device
        batches = (
            self._collate_batch(samples[start : start + batch_size]) for start in range(0, len(samples), batch_size)
        )
        with seed_generators(samples[0].seed, device):  # for dropout
            if self.graph_cache is None:
                result = self._run_step(batches, len(samples), lr)
            else:
                lr_tensor = torch.full((), lr, dtype=torch.float32, device=device)
                result = self.graph_cache.run(self.model, self._run_step, list(batches), len(samples), lr_tensor)
        self.model.backend.clear_weight_cache()
        return result

    def _run_step(
        self, batches: Iterable[tuple[ImageBatch, GroundTruth]], image_count: int, lr: float | Tensor
    ) -> StepResult:
        """Accumulate the gradients of `batches`, which have `image_count` images in all, then update at `lr`."""
        previous_statistics = [buffer.clone() for buffer in self.running_statistics]
        batch_losses = []
        for batch_number, (images, gt) in enumerate(batches, 1):
            is_last_batch = batch_number * self.runtime.batch_size >= image_count
            with self._defer_all_reduce(not is_last_batch):
                with self.runtime.autocast():
                    losses: Losses = self.model_with_loss(images, gt)
                loss = losses.per_image_losses.sum() / image_count
                # A non-finite loss can have finite gradients. Making them NaN lets one check of the gradients, which
                # all processes share, cover the losses too.
                loss = loss * torch.where(loss.isfinite(), 1.0, math.nan)
                self.scaler.scale(loss).backward()
            batch_losses.append(losses)

        skipped = self._update_weights(lr)
        for buffer, previous in zip(self.running_statistics, previous_statistics, strict=True):
            buffer.copy_(torch.where(skipped, previous, buffer))
        self.optimizer.zero_grad()
        # Concatenate every field of `Losses` over the batches.
        step_losses = Losses(*(torch.cat(field).detach() for field in zip(*batch_losses, strict=True)))
        return StepResult(step_losses, skipped)

    def _update_weights(self, lr: float | Tensor) -> Tensor:
        """Run the optimizer at `lr` unless a gradient is not finite, and return whether it was skipped."""
        gradients = []
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
            # Adam raises an error during a CUDA graph capture unless this flag is set.
            group["capturable"] = self.graph_cache is not None and torch.cuda.is_current_stream_capturing()
            gradients += [parameter.grad for parameter in group["params"] if parameter.grad is not None]
        # On a CPU a norm uses one thread, so a matrix is reduced by rows first.
        gradients = [grad.norm(dim=1) if grad.is_cpu and grad.ndim == 2 else grad for grad in gradients]
        skipped = ~nn.utils.get_total_norm(gradients).isfinite()

        if self.scaler.is_enabled():
            self.scaler.step(self.optimizer)
            self.scaler.update()
        elif self.optimizer.defaults["fused"]:  # The kernel reads this flag on the device, without synchronizing.
            self.optimizer.found_inf = skipped.float()  # type: ignore[attr-defined]
            self.optimizer.step()
        elif not skipped:
            self.optimizer.step()
        return skipped

    def check_trainable_parameters(self) -> None:
        """Raise `InputError` if a parameter has been unfrozen or added since the optimizer was created."""
        optimized_parameters = {parameter for group in self.optimizer.param_groups for parameter in group["params"]}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and parameter not in optimized_parameters:
                raise InputError(f"{name} became trainable during the run, which has no effect; call fit again")

    def _defer_all_reduce(self, defer: bool) -> Any:
        """Return a context in which gradients accumulate locally if `defer`, and are otherwise averaged over ranks."""
        if defer and isinstance(self.model_with_loss, DistributedDataParallel):
            return self.model_with_loss.no_sync()
        return nullcontext()

    def _collate_batch(self, samples: Sequence[TrainingSample]) -> tuple[ImageBatch, GroundTruth]:
        """Return `samples` as one batch on the device."""
        device = self.runtime.device
        size_divisibility = self.runtime.get_size_divisibility(self.model)
        if self.feature_cache:
            return self.feature_cache.collate_samples(samples, self.should_flip_features)
        images = collate_images([sample.image for sample in samples], device, size_divisibility)
        box_count_multiple = 1 if self.graph_cache is None else GRAPH_BOX_COUNT_MULTIPLE
        return images, collate_ground_truth(samples, device, box_count_multiple)

    @torch.no_grad()
    def compute_sample_losses(self, sample: TrainingSample) -> list[float]:
        """Return the four losses of `sample`, without an update."""
        with seed_generators(sample.seed, self.runtime.device), self.runtime.autocast():
            return self.model.forward_train(*self._collate_batch([sample])).losses.per_image_losses[0].tolist()

    @torch.no_grad()
    def has_diverged(self, sample: TrainingSample) -> bool:
        """Return whether the loss on `sample` is NaN or at least `MAX_LOSS`.

        A finite gradient can still produce diverged weights, so this runs a forward pass after the update. It restores
        the buffers afterwards, so that the times at which a run saves do not change BatchNorm's statistics.
        """
        saved_buffers = [buffer.clone() for buffer in self.model.buffers()]
        loss = sum(self.compute_sample_losses(sample))
        for buffer, saved_buffer in zip(self.model.buffers(), saved_buffers, strict=True):
            buffer.copy_(saved_buffer)
        self.model.backend.free_memory()
        return math.isnan(loss) or loss >= MAX_LOSS

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the optimizer and the loss scaler, under the checkpoint's keys."""
        return {"optimiser": get_optimizer_state(self.optimizer, self.model), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`, a result of `state_dict`."""
        load_optimizer_state(self.optimizer, self.model, state["optimiser"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


class TrainingResult(NamedTuple):
    """The return value of `fit`."""

    folder: Path  # the run directory
    map: dict[str, float | None]  # the last mAP of "val" and "test", if the run evaluates them


class Trainer:
    """The loop of one run. Under torchrun every process has one, and only rank 0 has writers and saves."""

    def __init__(self, setup: TrainingSetup, context: DistributedContext, stop_signals: Sequence[int]) -> None:
        """Create the step, the sampler and the schedule, and restore a resumed run's state.

        Args:
            setup: the model, the data and the resolved options.
            context: the processes of the run.
            stop_signals: a list that receives SIGINT and SIGTERM.
        """
        self.config = config = setup.config
        self.setup = setup
        self.model = setup.model
        self.context = context
        self.stop_signals = stop_signals
        process_group = context.create_gradient_group(setup.runtime.device)
        self.training_step = TrainingStep(self.model, setup.runtime, config, process_group)
        self.predictor = TorchPredictor(self.model, setup.runtime, self.training_step.feature_cache)
        self.step = 0  # the number of completed steps
        if setup.training_state:
            self.step = setup.training_state["step"]
            self.training_step.load_state_dict(setup.training_state)

        global_batch_size = config.get_global_batch_size(context.world_size)
        aspect_ratios = setup.dataset.get_aspect_ratios()
        self.sampler = TrainingBatchSampler(aspect_ratios, global_batch_size, config.seed, config.scale_jitter)
        self.schedule = LRSchedule.from_config(config, self.sampler.steps_per_epoch, global_batch_size)
        if self.step > self.schedule.total_steps:
            raise InputError(
                f"--epoch and --max_steps end the run at step {self.schedule.total_steps}, but it is at {self.step}"
            )

        self.fingerprints = compute_fingerprints(setup.data)
        self.metric_buffer = MetricBuffer(context)
        self.jsonl_writer = JSONLWriter()
        self.writers: list[Writer] = []
        self.last_sample: TrainingSample | None = None
        self.saved_step = self.step
        self.last_save_time = time.monotonic()

    def run(self, extra_writers: Sequence[Writer]) -> TrainingResult:
        """Train to the end of the schedule, reporting to the standard writers and to `extra_writers`."""
        config, context, setup = self.config, self.context, self.setup
        total_steps = self.schedule.total_steps
        logger.info(
            f"Training on '{setup.data.train.name}': {len(setup.dataset):,} images, {len(setup.data.classes)} classes, "
            f"{total_steps:,} steps of {self.sampler.global_batch_size} image(s), on {setup.runtime}. "
            f"Run directory: {setup.run_directory}"
        )
        batch_specs = self.sampler.iterate_batches(self.step, total_steps, context.rank, context.world_size)
        worker_count = resolve_worker_count(config.num_workers, setup.runtime.device)
        with ExitStack() as stack:
            if context.is_main_process:
                self._open_writers(extra_writers, stack)
            if self.step:
                logger.info(f"Resuming after step {self.step} of {total_steps}")
                self._evaluate_if_due()  # The run may have ended between saving and evaluating.
            batches = stack.enter_context(closing(map_in_workers(self._load_samples, batch_specs, worker_count)))
            self.metric_buffer.reset_timer()
            while self.step < total_steps:
                with self._save_on_error():
                    samples = next(batches)
                    if isinstance(samples, InputError):
                        raise samples
                self._train_one_step(samples)
                self._report_and_save_if_due()
                self._evaluate_if_due()
            result = context.run_on_main_process(self._save_final_model)
        logger.info(f"Done. The trained detector is {setup.run_directory / 'model.pt'}")
        return result

    def _load_samples(self, specs: list[SampleSpec]) -> list[TrainingSample]:
        """Decode and augment the samples that `specs` describe."""
        return [self.setup.dataset[spec] for spec in specs]

    def _train_one_step(self, samples: list[TrainingSample]) -> None:
        """Update the model from `samples`, and buffer the losses."""
        lr = self.schedule.get_lr(self.step)
        result = self.training_step.run(samples, lr)
        self.step += 1
        self.last_sample = samples[0]
        image_ids = [sample.id for sample in samples]
        self.metric_buffer.pending_steps.append(PendingStep(self.step, self._get_epoch(), lr, image_ids, result))

    def _get_epoch(self) -> int:
        """Return the epoch of the last completed step, from 1."""
        return math.ceil(self.step / self.sampler.steps_per_epoch)

    def _is_due(self, *intervals: int | None) -> bool:
        """Return whether the step count is a multiple of one of `intervals`."""
        return any(interval and self.step % interval == 0 for interval in intervals)

    def _is_evaluation_due(self) -> bool:
        return self._is_due(self.sampler.steps_per_epoch * self.config.eval_every, self.schedule.total_steps)

    def _report_and_save_if_due(self) -> None:
        """Flush the losses, save a checkpoint, stop after a signal and write images, if the step requires it."""
        config = self.config
        is_interval_exceeded = time.monotonic() - self.last_save_time > MAX_SECONDS_BETWEEN_SAVES
        local_stop_signal = max(self.stop_signals, default=0)
        # Every rank must make the same decision.
        stop_signal, should_save_by_time = self.context.all_reduce_max(local_stop_signal, is_interval_exceeded)
        save_intervals = self.sampler.steps_per_epoch * config.save_epochs, config.save_every
        should_save = stop_signal or should_save_by_time or self._is_evaluation_due() or self._is_due(*save_intervals)

        is_cpu = self.setup.runtime.device.type == "cpu"
        if should_save or is_cpu or self._is_due(config.plot_every, MAX_BUFFERED_STEPS):
            self._write_steps()
        if should_save:
            self._save_checkpoint()
        if stop_signal:
            self._stop_run(stop_signal)
        if self._is_due(config.plot_every, self.schedule.total_steps):
            self._write_images()

    def _open_writers(self, extra_writers: Sequence[Writer], stack: ExitStack) -> None:
        """Write config.json, and open the standard writers and `extra_writers` until `stack` closes."""
        directory = self.setup.run_directory
        if self.step < self.schedule.total_steps:  # A finished run keeps the options that it was trained with.
            write_run_description(self.setup, self.sampler.global_batch_size, self.fingerprints["train"])
        run = RunInfo(directory, self.config, self.model.class_names, self.step, self.schedule.total_steps)
        visdom_writer = VisdomWriter()
        snapshot_writer = SnapshotWriter(lambda: visdom_writer.is_connected)
        writers = [self.jsonl_writer, ConsoleWriter(), CurvesWriter(), snapshot_writer, visdom_writer]
        if self.config.tensorboard:
            writers.append(TensorBoardWriter())
        for writer in (*writers, *extra_writers):
            writer.open(run)
            self.writers.append(stack.enter_context(closing(writer)))

    def _write_steps(self) -> None:
        """Pass the buffered steps to the writers, and raise `InputError` after too many consecutive skipped steps."""
        records = self.metric_buffer.flush()
        for writer in self.writers:
            # Saving syncs metrics.jsonl, so it cannot recover from an error of that writer.
            with nullcontext() if writer is self.jsonl_writer else self._save_on_error():
                writer.write_steps(records)
        with self._save_on_error():
            self.training_step.check_trainable_parameters()
        skip_count = self.metric_buffer.consecutive_skip_count
        if skip_count >= min(MAX_CONSECUTIVE_SKIPS, self.schedule.total_steps):
            raise self._make_divergence_error(f"{skip_count} consecutive steps were not finite")

    def _write_images(self) -> None:
        """Run inference on the last training image, if a writer needs it."""
        with self._save_on_error():
            writers = [writer for writer in self.writers if writer.needs_images(self.step)]
            if writers and self.last_sample is not None:
                [prediction] = self.predictor.predict_batch([self.last_sample.image], MIN_VISUALIZED_SCORE)
                prediction = select_visible_detections(prediction, len(self.last_sample.boxes))
                record = VisualizationRecord(self.step, self.last_sample, prediction, self.model.class_names)
                for writer in writers:
                    writer.write_images(record)

    def _make_divergence_error(self, cause: str) -> InputError:
        """Return an error that states `cause`, the last checkpoint and the options to change."""
        status = f"last.pt is intact, from step {self.saved_step}" if self.saved_step else "Nothing had been saved"
        advice = f"Lower --lr from {self.config.lr:g}, set --warmup_steps or try --precision=fp32"
        return InputError(f"training has diverged: {cause}. {status}. {advice}; `check` validates the dataset.")

    def _save_checkpoint(self) -> None:
        """Write last.pt, or raise `InputError` and keep the previous one if the weights have diverged."""
        assert self.last_sample is not None
        [has_diverged] = self.context.all_reduce_max(self.training_step.has_diverged(self.last_sample))
        if has_diverged:
            raise self._make_divergence_error(f"the loss is not below {MAX_LOSS:g} after step {self.step}")
        self.context.run_on_main_process(self._write_checkpoint)
        self.saved_step = self.step
        self.last_save_time = time.monotonic()
        self.metric_buffer.reset_timer()

    def _write_checkpoint(self) -> None:
        """Write last.pt with the training state. Only rank 0 calls this."""
        self.jsonl_writer.sync_to_disk()
        runtime = self.setup.runtime
        training_state = {
            "step": self.step,
            "options": serialize_options(self.config),
            "global_batch": self.sampler.global_batch_size,
            "kernels": runtime.kernels if runtime.device.type == "cpu" else None,
            "data": self.fingerprints,
            **self.setup.customizations,
            **self.training_step.state_dict(),
        }
        Checkpoint.from_model(self.model, training_state).save(self.setup.run_directory / "last.pt")

    @contextmanager
    def _save_on_error(self) -> Iterator[None]:
        """Save before an exception propagates. Only a single process can, since saving is a collective operation."""
        try:
            yield
        except Exception:
            if self.context.world_size == 1 and self.step > self.saved_step:
                if self.metric_buffer.pending_steps:
                    self.jsonl_writer.write_steps(self.metric_buffer.flush())
                self._save_checkpoint()
                self._log_resume_hint()
            raise

    def _log_resume_hint(self) -> None:
        command = format_resume_command(self.setup.run_directory, self.context.world_size)
        if any(self.setup.customizations.values()):
            command = "the same call of fit, with resume=True in its config"
        logger.info(f"Saved after step {self.saved_step}. Resume with: {command}")

    def _stop_run(self, stop_signal: int) -> NoReturn:
        """Exit with the shell's code for `stop_signal`."""
        self._log_resume_hint()
        raise SystemExit(128 + stop_signal)

    def _evaluate_if_due(self) -> None:
        """Evaluate the val and test splits, and save best.pt if the val mAP is the highest so far."""
        if not self._is_evaluation_due():
            return
        context = self.context
        evaluations = context.run_on_main_process(lambda: self.jsonl_writer.evaluations)
        best_val_map = max((record["map"] or 0 for record in evaluations if record["split"] == "val"), default=-1)
        evaluated_roles = [record["split"] for record in evaluations if record["after_step"] == self.step]
        detector = Detector(self.predictor)
        for role, split in self.setup.data.evaluation_splits.items():
            if role in evaluated_roles:
                continue
            evaluation, losses = self._evaluate_split(detector, split, needs_losses=role == "val")
            metrics = evaluation.metrics
            if role == "val" and (metrics.map or 0) > best_val_map:
                context.run_on_main_process(lambda: detector.save(self.setup.run_directory / "best.pt"))
            matches_path = get_matches_path(self.setup.run_directory, role)
            context.run_on_main_process(partial(evaluation.save_matches, matches_path))
            for writer in self.writers:
                writer.write_evaluation(
                    EvaluationRecord(self.step, self._get_epoch(), role, split.name, metrics, losses)
                )
        self.metric_buffer.reset_timer()

    def _evaluate_split(
        self, detector: Detector, split: Split, needs_losses: bool
    ) -> tuple[Evaluation, dict[str, float]]:
        """Return the metrics of `detector` on `split`, and its losses if `needs_losses`. A signal stops the run."""
        context, stop_signals = self.context, self.stop_signals
        losses: dict[str, float] | None = {}
        with eval_mode(self.model):
            inference = run_inference(detector, split, context, self.config.test_num_workers, stop_signals)
            if inference is not None and needs_losses:
                compute_sample_losses = self.training_step.compute_sample_losses
                losses = compute_validation_losses(compute_sample_losses, split, self.setup, context, stop_signals)
        if inference is None or losses is None:
            [stop_signal] = context.all_reduce_max(max(stop_signals, default=0))
            self._stop_run(stop_signal)
        return compute_metrics(inference, split, self.model.class_names, self.config.metric), losses

    def _save_final_model(self) -> TrainingResult:
        """Write model.pt, without the training state, and return the result of `fit`."""
        Checkpoint.from_model(self.model).save(self.setup.run_directory / "model.pt")
        last_maps = {record["split"]: record["map"] for record in self.jsonl_writer.evaluations}
        return TrainingResult(self.setup.run_directory, last_maps)


def _validate_items[Item](
    name: str, items: Iterable[Item], is_valid: Callable[[Item], bool], expected: str
) -> tuple[Item, ...]:
    """Return the argument `name`, `items`, as a tuple. Raise `InputError` with `expected` unless each `is_valid`."""
    if isinstance(items, Iterable):
        items = tuple(items)
        if all(map(is_valid, items)):
            return items
    raise InputError(f"{name}={items!r}: expected a list of {expected}")


@log_to_console()
def fit(
    config: TrainConfig,
    model: FasterRCNN | None = None,
    augmentations: Sequence[Augmentation] = (),
    writers: Sequence[Writer] = (),
) -> TrainingResult:
    """Train a detector, as `python train.py train` does. SIGINT and SIGTERM save the run and raise `SystemExit`.

    Args:
        config: the command's options.
        model: a result of `build_model(config)`, modified in any way. It is trained in place, from the weights that
            it has, or from the checkpoint's if the run resumes. The default is the unmodified model.
        augmentations: applied to each training sample in order, after those that `config` enables.
        writers: receive the run's results, after the standard ones in utils/writers.

    Returns:
        The run directory as `folder`, and the last mAP of "val" and "test" as `map`.
    """
    if model is not None:
        check_model_argument(model)
    augmentations = _validate_items("augmentations", augmentations, callable, "functions")
    writers = _validate_items("writers", writers, lambda writer: isinstance(writer, Writer), "Writer instances")
    with ExitStack() as stack:
        stack.enter_context(handle_out_of_memory(OUT_OF_MEMORY_ADVICE))
        stack.enter_context(torch.inference_mode(False))  # This also enables gradients.
        context = stack.enter_context(init_distributed())
        setup = set_up_training(config, model, augmentations, context, stack)
        stack.callback(setup.model.backend.finish_training)
        stop_signals = stack.enter_context(capture_stop_signals())
        return Trainer(setup, context, stop_signals).run(writers)
