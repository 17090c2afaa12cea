"""Run one phase from the main process: resume, launch the ranks, log metrics, write the model.

Metrics go to `metrics.jsonl`, the progress bar and, where the recipe asks for it, TensorBoard or
Weights & Biases. A finished phase becomes a Hugging Face folder.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from smokyquartz.core import progress
from smokyquartz.core.errors import QuartzError
from smokyquartz.core.store.artifacts import StageOutput
from smokyquartz.core.store.facts import Json, ModelFacts, StepMetrics
from smokyquartz.core.store.run import Run
from smokyquartz.model.device import best_device, explain_out_of_memory
from smokyquartz.model.weights import copy_weights, load_llama, open_weights
from smokyquartz.tokens.phases import PhasePlan
from smokyquartz.training.artifacts import (
    METRICS_FILE,
    SavedWeights,
    find_resumable_weights,
    read_metrics,
    write_metrics,
)
from smokyquartz.training.base_model import find_base_model, needs_base_model
from smokyquartz.training.divergence import (
    DivergedError,
    check_held_out_loss,
    find_divergence,
    record_divergence,
)
from smokyquartz.training.job import StopSignal, TrainJob, catch_stop_signals
from smokyquartz.training.loop import train
from smokyquartz.training.parallel.context import ParallelContext
from smokyquartz.training.parallel.dims import ParallelDims
from smokyquartz.training.parallel.launcher import (
    broadcast_and_train,
    launch_local_ranks,
    torchrun_env,
)
from smokyquartz.training.phase_weights import (
    MergedWeights,
    TrainedWeights,
    open_base_weights,
    write_adapter_weights,
)
from smokyquartz.training.plan import TrainPlan, finished_model_facts, write_model_configs
from smokyquartz.training.preflight import resolve_parallel_dims, warn_if_replies_cannot_end
from smokyquartz.training.trainable import Trainable
from smokyquartz.training.validation import Validator, held_out_digest

_LOGGED_METRICS = ("loss", "gradient_norm", "learning_rate", "tokens_per_second", "mfu", "skipped")

_DashboardLogger = Callable[[int, dict[str, float]], None]


def train_phase(train_plan: TrainPlan, phase: PhasePlan, run: Run, dims: ParallelDims) -> Path:
    """Train a phase to its end, and return the folder of its last checkpoint.

    Training resumes from the latest checkpoint if there is one, and otherwise starts from the
    phase's base model.
    """
    checkpoint = _last_checkpoint(train_plan, phase, run)
    if checkpoint and checkpoint.step == phase.steps:
        return checkpoint.folder
    _raise_if_diverged(train_plan, phase, run)
    job = plan_job(train_plan, phase, run, dims, checkpoint)
    history = read_metrics(checkpoint.folder) if checkpoint else []
    with catch_stop_signals() as stop, _metrics_logger(train_plan, phase, run, history) as report:
        launch_job(train_plan, job, run, report)
    if history and "diverged" in history[-1]:
        record_divergence(run.store, train_plan, phase, history)
        _raise_if_diverged(train_plan, phase, run)
    checkpoint = _last_checkpoint(train_plan, phase, run)
    if stop.requested or not checkpoint or checkpoint.step < phase.steps:
        raise_stopped(f"train {phase.name}", checkpoint, stop)
    return checkpoint.folder


def plan_job(
    train_plan: TrainPlan,
    phase: PhasePlan,
    run: Run,
    dims: ParallelDims,
    checkpoint: SavedWeights | None,
) -> TrainJob:
    """Make the job that resumes a phase from `checkpoint`, or starts it from its base model."""
    # With no frozen weights a resume does not need the base, which may not be on this machine.
    is_whole = checkpoint and phase.trainable == "all"
    base = None if is_whole else find_base_model(train_plan, phase, run)
    dims = resolve_parallel_dims(dims, train_plan, phase)
    if base:
        warn_if_replies_cannot_end(train_plan, phase, base)
    if checkpoint:
        step, has_optimizer_state, folder = checkpoint
        rebuilt = "" if has_optimizer_state else ", with the optimizer's state rebuilt"
        progress.log(f"train {phase.name}: resuming after step {step:,}{rebuilt}")
        return TrainJob(phase.name, dims, folder, step, has_optimizer_state, base)
    if base and phase.name == train_plan.schedule.plans[0].name:
        progress.log(f"train {phase.name}: loading model.start, and measuring its held-out loss")
    return TrainJob(phase.name, dims, base)


def launch_job(
    train_plan: TrainPlan, job: TrainJob, run: Run, report: Callable[[StepMetrics], None]
) -> None:
    """Train a job with torchrun's ranks, in a process for each device, or in this process."""
    if torchrun := torchrun_env():
        broadcast_and_train(torchrun, run, job, report)
    elif job.dims.devices > 1:
        launch_local_ranks(run.folder, job, report)
    else:
        train(train_plan, job, run.store, ParallelContext(best_device(), job.dims), report)


def raise_stopped(label: str, saved: SavedWeights | None, stop: StopSignal) -> NoReturn:
    """Say how far a stopped job got, and end the command as its signal would have."""
    steps = saved.step if saved else 0
    progress.log(f"{label}: stopped with {steps:,} steps saved. Run the command again to resume.")
    raise KeyboardInterrupt if stop.by_ctrl_c else SystemExit(128 + signal.SIGTERM)


def write_model_folder(
    train_plan: TrainPlan, phase: PhasePlan, trained: Path, run: Run, out: Path
) -> StageOutput[ModelFacts]:
    """Write a finished phase's Hugging Face folder under `out`, with its metrics.

    `trained` holds the weights and the metrics after the last step. If the held-out text has
    changed since then, the model is validated again.
    """
    config, history = train_plan.model_config(phase), read_metrics(trained)
    folder = out / "models" / phase.name
    write_llama_folder(train_plan, phase, trained, folder, run)
    if history[-1].get("held_out_digest") != held_out_digest(train_plan):
        parallel = ParallelContext(best_device())
        with explain_out_of_memory(
            f"measuring '{phase.name}' on the new held-out text",
            'Free it of other programs, or set CUDA_VISIBLE_DEVICES="" to use the CPU.',
        ):
            model = load_llama(folder, config, parallel.device)
            history[-1] = {**history[-1], **Validator(train_plan, phase, parallel).evaluate(model)}
    if fault := check_held_out_loss(history, config.vocabulary):
        raise DivergedError(
            f"The phase '{phase.name}' diverged: {fault}. Lower its learning_rate, and build again "
            "with --retrain."
        )
    with (folder / METRICS_FILE).open("w") as file:
        write_metrics(file, history)
    return StageOutput(finished_model_facts(train_plan, phase, history))


def write_llama_folder(
    train_plan: TrainPlan,
    phase: PhasePlan,
    weights: Path,
    folder: Path,
    run: Run,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write any checkpoint as a Hugging Face folder, the same bytes whichever layout saved it.

    LoRA's update is merged into the weights, and is also written as an adapter for PEFT.
    """
    write_model_configs(train_plan, phase, folder)
    config, trainable = train_plan.model_config(phase), Trainable.of(phase)
    read: Callable[[str], Tensor]
    if needs_base_model(phase, weights):
        base_folder = find_base_model(train_plan, phase, run)
        assert base_folder  # a recipe cannot freeze random weights
        base = open_base_weights(train_plan, phase, base_folder)
        read = MergedWeights(base, TrainedWeights(weights), trainable).read
    else:
        read = open_weights(weights, config).read
    # A copy, not a link: a program that saves over the public model must not reach the checkpoint.
    copy_weights(read, config, folder, dtype)
    if trainable.lora_rank:
        write_adapter_weights(TrainedWeights(weights), folder)


def _raise_if_diverged(train_plan: TrainPlan, phase: PhasePlan, run: Run) -> None:
    """Raise if the store records that this phase diverges with these settings."""
    if divergence := find_divergence(run.store, train_plan, phase):
        # Each build empties the public folder of an unfinished phase.
        with run.open_live(f"models/{phase.name}/{METRICS_FILE}") as log:
            log.write(divergence.metrics_file.read_text())
        raise divergence.error()


def _last_checkpoint(train_plan: TrainPlan, phase: PhasePlan, run: Run) -> SavedWeights | None:
    """Find the phase's latest checkpoint, or the finished model of a shorter variant of it.

    It holds only weights if a change of settings goes back further than the full checkpoints.
    """
    saved = find_resumable_weights(run, train_plan.keys[phase.name])
    return saved[-1] if saved else None


@contextmanager
def _metrics_logger(
    train_plan: TrainPlan, phase: PhasePlan, run: Run, history: list[StepMetrics]
) -> Iterator[Callable[[StepMetrics], None]]:
    """Yield a function that adds a step to `history`, `metrics.jsonl`, dashboards and the bar."""
    step_tokens, label = phase.batch_tokens, f"train {phase.name}"
    with (
        run.open_live(f"models/{phase.name}/{METRICS_FILE}") as log,
        _open_dashboards(train_plan, phase, run.folder, len(history)) as log_to_dashboards,
        progress.track(
            label, phase.steps * step_tokens, "tokens", len(history) * step_tokens
        ) as bar,
    ):
        write_metrics(log, history)

        def report(metrics: StepMetrics) -> None:
            history.append(metrics)
            write_metrics(log, [metrics])
            log_to_dashboards(metrics)
            state = "skipped" if metrics["loss"] is None else f"loss {metrics['loss']:.3f}"
            bar.update(
                len(history) * step_tokens, f"step {len(history):,}/{phase.steps:,}  {state}"
            )

        yield report


@contextmanager
def _open_dashboards(
    train_plan: TrainPlan, phase: PhasePlan, folder: Path, resume_step: int
) -> Iterator[Callable[[StepMetrics], None]]:
    """Open TensorBoard and Weights & Biases as the recipe asks, and yield a function to log a step.

    TensorBoard drops what an earlier attempt logged after `resume_step`.
    """
    monitoring = train_plan.training.monitoring
    for package in ("tensorboard", "wandb"):
        if getattr(monitoring, package) and not find_spec(package):
            raise QuartzError(f"monitoring.{package} needs `pip install 'smokyquartz[{package}]'`.")
    with ExitStack() as stack:
        loggers = []
        if monitoring.tensorboard:
            loggers.append(
                _open_tensorboard(folder / "tensorboard" / phase.name, resume_step, stack)
            )
        if monitoring.wandb:
            settings = asdict(phase) | {"model": asdict(train_plan.model_config(phase))}
            loggers.append(_open_wandb(monitoring.wandb, folder, phase.name, settings, stack))

        def log_step(metrics: StepMetrics) -> None:
            for logger in loggers:
                logger(metrics["step"], _flatten_metrics(metrics))

        yield log_step


def _flatten_metrics(metrics: StepMetrics) -> dict[str, float]:
    scalars: Json = {f"train/{name}": metrics.get(name) for name in _LOGGED_METRICS}
    for source, scores in metrics.get("validation", {}).items():
        scalars |= {f"validation_{n}/{source}": scores[n] for n in ("loss", "bits_per_byte")}
    return {name: float(value) for name, value in scalars.items() if value is not None}


def _open_tensorboard(folder: Path, resume_step: int, stack: ExitStack) -> _DashboardLogger:
    from torch.utils.tensorboard import SummaryWriter

    writer = stack.enter_context(SummaryWriter(folder, purge_step=resume_step + 1, flush_secs=10))

    def log_step(step: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            writer.add_scalar(name, value, step)

    return log_step


def _open_wandb(
    project: str, folder: Path, phase_name: str, settings: Json, stack: ExitStack
) -> _DashboardLogger:
    import wandb

    # W&B drops steps that go backwards, as a resumed phase's may. So each attempt is a run there.
    try:
        run = wandb.init(
            project=project, dir=folder, group=f"{folder.name}/{phase_name}", config=settings
        )
    except wandb.Error as error:
        raise QuartzError(
            f"Weights & Biases refused: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    stack.enter_context(run)
    return lambda step, scalars: run.log(scalars, step=step, commit=True)
