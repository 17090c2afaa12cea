"""The report stage, which writes `report.html` and the cards of the trained models.

Every build computes these cache keys, so the rendering code is imported only when it has to run.
"""

import re
import textwrap
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from smokyquartz.core import progress
from smokyquartz.core.errors import QuartzError
from smokyquartz.core.store.artifacts import Artifact, StageOutput, by_stage_name
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.files import digest_json
from smokyquartz.core.store.run import REPORT_FILE, Run
from smokyquartz.core.store.stage import Stage
from smokyquartz.data.cleaning.redaction import mask_name
from smokyquartz.reporting.findings import Finding, delete_findings, save_finding
from smokyquartz.reporting.outputs import RunOutputs, open_outputs
from smokyquartz.reporting.public_recipe import public_path

VERSION = 5
_MAX_FAILURE_CHARACTERS = 500


def report_stage(outputs: RunOutputs) -> Stage:
    """Define the stage that renders the report of these outputs."""
    return Stage(_report_key(outputs), lambda _, out: _write_report(outputs, out))


def make_report(run: Run, forget: str | None) -> tuple[RunOutputs, list[str]]:
    """Write the report outside a build, for whichever stages are finished.

    The findings that match `forget` are deleted first. Returns the outputs and their titles.
    """
    run.artifact("clean")  # Check this first, since locking a folder would make it a run.
    with run.locked():
        forgotten = []
        if forget is not None:
            with run.side_store() as store:
                forgotten = delete_findings(forget, store)
        _page_artifact(outputs := open_outputs(run))
        publish_report(run, outputs)
    return outputs, forgotten


def add_to_report(run: Run, findings: Iterable[Finding]) -> None:
    """Store the findings of `eval` or `leakage`, and refresh the report if the run has one.

    If the run is read-only or being built, this only logs, so that the command keeps its result.
    """
    try:
        with run.side_store() as store:
            for finding in findings:
                save_finding(finding, store)
    except QuartzError:
        progress.log(f"Not added to the report, since {run.folder} cannot be written to.")
        return
    try:
        if (run.folder / REPORT_FILE).exists():
            with run.locked():
                run.publish(REPORT_FILE, _page_artifact(open_outputs(run)))
            progress.log(f"Added to {run.folder / REPORT_FILE}")
    except QuartzError:
        progress.log(f"Kept for the next report of {run.folder}, which is busy or damaged.")


def publish_report(run: Run, outputs: RunOutputs) -> None:
    """Publish the report of exactly these outputs if there is one, and remove any other.

    The models get their cards even from a build that stops before the report stage.
    """
    run.update_record(recipe=outputs.recipe)  # `open_outputs` reads it from there.
    # A finding that arrived after the report stage ran changes the key, so render it again.
    has_failed = outputs.unfinished_training and outputs.unfinished_training.failure
    is_wanted = "report" in run.record["current"] or outputs.divergence or has_failed
    page = _page_artifact(outputs) if is_wanted else run.store.find(_report_key(outputs))
    run.publish(REPORT_FILE, *filter(None, [page]))
    if "train" in outputs.stages:
        run.publish("models", *outputs.stages["train"].parts, _cards_artifact(outputs))


def record_failure(run: Run, error: Exception) -> None:
    """Note in `run.json` the error that ended the last training. The next build clears it.

    The report shows it, so it is masked, and its paths and URLs are cut as the recipe's are.
    """
    message = str(error) if isinstance(error, QuartzError) else f"{type(error).__name__}: {error}"
    message = re.sub(r"[^\s'\"`(=]+", lambda word: public_path(word[0]), message)
    *earlier, last = run.record["trainings"]
    last = last | {
        "failure": textwrap.shorten(mask_name(message), _MAX_FAILURE_CHARACTERS, placeholder="…")
    }
    run.update_record(trainings=[*earlier, last])


def _key_inputs(outputs: RunOutputs) -> dict[str, str]:
    stages = by_stage_name(outputs.stages)
    inputs = {
        f"the output of {stage}": artifact.cache_key.key for stage, artifact in stages.items()
    }
    # Other devices give other weights under the same cache key, so use the weights' digest.
    if trained := outputs.stages.get("train"):
        inputs["the output of train"] = trained.digest()
    return {"the recipe": digest_json(outputs.recipe), **inputs}


def _report_key(outputs: RunOutputs) -> CacheKey:
    inputs = _key_inputs(outputs) | {"the run's name": digest_json(outputs.name)}
    if training := outputs.unfinished_training:
        sizes = [file.stat().st_size for file in training.metrics.values()]
        inputs["the unfinished training"] = digest_json([sizes, training.failure])
    if outputs.findings:
        inputs["what eval and leakage found"] = digest_json(outputs.findings)
    if outputs.divergence:
        inputs["the divergence"] = digest_json(str(outputs.divergence.error()))
    return CacheKey("report", VERSION, {}, inputs)


def _page_artifact(outputs: RunOutputs) -> Artifact:
    return outputs.store.find_or_make(_report_key(outputs), partial(_write_report, outputs))


def _write_report(outputs: RunOutputs, folder: Path) -> StageOutput:
    from smokyquartz.reporting.page import report_page

    (folder / REPORT_FILE).write_text(report_page(outputs), "utf-8", "replace")
    return StageOutput({}, [_cards_artifact(outputs)] if "train" in outputs.stages else [])


def _cards_artifact(outputs: RunOutputs) -> Artifact:
    def write(folder: Path) -> StageOutput:
        from smokyquartz.reporting.cards import write_cards

        for plan in outputs.plans:
            weights = outputs.weight_digests(plan.name)
            write_cards(outputs, plan.name, plan.steps, weights, folder / "models" / plan.name)
        return StageOutput({})

    return outputs.store.find_or_make(
        CacheKey("report-cards", VERSION, {}, _key_inputs(outputs)), write
    )
