"""Terminal views of `build`, `plan` and `export`."""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from rich.console import RenderableType, group
from rich.filesize import decimal

from smokyquartz.api.build import NOT_BUILT, Build, Plan
from smokyquartz.cli.views.data import corpus_view
from smokyquartz.cli.views.evaluation import scores_view
from smokyquartz.cli.views.text import unbroken, warning
from smokyquartz.core.amounts import format_count, pluralize
from smokyquartz.core.store.facts import (
    BuildFacts,
    EncodeSourceFacts,
    EvaluateFacts,
    ModelFacts,
    VocabularyPart,
)
from smokyquartz.data.readers.accounting import SKIPPED_LIST
from smokyquartz.reporting.account import skipped_files, source_accounts
from smokyquartz.reporting.tables import Table

if TYPE_CHECKING:
    from smokyquartz.api.export import Export


_PART_NAMES = {"english": "English", "chinese": "Chinese", "code": "code"}


@group()
def build_view(build: Build, brief: bool = False) -> Iterator[RenderableType]:
    """Summarize a build: the corpus, training, scores, warnings and where the outputs are.

    With `brief`, each source gives one reason for removal, and the stages give no times.
    """
    facts = cast("BuildFacts", {name: report.facts for name, report in build.stages.items()})
    yield corpus_view(facts["clean"], facts.get("dedup"), brief)
    if phases := facts.get("train", {}).get("phases"):
        yield ""
        yield from _training_summary(phases, facts["encode"]["sources"])
    yield ""
    if scores := facts.get("evaluate", {}).get("phases"):
        yield scores_view(scores)
        yield from _leakage_warnings(facts["evaluate"])
    yield from _vocabulary_warnings(facts.get("tokenizer", {}).get("parts", {}))
    stages = {name: stage for name, stage in build.stages.items() if name != "evaluate" or scores}
    if timings := [
        f"{name} {stage.seconds:.1f} s" for name, stage in stages.items() if stage.reason
    ]:
        yield "Built:" if brief else f"Built: {', '.join(timings)}."
    else:
        yield "Nothing to build: every stage is finished."
    for folder, content in _output_folders(facts):
        yield unbroken(f"  {build.run / folder}: {content}")


@group()
def plan_view(plan: Plan) -> Iterator[RenderableType]:
    """Show the stages that would run, the phases, the mix, and the memory and time they need."""
    if set(plan.stages.values()) == {NOT_BUILT}:
        yield "Every stage would run. To compare with what a run has finished, give --out."
    else:
        stages = [(name, reason or "no, it is finished") for name, reason in plan.stages.items()]
        yield Table(["stage", "would it run, and why"], [], stages)
    yield ""
    phases = [
        (
            phase.name,
            f"{phase.optimizer}, {phase.schedule}",
            f"{phase.context:,}",
            f"{phase.batch_tokens:,}",
            f"{phase.steps:,}",
            format_count(phase.steps * phase.batch_tokens),
            " → ".join(dict.fromkeys(f"{segment.learning_rate:.2g}" for segment in phase.segments)),
        )
        for phase in plan.phases
    ]
    yield Table(
        ["phase", "optimizer"], ["context", "batch", "steps", "tokens", "learning rate"], phases
    )
    yield ""
    sources = [
        (
            name,
            use.group,
            "?" if use.tokens is None else format_count(use.tokens),
            format_count(use.trained_tokens),
            "?" if use.epochs is None else f"{use.epochs:.2f}",
        )
        for name, use in plan.sources.items()
    ]
    yield Table(["source", "group"], ["tokens", "trained on", "epochs"], sources)
    yield ""
    labels: dict[str, list[str]] = {
        "phase": list(plan.costs),
        "trains": [phase.trainable for phase in plan.phases],
        "layout": [str(cost.layout) for cost in plan.costs.values()],
    }
    if set(labels["trains"]) == {"all"}:
        del labels["trains"]
    costs = [
        (*names, decimal(cost.memory_bytes), _format_duration(cost.days))
        for cost, names in zip(plan.costs.values(), zip(*labels.values(), strict=True), strict=True)
    ]
    yield Table(list(labels), ["memory", "time"], costs)
    yield ""
    yield f"{format_count(plan.parameters)} parameters, with a vocabulary of {plan.vocabulary:,}."
    duration = _format_duration(plan.days)
    yield f"The training steps take about {duration} on {_describe_hardware(plan)}."
    yield f"The run takes up to about {decimal(plan.disk_bytes)} of disk."
    if plan.device.kind == "cpu":
        yield "To plan for GPUs, give --devices."
    if plan.estimated:
        yield "Tokens are estimated from sizes. They are exact after `--until encode`."
    yield from map(warning, _plan_warnings(plan))


def export_view(export: "Export") -> str:
    """Show what was exported, with the `--data-path` argument for Megatron."""
    if not export.documents:
        origin = f" after step {export.step} of '{export.phase}'" if export.phase else ""
        upload = f"\nUploaded to {export.url}" if export.url else ""
        files = ", ".join(export.files)
        return f"{export.folder}: the model{origin}\nIn that folder: {files}{upload}"
    lines = [
        f"{export.folder / split}: {count:,} documents"
        + (f", {export.tokens[split]:,} tokens" if export.tokens else "")
        for split, count in export.documents.items()
    ]
    if count := export.conversations_left_out:
        lines.append(
            f"{count:,} conversations are left out: this format has no loss mask to train on the "
            "replies alone. `smokyquartz.Batches` yields them with one."
        )
    if export.weights:
        pairs = [
            (f"{weight:g}", str(export.folder / name)) for name, weight in export.weights.items()
        ]
        lines.append(f"For Megatron: --data-path {' '.join(map(shlex.join, pairs))}")
    return "\n".join(lines)


def _training_summary(
    phases: dict[str, ModelFacts], sources: dict[str, EncodeSourceFacts]
) -> Iterator[RenderableType]:
    first, last = (list(phases.values())[end] for end in (0, -1))
    # Only a model with `model.start` is measured before its first step.
    measured = [first.get("validation_before", {}), last["validation"]]
    scores = {"held-out loss": "loss", "bits/byte": "bits_per_byte"} if any(measured) else {}
    trained = {
        name: sum(phase["tokens"].get(name, 0) for phase in phases.values()) for name in sources
    }
    rows = [
        (
            *(name, format_count(source["tokens"]), format_count(trained[name])),
            f"{trained[name] / max(source['tokens'], 1):.2f}",
            *(
                " → ".join(f"{each[name][key]:.3f}" for each in measured if name in each)
                for key in scores.values()
            ),
        )
        for name, source in sources.items()
    ]
    yield Table(["source"], ["tokens", "trained on", "epochs", *scores], rows)
    for name, phase in phases.items():
        if count := phase["skipped_steps"]:
            steps = pluralize(count, "step")
            yield warning(f"{name}: skipped {steps} with a loss that was not finite.")


def _leakage_warnings(evaluated: EvaluateFacts) -> Iterator[RenderableType]:
    for task, overlap in evaluated["overlap"].items():
        if overlap["flagged"]:
            items = pluralize(overlap["items"], "item")
            yield warning(f"{task}: the corpus holds {overlap['flagged']:,} of its {items}.")
    for phase, tasks in evaluated["phases"].items():
        for task, scores in tasks.items():
            if scores["loss"] and scores["loss"]["verdict"] == "evidence":
                yield warning(f"{task} may have leaked into '{phase}'. {scores['loss']['reason']}")


def _vocabulary_warnings(parts: dict[str, VocabularyPart]) -> Iterator[RenderableType]:
    for name, part in parts.items():
        if part["tokens"] < part["budget"]:
            yield warning(
                f"The vocabulary has {part['tokens']:,} {_PART_NAMES[name]} tokens, not "
                f"{part['budget']:,}: the corpus has too little such text for more."
            )


def _output_folders(facts: BuildFacts) -> Iterator[tuple[str, str]]:
    """Yield each public output of the run, with a description of what it holds."""
    if "dedup" in facts:
        kept = sum(source["documents"] for source in facts["dedup"]["sources"].values())
        records = sum(source["records"] for source in facts["clean"]["sources"].values())
        yield "corpus", pluralize(kept, "document")
        yield "removed", f"{pluralize(records - kept, 'record')}, each with its reason"
        if skipped := skipped_files(source_accounts(facts["clean"]["sources"], {}).values()):
            yield SKIPPED_LIST, f"{pluralize(skipped, 'skipped file')}, each with its reason"
    if "tokenizer" in facts:
        yield "tokenizer", f"{facts['tokenizer']['size']:,} tokens"
    for name, phase in facts.get("train", {}).get("phases", {}).items():
        yield (
            f"models/{name}",
            f"{format_count(phase['parameters'])} parameters, {pluralize(phase['step'], 'step')}",
        )
    if facts.get("evaluate", {}).get("phases"):
        yield "evaluation", "scores, prompts, outputs, and items in the corpus"
    if "report" in facts:
        yield "report.html", "the whole build on one page"


def _format_duration(days: float) -> str:
    for unit, count in (("days", days), ("hours", days * 24), ("minutes", days * 1440)):
        if count >= 2:
            return f"{count:,.{int(count < 10)}f} {unit}"
    return pluralize(max(1, round(days * 86_400)), "second")


def _describe_hardware(plan: Plan) -> str:
    device, count = plan.device, next(iter(plan.costs.values())).layout.devices
    name = "this CPU" if device.kind == "cpu" else pluralize(count, "GPU")
    return f"{name} at {device.mfu:.0%} of {device.tflops:,g} TFLOP/s"


def _plan_warnings(plan: Plan) -> Iterator[str]:
    unreadable = {name: use.problem for name, use in plan.sources.items() if use.problem}
    if unreadable:
        yield (
            f"A build would stop, since {pluralize(len(unreadable), 'source')} cannot be read. "
            "The figures assume that each is as large as the model can use. "
            + next(iter(unreadable.values()))
        )
    for name, use in plan.sources.items():
        if use.heavily_repeated:
            yield (
                f"{name} is repeated {use.epochs:.1f} times, and the model may memorize it. "
                "Lower its share, or add text."
            )
    yield from plan.left_out
    if too_large := [
        name for name, cost in plan.costs.items() if cost.memory_bytes > plan.device.memory_bytes
    ]:
        yield (
            f"A device's {decimal(plan.device.memory_bytes)} cannot hold {' or '.join(too_large)}. "
            "Give more --devices, or for a long context --sequence."
        )
    for name, steps in plan.abandoned_steps.items():
        verb = "may" if plan.estimated else "would"
        yield f"It {verb} abandon {steps:,} trained steps of '{name}', which needs --retrain."
