"""Check a model's chain, in the order in which it was made, up to the first difference."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from smokyquartz.dedup.inputs import CLEANED_TEXT, text_digest
from smokyquartz.errors import QuartzError
from smokyquartz.index.stage import index_spec
from smokyquartz.lineage.digests import (
    DifferenceError,
    Expected,
    check_published,
    compare,
    foreign_files,
    public_files,
    raw_files,
    stored_files,
)
from smokyquartz.lineage.exposure import Exposure
from smokyquartz.lineage.origin import Origin, phase_keys
from smokyquartz.store.run import Run
from smokyquartz.tokens.encode import encode_stage
from smokyquartz.tokens.shards import batch_digest, read_pieces
from smokyquartz.training.saved import checkpoints_name, model_name
from smokyquartz.workers import Workers, report_share

_TASK_TOKENS = 2**27  # a few seconds' work


@dataclass
class Verification:
    ok: bool = True
    difference: str | None = None  # the first that was found
    stages: list[str] = field(default_factory=list)
    raw_files: int = 0  # these three count what was found to be right
    stored_files: int = 0
    steps: int = 0
    unchecked: list[str] = field(default_factory=list)  # raw files: remote, gone or replaced
    foreign: list[str] = field(default_factory=list)  # public files that no build wrote


def check_chain(origin: Origin, workers: int | None) -> Verification:
    result, run = Verification(stages=list(origin.specs)), origin.run
    raw, result.unchecked = raw_files(origin)
    result.foreign = [] if origin.model else foreign_files(run)
    try:
        result.raw_files = compare(raw, "raw files")
        public = [] if origin.model else public_files(run)
        stored = [*_stored(origin)]
        result.stored_files = compare([*stored, *public], "stored files")
        if not origin.model:
            check_published(run, stored)
        exposure = Exposure(origin) if "encode" in origin.specs else None
        _check_links(origin, exposure)
        if exposure:
            result.steps = _check_batches(origin, exposure, workers)
    except (DifferenceError, QuartzError) as error:
        result.ok, result.difference = False, str(error)
    return result


def _stored(origin: Origin) -> Iterator[Expected]:
    """Each stage's files, with the checkpoints and models after the data that made them."""
    run = origin.run
    for name, spec in origin.specs.items():
        # An earlier training may never have finished.
        if name != "train" or not origin.model or run.store.folder(spec).exists():
            yield from stored_files(run, spec.address)
        if name == "encode":
            yield from _weights(origin)
    if "dedup" in origin.specs and (corpus := run.store.find(origin.specs["dedup"])):
        index = index_spec(corpus)  # `trace` may have built it
        if index != origin.specs.get("index") and run.store.folder(index).exists():
            yield from stored_files(run, index.address)


def _weights(origin: Origin) -> Iterator[Expected]:
    run = origin.run
    for key in phase_keys(origin.training):
        for address in run.store.addresses(checkpoints_name(key)):
            yield from stored_files(run, address, is_checkpoint=True)
        for address in run.store.addresses(model_name(key)):
            yield from stored_files(run, address)


def _check_links(origin: Origin, exposure: Exposure | None) -> None:
    """Each stage's key must hold the digests of what the stages before it now give."""
    if "dedup" not in origin.specs:
        return
    corpus = origin.entry("dedup")
    given = {
        "dedup": {CLEANED_TEXT: text_digest(origin.entry("clean"))},
        "index": index_spec(corpus).inputs,
    }
    if exposure:
        given["encode"] = encode_stage(corpus, exposure.course.tokenizer).spec.inputs
        given["train"] = exposure.course.spec().inputs
    if "evaluate" in origin.specs:
        given["evaluate"] = given["index"] | {
            f"the model of '{model.spec.settings['name']}'": model.digest()
            for model in origin.entry("train").parts
        }
    for stage, spec in origin.specs.items():
        for name, digest in given.get(stage, {}).items():
            if spec.inputs.get(name, digest) != digest:
                raise DifferenceError(f"The stage '{stage}' was not made from {name} as it is now.")


def _check_batches(origin: Origin, exposure: Exposure, count: int | None) -> int:
    tasks, sizes = [], []
    for plan in map(exposure.course.schedule.plan, exposure.phases):
        steps = range(1, exposure.trained_steps(plan.name) + 1)
        stride = max(_TASK_TOKENS // plan.batch_tokens, 1)
        for start in range(0, len(steps), stride):
            tasks.append((plan.name, steps[start : start + stride]))
            sizes.append(2 * plan.batch_tokens * len(tasks[-1][1]))
    check = partial(
        _first_wrong_batch, origin.run.folder, origin.model.key if origin.model else None
    )
    with tempfile.TemporaryDirectory() as scratch, Workers(count, Path(scratch)) as workers:
        if wrong := next(filter(None, workers.map(check, tasks, sizes, "batches")), None):
            raise DifferenceError(wrong)
    return sum(len(steps) for _, steps in tasks)


def _first_wrong_batch(run: Path, model: str | None, task: tuple[str, range]) -> str | None:
    (phase, steps), exposure = task, Exposure(Origin(Run(run), model))
    schedule, begin = exposure.course.schedule, exposure.course.tokenizer.facts["begin"]
    for done, step in enumerate(steps):
        given = batch_digest([read_pieces(schedule.pieces(phase, step), begin)])
        if (recorded := (exposure.metrics(phase, step) or {}).get("batch_digest")) != given:
            return (
                f"Step {step} of '{phase}' trained on the batch {recorded}, "
                f"and the data gives {given}."
            )
        if done % 64 == 0:
            report_share(done / len(steps))
    return None
