"""A finished phase as a Hugging Face folder, with its scores on the present held-out text."""

import math
import shutil
from pathlib import Path

from smokyquartz.model.device import best_device
from smokyquartz.model.folder import WEIGHTS_FILE, load_llama
from smokyquartz.store.entries import Output
from smokyquartz.tokens.phases import PhasePlan
from smokyquartz.training.course import Course
from smokyquartz.training.description import describe_model
from smokyquartz.training.metrics import METRICS_FILE, diverged, read_metrics, write_metrics
from smokyquartz.training.validation import Validation


def write_model_folder(course: Course, plan: PhasePlan, trained: Path, out: Path) -> Output:
    """`trained` holds the weights and the metrics after the phase's last step."""
    shape = course.shape(plan)
    scores = Validation(course, plan.context).measure(load_llama(trained, shape, best_device()))
    if not all(math.isfinite(score["loss"]) for score in scores.values()):
        raise diverged(plan.name, plan.steps)
    history = read_metrics(trained)
    history[-1]["validation"] = scores

    folder = out / "models" / plan.name
    describe_model(course, plan, folder)
    # A copy, not a link: a program that saves over the public model must not reach the checkpoint.
    shutil.copyfile(trained / WEIGHTS_FILE, folder / WEIGHTS_FILE)
    with (folder / METRICS_FILE).open("w") as file:
        write_metrics(file, history)
    totals = {
        "parameters": shape.parameters,
        "tokens": course.schedule.tokens(plan.name),
        "skipped_steps": sum("skipped" in metrics for metrics in history),
    }
    return Output(history[-1] | totals)
