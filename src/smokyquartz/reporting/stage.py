"""The report stage: `report.html`, and the cards of the models.

Every build works out these keys, so what draws and writes is imported only when it has to run.
"""

from functools import partial
from pathlib import Path

from smokyquartz.reporting.outputs import Outputs
from smokyquartz.store.entries import Entry, Output, Store
from smokyquartz.store.files import digest_json
from smokyquartz.store.run import Run
from smokyquartz.store.spec import Spec
from smokyquartz.store.stage import Stage

VERSION = 1
REPORT_FILE = "report.html"


def report_stage(outputs: Outputs) -> Stage:
    return Stage(_spec("report", outputs), lambda shop, out: _write(outputs, shop.store, out))


def make_report(run: Run, outputs: Outputs) -> None:
    """Outside a build, for whichever stages are finished. The run must be locked."""
    if not run.store.find(spec := _spec("report", outputs)):
        run.store.make(spec, partial(_write, outputs, run.store))
    publish_report(run, outputs)


def publish_report(run: Run, outputs: Outputs) -> None:
    """Show the report of these outputs if there is one, and never another.

    The models get their cards even from a build that stops short of the report.
    """
    run.take_note(recipe=outputs.recipe)  # for `open_outputs`
    run.publish(REPORT_FILE, *filter(None, [run.store.find(_spec("report", outputs))]))
    if "train" in outputs.stages:
        run.publish("models", *outputs.stages["train"].parts, _cards(outputs, run.store))


def _spec(name: str, outputs: Outputs) -> Spec:
    inputs = {f"the output of {stage}": entry.spec.key for stage, entry in outputs.stages.items()}
    if trained := outputs.stages.get("train"):  # under one key, other devices give other weights
        inputs["the output of train"] = trained.digest()
    return Spec(name, VERSION, {}, {"the recipe": digest_json(outputs.recipe), **inputs})


def _write(outputs: Outputs, store: Store, folder: Path) -> Output:
    from smokyquartz.reporting.page import report_page

    (folder / REPORT_FILE).write_text(report_page(outputs), "utf-8", "replace")
    return Output({}, [_cards(outputs, store)] if "train" in outputs.stages else [])


def _cards(outputs: Outputs, store: Store) -> Entry:
    def write(folder: Path) -> Output:
        from smokyquartz.reporting.cards import write_cards

        for plan in outputs.plans:
            weights = outputs.weights(plan.name)
            write_cards(outputs, plan.name, plan.steps, weights, folder / "models" / plan.name)
        return Output({})

    return store.find(spec := _spec("report-cards", outputs)) or store.make(spec, write)
