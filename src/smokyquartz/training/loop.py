"""The training loop, which is the same for every phase and every rank."""

import time
from collections.abc import Callable
from functools import partial

import torch

from smokyquartz.core.process import collecting_new_objects
from smokyquartz.core.store.artifacts import Store
from smokyquartz.core.store.facts import StepMetrics
from smokyquartz.model.device import disable_malloc_trim, explain_out_of_memory
from smokyquartz.model.llama import Llama
from smokyquartz.training.artifacts import read_metrics
from smokyquartz.training.checkpoints import (
    Checkpointer,
    init_model_weights,
    load_model_weights,
    load_optimizer_state,
)
from smokyquartz.training.divergence import DivergenceMonitor
from smokyquartz.training.job import StopSignal, TrainJob, catch_stop_signals
from smokyquartz.training.optimizer import build_optimizer
from smokyquartz.training.parallel.context import ParallelContext
from smokyquartz.training.parallel.sharding import build_meta_stage, freeze, parallelize
from smokyquartz.training.phase_weights import open_base_weights
from smokyquartz.training.plan import TrainPlan
from smokyquartz.training.speed import convert_to_float8, maybe_compile, peak_flops
from smokyquartz.training.step import RankBatch, load_batches, train_step
from smokyquartz.training.trainable import Trainable
from smokyquartz.training.validation import Validator, batch_loss

_REPLAYED_STEPS = 20  # about the horizon of the optimizers' moving averages


def train(
    train_plan: TrainPlan,
    job: TrainJob,
    store: Store,
    parallel: ParallelContext,
    report: Callable[[StepMetrics], None],
) -> None:
    """Train until the phase ends, diverges or is stopped, and `report` each step's metrics.

    All ranks return together, after the last checkpoint is in the store.
    """
    disable_malloc_trim()
    advice = (
        "Free it of other programs, or try --micro-batch 1, --recompute, --sequence or more "
        "devices. Checkpoints are kept."
    )
    with (
        # A sharded, compiled or recomputing model has cycles, and would stay on the device.
        collecting_new_objects(),
        explain_out_of_memory(f"training with {job.dims}", advice),
        catch_stop_signals() as stop,
    ):
        _run_steps(train_plan, job, store, parallel, report, stop)
        parallel.all_reduce_sum(0)  # a barrier
    torch.cuda.empty_cache()


def _run_steps(
    train_plan: TrainPlan,
    job: TrainJob,
    store: Store,
    parallel: ParallelContext,
    report: Callable[[StepMetrics], None],
    stop: StopSignal,
) -> None:
    """Load the state, then train, validate, check for divergence and save, step by step."""
    phase = train_plan.schedule.plan(job.phase)
    model, optimizer, history = load_state(train_plan, job, parallel)
    steps = range(len(history) + 1, (job.last_step or phase.steps) + 1)
    validator = Validator(train_plan, phase, parallel)
    (peak,) = parallel.all_reduce_sum(peak_flops(parallel.device))
    # Validate ten times a phase, or less often if that would take over a tenth of the time.
    min_interval = 3 * validator.tokens // phase.batch_tokens
    default_interval = max(phase.steps // 10, min_interval, 1)
    validate_every = train_plan.training.monitoring.validation_steps or default_interval

    # Whether a published model gains from more training shows only against its own scores.
    before = validator.evaluate(model) if job.weights and _is_first_step(train_plan, job) else None

    monitor = DivergenceMonitor(
        phase,
        model.config.vocabulary,
        history,
        partial(batch_loss, model, train_plan, phase, parallel),
    )

    with Checkpointer(store, train_plan, phase, parallel) as checkpointer:
        started = time.monotonic()
        for step, batch in zip(
            steps, load_batches(train_plan, phase, steps, parallel), strict=True
        ):
            metrics = StepMetrics(step=step) | train_step(
                model, optimizer, batch.micro_batches, phase.lr_at(step), parallel, phase.clip
            )
            metrics |= _throughput_metrics(batch, parallel, time.monotonic() - started, peak)
            if before and step == 1:
                metrics["before"] = before
            if job.step and not job.has_optimizer_state and step == steps[0]:
                metrics["optimizer_rebuilt"] = True
            if change := phase.change_at(step):
                metrics["change"] = change
            if step == phase.steps:
                metrics = {**metrics, **validator.evaluate(model)}
            elif step % validate_every == 0:
                metrics["validation"] = validator.evaluate(model)["validation"]
            history.append(metrics)
            if verdict := monitor.check(history):
                metrics["diverged"] = verdict
            report(metrics)
            if verdict:
                break
            is_due = checkpointer.is_due(step) or step == job.last_step
            stopping, save = parallel.all_reduce_sum(stop.requested, is_due)
            save = (stopping or save) and monitor.may_save()
            started = time.monotonic()
            if save:
                checkpointer.save(model, optimizer, history)
            if stopping:
                break


def load_state(
    train_plan: TrainPlan, job: TrainJob, parallel: ParallelContext
) -> tuple[Llama, torch.optim.Optimizer, list[StepMetrics]]:
    """Build this rank's part of the model and the optimizer, and return them with past metrics."""
    phase, dims = train_plan.schedule.plan(job.phase), parallel.dims
    history = read_metrics(job.weights) if job.weights and job.step else []
    model = build_meta_stage(train_plan.model_config(phase), parallel.pp_rank, dims.pipeline)
    freeze(model, Trainable.of(phase), parallel.dtype)
    tokens = (phase.steps - job.step) * phase.batch_tokens
    if phase.precision == "fp8":
        convert_to_float8(model, parallel.device)
    maybe_compile(model, tokens // dims.stage_devices, parallel.device)
    parallelize(model, parallel)
    _load_weights(model, train_plan, job, parallel)
    optimizer = build_optimizer(
        model, phase.optimizer, phase.weight_decay, phase.betas, phase.lr_scales
    )
    if job.weights and job.has_optimizer_state:
        load_optimizer_state(optimizer, model, job.weights, parallel)
    else:
        # Rebuild the moments by replaying the last batches at a learning rate of zero. With empty
        # moments, the first updates at the full learning rate would damage trained weights.
        replayed = range(1, job.step + 1)[-_REPLAYED_STEPS:]
        for batch in load_batches(train_plan, phase, replayed, parallel):
            train_step(model, optimizer, batch.micro_batches, 0.0, parallel, phase.clip)
    return model, optimizer, history


def _load_weights(
    model: Llama, train_plan: TrainPlan, job: TrainJob, parallel: ParallelContext
) -> None:
    """Fill the model with the weights that the phase starts from, or resumes with."""
    plans, phase = train_plan.schedule.plans, train_plan.schedule.plan(job.phase)
    # Once all weights have been trained there is nothing to draw, and a rank reads just its rows.
    is_trained = job.step or any(plan.trainable == "all" for plan in plans[: plans.index(phase)])
    must_init = phase.trainable != "all" or not is_trained
    if must_init:
        folder = job.base if job.step else job.weights
        base = open_base_weights(train_plan, phase, folder) if folder else None
        init_model_weights(model, base, train_plan.schedule.seed, parallel)
    if job.weights and (job.step or not must_init):
        load_model_weights(model, job.weights, parallel)


def _is_first_step(train_plan: TrainPlan, job: TrainJob) -> bool:
    """Tell whether no step of any phase has been trained yet."""
    return not job.step and job.phase == train_plan.schedule.plans[0].name


def _throughput_metrics(
    batch: RankBatch, parallel: ParallelContext, seconds: float, peak: float
) -> StepMetrics:
    """Sum the batch digest, tokens per second and MFU over the data-parallel ranks.

    All pipeline and sequence ranks with one `dp_rank` read the same batch, so only one counts it.
    """
    # The digest is summed in 32-bit halves, which float64 adds exactly.
    local = (*divmod(batch.digest, 2**32), batch.tokens, batch.flops)
    is_counted = parallel.is_first_stage and parallel.sp_rank == 0
    high, low, tokens, flops = parallel.all_reduce_sum(*(value * is_counted for value in local))
    return {
        "batch_digest": f"{((int(high) << 32) + int(low)) % 2**64:016x}",
        "tokens_per_second": round(tokens / seconds),
        "mfu": round(flops / seconds / peak, 4),
    }
