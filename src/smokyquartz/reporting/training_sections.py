"""The report's sections on training: Tokenizer, Mix, Training, and why a training stopped.

Tokenizer is the paper's Figure 3. The model card reuses the tables.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain

import numpy as np

from smokyquartz.core.amounts import format_count, format_percent, pluralize
from smokyquartz.core.store.facts import ModelFacts
from smokyquartz.reporting.blocks import Block, CodeListing, Figure
from smokyquartz.reporting.charts import (
    ChartLine,
    bar_chart,
    largest_colours,
    line_chart,
    member_colours,
)
from smokyquartz.reporting.curves import PhaseMetrics, downsample, load_metrics
from smokyquartz.reporting.data_sections import raw_sizes
from smokyquartz.reporting.outputs import RunOutputs
from smokyquartz.reporting.tables import Table
from smokyquartz.tokens.phases import PhasePlan

_CURVE_POINTS = 300  # of a curve over all phases
_MIN_PHASE_POINTS = 20  # of one phase
_LINES_PER_CHART = 8


def tokenizer_blocks(outputs: RunOutputs) -> Iterator[Block]:
    """Chart the tokenizer's compression, by source and against the number of code tokens."""
    if "tokenizer" not in outputs.stages:
        return
    parts = outputs.vocabulary_parts
    part_sizes = ", ".join(f"{part['tokens']:,} {name.title()}" for name, part in parts.items())
    if "start" in outputs.recipe.get("model", {}):
        part_sizes += " added to the starting model's"
    sentences = [
        f"The vocabulary has {outputs.stages['tokenizer'].facts['size']:,} tokens"
        + (
            f", with {part_sizes.replace('Code', 'code')}."
            if parts
            else ", from an existing tokenizer."
        )
    ]
    charts = []
    if curves := outputs.code_compression:
        lines = [
            ChartLine(name, [*dict(points)], [*dict(points).values()])
            for name, points in curves.items()
        ]
        x, y = "Code tokens merged", "Bytes per token"
        charts.append(line_chart(lines, title="Compression", x_label=x, y_label=y))
        sentences.append(
            f"The curves give the compression of held-out {', '.join(curves)} against the number "
            "of code tokens merged into it."
        )
    if encoded := outputs.encoded_sources:
        compression = {
            name: {"text": source["bytes"] / max(source["tokens"], 1)}
            for name, source in encoded.items()
        }
        charts.append(bar_chart(compression, title="Bytes per token", formatter="{:.2f}".format))
        sentences.append("The bars give each source's bytes per token.")
    yield Figure(" ".join(sentences), charts)


def mix_blocks(outputs: RunOutputs) -> Iterator[Block]:
    """Compare the data mix that the recipe asked for with the mix that was trained on."""
    if not (phases := outputs.trained_phases):
        return
    mixes: dict[str, Mapping[str, float]] = {}
    for plan in outputs.plans:
        tokens = phases[plan.name]["tokens"]
        mixes[f"{plan.name}, asked"] = plan.source_shares
        mixes[f"{plan.name}, trained"] = {s: n / sum(tokens.values()) for s, n in tokens.items()}

    bars = partial(bar_chart, formatter="{:.0%}".format, shares=True)
    sizes = raw_sizes(outputs)
    colours = largest_colours(outputs.by_group(sizes))
    groups = {name: outputs.group(name) for name in sorted(sizes, key=lambda name: -sizes[name])}
    charts = [bars(mixes, title="Tokens by source", colours=member_colours(colours, groups))]
    if (by_group := {name: outputs.by_group(mix) for name, mix in mixes.items()}) != mixes:
        charts.insert(0, bars(by_group, title="Tokens by group", colours=colours))
    yield Figure(
        "Shares of each phase's tokens, as the recipe asked for them and as its batches had them."
        + " A source has a shade of its group's colour." * (len(charts) > 1),
        charts,
    )

    trained = sum((Counter(phase["tokens"]) for phase in phases.values()), Counter[str]())
    rows = [
        [
            name,
            outputs.group(name),
            *(format_percent(mix.get(name, 0)) for mix in mixes.values()),
            format_count(trained[name]),
            f"{trained[name] / max(source['tokens'], 1):.2f}",
        ]
        for name, source in outputs.encoded_sources.items()
    ]
    yield Table(
        ["Source", "Group"],
        [*mixes, "Tokens", "Epochs"],
        rows,
        caption="The mix by source. Tokens and epochs are over all phases."
        + padding_note(outputs.plans),
    )


def padding_note(plans: Sequence[PhasePlan]) -> str:
    """Return a sentence for a caption, if its token counts include a chat phase's padding."""
    has_chat = any(plan.chat for plan in plans)
    return " A row of conversations counts in full, padding included." if has_chat else ""


def exclusion_notes(plans: Sequence[PhasePlan]) -> list[str]:
    """Say how many documents each phase excludes, in one paragraph or none."""
    counts = ", ".join(
        f"{pluralize(plan.excluded_documents, 'document')} in '{plan.name}'"
        for plan in plans
        if plan.excluded_documents
    )
    note = (
        f"Excluded from training: {counts}. They stay in the corpus and in the counts of tokens, "
        "and their loss is masked."
    )
    return [note] if counts else []


def training_blocks(outputs: RunOutputs) -> Iterator[Block]:
    """Show the phases, the loss and learning rate curves, and the held-out losses."""
    if not (phases := outputs.trained_phases):
        return
    plans, sources = outputs.plans, [*outputs.kept]
    yield phase_table(plans)
    yield from exclusion_notes(plans)
    metrics = {plan.name: load_metrics(outputs.metrics_file(plan.name), sources) for plan in plans}
    starts = _steps_before(metrics)
    marks = {starts[plan.name] + 1.0: plan.name for plan in plans[1:]}
    marks |= {
        starts[plan.name] + step: text
        for plan in plans
        for step, text in change_marks(plan).items()
    }
    skipped = sum(phase["skipped_steps"] for phase in phases.values())
    yield Figure(
        "Training loss and learning rate. Where a point stands for several steps, the line is "
        "their mean and the band their range, so that no spike is lost. Dashed lines mark new "
        "phases and changes."
        + (
            f" Skipped because the loss or gradient was not finite: {pluralize(skipped, 'step')}."
            if skipped
            else ""
        ),
        [
            _metric_chart(metrics, marks, "loss", "Training loss, nats per token"),
            _metric_chart(metrics, marks, "learning_rate", "Learning rate"),
        ],
    )
    sizes = raw_sizes(outputs)
    largest_first = sorted(sources, key=lambda name: -sizes[name])  # to match the colours
    if charts := [*_held_out_charts(metrics, marks, largest_first)]:
        yield Figure("Bits per byte on each source's held-out documents.", charts)
        yield held_out_table(phases)
    if lines := [*_position_lines(phases)]:
        x, y = "Position in the context, up to", "Held-out loss, nats per token"
        yield Figure(
            "Loss by position, after each phase. A point is the mean since the one before, so the "
            "first ones rest on few tokens. Only long documents reach the last ones.",
            [line_chart(lines, title="Loss by position", x_label=x, y_label=y, log_x=True)],
        )


def divergence_blocks(outputs: RunOutputs) -> Iterator[Block]:
    """Show why training stopped, how to resume, and the phase's curves up to that step."""
    if not (divergence := outputs.divergence):
        return
    plan = divergence.plan
    yield CodeListing(f"{divergence.summary} {divergence.advice}", "toml", divergence.toml)
    metrics = {plan.name: load_metrics(divergence.metrics_file, [*outputs.kept])}
    marks = {step: text for step, text in change_marks(plan).items() if step <= divergence.step}
    if divergence.checkpoint:
        marks[divergence.checkpoint] = "last good checkpoint"
    yield Figure(
        f"The phase '{plan.name}' until it was stopped. A step that was not finite has no loss.",
        _health_charts(metrics, marks),
    )
    yield phase_table(outputs.plans_through(plan.name))


def unfinished_blocks(outputs: RunOutputs) -> Iterator[Block]:
    """Show how far a training has come that failed, was stopped or is still running."""
    if not (training := outputs.unfinished_training):
        return
    metrics = {name: load_metrics(file, [*outputs.kept]) for name, file in training.metrics.items()}
    metrics = {name: phase for name, phase in metrics.items() if phase.steps}
    reached = ", ".join(
        f"{metrics[plan.name].steps if plan.name in metrics else 0:,} of {plan.steps:,} in "
        f"'{plan.name}'"
        for plan in outputs.plans
    )
    state = "failed" if training.failure else "was stopped, or is still running"
    summary = (
        f"Training {state}. Steps made: {reached}. Building again resumes from the last checkpoint."
    )
    yield CodeListing(summary, "text", training.failure) if training.failure else summary
    if metrics:
        yield Figure("The training so far.", _health_charts(metrics, {}))
    yield phase_table(outputs.plans)


def change_marks(plan: PhasePlan) -> dict[float, str]:
    """Label each step at which the learning rate or the mix was changed mid-phase."""
    marks: dict[float, str] = {}
    for change in plan.changes:
        changed = plan.change_at(change.step)
        labels = [f"peak learning rate {change.learning_rate:.3g}"] * ("learning_rate" in changed)
        marks[change.step] = ", ".join(labels + ["new mix"] * ("mix" in changed))
    return marks


def phase_table(plans: Sequence[PhasePlan]) -> Table:
    """Tabulate the phases' hyperparameters, with mid-phase changes in the caption."""
    changes = [
        f" From step {step:,} of {plan.name}: {text}."
        for plan in plans
        for step, text in change_marks(plan).items()
    ]
    rows = [
        [
            f"{plan.name} (chat)" if plan.chat and plan.name != "chat" else plan.name,
            f"{plan.optimizer}, {plan.schedule}",
            *(f"{count:,.0f}" for count in (plan.context, plan.rope_base, plan.steps)),
            format_count(plan.batch_tokens),
            f"{plan.learning_rate:.3g}",
        ]
        for plan in plans
    ]
    return Table(
        ["Phase", "Optimizer"],
        ["Context", "RoPE base", "Steps", "Tokens per step", "Peak learning rate"],
        rows,
        caption="The phases, each starting from the weights of the one before."
        + "".join(changes)
        + _optimizer_settings(plans),
    )


def held_out_table(phases: Mapping[str, ModelFacts]) -> Table:
    """Tabulate each source's validation loss and bits per byte at the end of each phase."""
    keys = {"loss": "Loss", "bits_per_byte": "Bits/byte"}
    scores = [phase["validation"] for phase in phases.values()]
    return Table(
        ["Source"],
        [f"{title}, {name}" for name in phases for title in keys.values()],
        [
            [
                name,
                *(
                    f"{by_source[name][key]:.3f}" if name in by_source else "-"
                    for by_source in scores
                    for key in keys
                ),
            ]
            for name in dict.fromkeys(chain(*scores))
        ],
        caption="Loss in nats per token, and bits per byte, on held-out documents "
        "at the end of a phase.",
    )


def _optimizer_settings(plans: Sequence[PhasePlan]) -> str:
    """Write one sentence for each distinct set of optimizer settings, naming its phases."""
    phases: dict[str, list[str]] = {}
    for plan in plans:
        clipping = f"gradient clipping at {plan.clip:g}" if plan.clip else "no gradient clipping"
        settings = (
            f"weight decay {plan.weight_decay:g}, AdamW betas {plan.betas[0]:g} and "
            f"{plan.betas[1]:g}, {clipping}" + ", FP8 matrix products" * (plan.precision == "fp8")
        )
        if plan.trainable != "all":
            lora = f"LoRA of rank {plan.lora_rank} (alpha {plan.lora_alpha})"
            trained = plan.trainable.replace("lora", lora).replace("+", " and ")
            settings = f"{trained} only, {settings}"
        phases.setdefault(settings, []).append(plan.name)
    return "".join(f" In {', '.join(names)}: {settings}." for settings, names in phases.items())


def _steps_before(phases: Mapping[str, PhaseMetrics]) -> dict[str, int]:
    """Count the steps that precede each phase."""
    steps = (metrics.steps for metrics in phases.values())
    return dict(zip(phases, accumulate(steps, initial=0), strict=False))


def _health_charts(phases: Mapping[str, PhaseMetrics], marks: Mapping[float, str]) -> list[str]:
    """Chart the loss, the gradient norm and the learning rate, where they have a finite value."""
    titles = {
        "loss": "Training loss, nats per token",
        "gradient_norm": "Gradient norm",
        "learning_rate": "Learning rate",
    }
    return [
        _metric_chart(phases, marks, series, title)
        for series, title in titles.items()
        if any(np.isfinite(metrics.series[series]).any() for metrics in phases.values())
    ]


def _metric_chart(
    phases: Mapping[str, PhaseMetrics], marks: Mapping[float, str], series: str, title: str
) -> str:
    """Chart one metric over all phases."""
    starts, lines = _steps_before(phases), []
    for name, metrics in phases.items():
        max_points = _CURVE_POINTS * metrics.steps // sum(phase.steps for phase in phases.values())
        curve = downsample(
            metrics.series[series], max(max_points, _MIN_PHASE_POINTS), starts[name] + 1
        )
        lines.append(curve.line(name))
    return line_chart(lines, title=title, x_label="Step", y_label=title, marks=marks)


def _held_out_charts(
    phases: Mapping[str, PhaseMetrics], marks: Mapping[float, str], sources: Sequence[str]
) -> Iterator[str]:
    starts = _steps_before(phases)
    scores = {
        starts[name] + step: by_source
        for name, metrics in phases.items()
        for step, by_source in metrics.validation.items()
    }
    lines = []
    for source in sources:
        by_step = {
            step: (by_source[source] or {}).get("bits_per_byte")
            for step, by_source in scores.items()
        }
        if measured := {step: score for step, score in by_step.items() if score is not None}:
            lines.append(ChartLine(source, [*measured], [*measured.values()]))
    title, count = "Held-out bits per byte", math.ceil(len(lines) / _LINES_PER_CHART)
    for index in range(count):
        chunk = lines[len(lines) * index // count : len(lines) * (index + 1) // count]
        yield line_chart(chunk, title=title, x_label="Step", y_label=title, marks=marks)


def _position_lines(phases: Mapping[str, ModelFacts]) -> Iterator[ChartLine]:
    for name, phase in phases.items():
        if buckets := phase.get("loss_by_position"):
            yield ChartLine(name, [b["end"] for b in buckets], [b["loss"] for b in buckets])
