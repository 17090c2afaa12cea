"""See one phase through: where it goes on from, on which devices, and what the user is shown."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from smokyquartz import progress
from smokyquartz.errors import QuartzError
from smokyquartz.model.device import best_device
from smokyquartz.store.entries import Entry
from smokyquartz.store.files import Json
from smokyquartz.store.run import Run
from smokyquartz.tokens.phases import PhasePlan
from smokyquartz.training.cost import host_memory
from smokyquartz.training.course import Course
from smokyquartz.training.dashboards import dashboards
from smokyquartz.training.loop import train
from smokyquartz.training.metrics import (
    METRICS_FILE,
    diverged,
    mostly_skipped,
    read_metrics,
    write_metrics,
)
from smokyquartz.training.order import Order
from smokyquartz.training.parallel.crew import run_crew
from smokyquartz.training.parallel.layout import Layout
from smokyquartz.training.parallel.memory import fit, memory_per_device
from smokyquartz.training.parallel.team import Team
from smokyquartz.training.parallel.torchrun import lead, torchrun_job
from smokyquartz.training.saved import checkpoints_of
from smokyquartz.training.stop import noting_stop

_SURELY_TOO_MUCH = 1.2  # times the memory that there is


def train_phase(
    course: Course, plan: PhasePlan, weights: Path | None, run: Run, layout: Layout
) -> Path:
    """Go on from a checkpoint, or else from `weights`. Gives the folder of the last step's."""
    last, history = _last_checkpoint(course, plan, run), []
    if last and last.facts["step"] == plan.steps:
        return last.folder
    order = Order(plan.name, _fitted(layout, course, plan), weights)
    if last:
        order = Order(plan.name, order.layout, last.folder, last.facts["step"], last.facts["whole"])
        history = read_metrics(last.folder)
        rebuilt = "" if order.whole else ", with the optimizer's state rebuilt"
        progress.say(f"train {plan.name}: going on after step {order.step:,}{rebuilt}")
    elif weights and weights == course.start:
        progress.say(f"train {plan.name}: loading model.start, and measuring its held-out loss")

    with noting_stop() as stop, _reporting(course, plan, run, history) as report:
        if job := torchrun_job():
            lead(job, run, order, report)
        elif layout.devices > 1:
            run_crew(run.folder, order, report)
        else:
            train(course, order, run.store, Team(best_device(), order.layout), report)
    if mostly_skipped(history, plan.steps):
        raise diverged(plan.name, len(history))
    last = _last_checkpoint(course, plan, run)
    if stop.asked or not last or last.facts["step"] < plan.steps:
        progress.say(
            f"train {plan.name}: stopped with {last.facts['step'] if last else 0:,} steps saved. "
            "Run the command again to go on."
        )
        raise KeyboardInterrupt if stop.by_ctrl_c else SystemExit(128 + signal.SIGTERM)
    return last.folder


def _last_checkpoint(course: Course, plan: PhasePlan, run: Run) -> Entry | None:
    """It has only weights where a change goes back further than the whole checkpoints."""
    saved = checkpoints_of(run.store, course.keys[plan.name])
    return max(saved, key=lambda entry: (entry.facts["step"], entry.facts["whole"]), default=None)


def _fitted(layout: Layout, course: Course, plan: PhasePlan) -> Layout:
    """Refuses what cannot fit, before the system kills the process with no word."""
    shape, device, here = course.shape(plan), best_device(), layout.devices // layout.nodes
    kind, bf16 = device.type, Team(device).dtype == torch.bfloat16
    if kind == "cpu":
        memory = host_memory() // here
    elif here > (present := torch.cuda.device_count()):
        raise QuartzError(f"{here} processes need a GPU each, and this machine shows {present}.")
    else:
        memory = torch.cuda.get_device_properties(0).total_memory
        if here < present:
            progress.say(f"This machine has {present} GPUs, and {here} will train: see --devices.")
    fitted = fit(layout, shape, plan.rows_per_step, memory, kind, bf16)
    if (needed := memory_per_device(shape, fitted, kind, bf16)) > _SURELY_TOO_MUCH * memory:
        raise QuartzError(
            f"Training '{plan.name}' with {fitted} takes about {needed / 1e9:,.0f} GB on each "
            f"device, and there are {memory / 1e9:,.0f} GB. Use more devices, --pipeline or "
            "--sequence, or make [model] or the context smaller."
        )
    progress.say(f"train {plan.name}: on {kind.upper()} with {fitted}")
    return fitted


@contextmanager
def _reporting(
    course: Course, plan: PhasePlan, run: Run, history: list[Json]
) -> Iterator[Callable[[Json], None]]:
    """Each step goes to `history`, the live metrics file, the dashboards and the bar."""
    size, label = plan.batch_tokens, f"train {plan.name}"
    with (
        run.open_live(f"models/{plan.name}/{METRICS_FILE}") as log,
        dashboards(course, plan, run.folder, len(history)) as show,
        progress.track(label, plan.steps * size, "tokens", len(history) * size) as bar,
    ):
        write_metrics(log, history)

        def report(metrics: Json) -> None:
            history.append(metrics)
            write_metrics(log, [metrics])
            show(metrics)
            state = "skipped" if metrics["loss"] is None else f"loss {metrics['loss']:.3f}"
            bar.update(len(history) * size, f"step {len(history):,}/{plan.steps:,}  {state}")

        yield report
