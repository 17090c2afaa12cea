"""The report's sections on evaluation: Scores and Leakage.

Scores has the paper's Tables 1, 3 and 4, and Leakage its Table 2. The model card reuses them.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from smokyquartz.core.amounts import format_percent
from smokyquartz.core.store.facts import Json, OverlapCounts
from smokyquartz.evaluation.batches import BITS_PER_BYTE
from smokyquartz.reporting.blocks import Block, Figure, Notes
from smokyquartz.reporting.charts import ChartInterval, ChartLine, difference_chart, line_chart
from smokyquartz.reporting.findings import group_by_command
from smokyquartz.reporting.outputs import RunOutputs
from smokyquartz.reporting.score_tables import (
    ScoreCurve,
    ScoresByModel,
    curve_table,
    score_caveats,
    score_tables,
    split_curves,
)
from smokyquartz.reporting.tables import Table

_PERCENT_NOTE = "All but bits per byte are in percent."
_CLEAN_NOTE = "The clean score leaves out the items that the training text holds."

_LOSS_LABELS = {
    "non_test": "Non-test split",
    "test": "Test split",
    "general": "General text",
    "reference": "Reference set",
}
_DELTA_LABELS = {
    "delta_domain": "Non-test − general",
    "delta_split": "Test − non-test",
    "delta_reference": "Test − reference",
}
_DELTA_FORMAT = "{:+.3f} ({:+.3f} to {:+.3f})"


def score_blocks(outputs: RunOutputs) -> Iterator[Block]:
    """Tabulate the scores of the build and of each `quartz eval`, and chart them against chance."""
    built = outputs.task_scores
    yield from benchmark_tables(built)
    scored: dict[str, Mapping[str, Json]] = {f"After {name}": built[name] for name in built}
    # Scores under other options are not comparable, so each command has its own table.
    by_command: dict[str, dict[str, Json]] = {}
    for command, model, results in group_by_command(outputs.findings, "scores"):
        by_command.setdefault(command, {})[model] = {t: r["scores"] for t, r in results.items()}
    for command, by_model in by_command.items():
        curves, others = split_curves(by_model)
        for model, by_task in others.items():
            scored[f"{model}, {command}"] = by_task
            yield from benchmark_tables({model: by_task}, f", from {command}")
        for (phase, task), curve in curves.items():
            yield from _curve_blocks(phase, task, curve, command)
    panels = {
        heading: rows
        for heading, by_task in scored.items()
        if (
            rows := {
                task: _over_chance(scores) for task, scores in by_task.items() if scores["chance"]
            }
        )
    }
    if panels:
        yield Figure(
            "Scores against chance, with 95% intervals. A grey one is not distinguishable from it.",
            [difference_chart(panels, title="Scores against chance", x_label="Points over chance")],
        )


def benchmark_tables(results: ScoresByModel, origin: str = "") -> Iterator[Table]:
    """Give the score tables the full captions and capitalized headings of a document."""
    for index, table in enumerate(score_tables(results)):
        sentences = [f"{table.caption}."]
        if not index:
            sentences = [f"{table.caption} of {', '.join(results)}{origin}.", _PERCENT_NOTE]
            sentences += [_CLEAN_NOTE] * ("clean" in table.number_columns)
            sentences += score_caveats(results)
        yield _for_document(table, " ".join(sentences))


def leakage_blocks(outputs: RunOutputs) -> Iterator[Block]:
    """Tabulate the corpus overlap and the loss tests of the build and of each `quartz leakage`."""
    yield from leakage_tables(outputs, outputs.task_scores)
    for command, model, results in group_by_command(outputs.findings, "overlap"):
        overlaps = {task: result["overlap"] for task, result in results.items()}
        yield from _overlap_tables(overlaps, f", from {command}")
        yield from _loss_tables(f"{model}, from {command}", results)


def leakage_tables(outputs: RunOutputs, phases: Iterable[str]) -> Iterator[Table]:
    """Tabulate the evaluate stage's corpus overlap, and its loss tests of these phases."""
    yield from _overlap_tables(outputs.task_overlap, "")
    for phase in phases:
        yield from _loss_tables(phase, outputs.task_scores[phase])


def _for_document(table: Table, caption: str) -> Table:
    return replace(
        table,
        text_columns=[str(heading).capitalize() for heading in table.text_columns],
        number_columns=[*map(_capitalize, table.number_columns)],
        note_columns=[*map(_capitalize, table.note_columns)],
        caption=caption,
    )


def _curve_blocks(phase: str, task: str, curve: ScoreCurve, command: str) -> Iterator[Block]:
    """Chart and tabulate one task's score over the checkpoints of a phase."""
    steps, last, table = [*curve], curve[max(curve)], curve_table(phase, task, curve)
    scale, unit = (1, "Bits per byte") if last["metric"] == BITS_PER_BYTE else (100, "Score, %")
    points = ([s["score"], *(s["interval"] or [s["score"]] * 2)] for s in curve.values())
    scores, lows, highs = ([scale * x for x in values] for values in zip(*points, strict=True))
    lines = [ChartLine(task, steps, scores, (lows, highs))]
    if last["chance"]:
        lines.append(ChartLine("chance", steps, [scale * last["chance"]] * len(steps)))
    yield Figure(
        f"{task} over the checkpoints of {phase}, from {command}. The band is the 95% interval.",
        [line_chart(lines, title=f"{task} by step", x_label=f"Step of {phase}", y_label=unit)],
    )
    yield _for_document(table, table.caption)
    if caveats := [*score_caveats({f"{phase}:{steps[-1]}": {task: last}})]:
        yield Notes(caveats)


def _over_chance(scores: Json) -> ChartInterval:
    return ChartInterval(
        *(100 * (x - scores["chance"]) for x in (scores["score"], *scores["interval"]))
    )


def _capitalize(words: str) -> str:
    return words.capitalize() if words.islower() else words


def _overlap_tables(overlaps: Mapping[str, OverlapCounts], origin: str) -> Iterator[Table]:
    rows = [
        [
            task,
            *(f"{counts[key]:,}" for key in ("items", "unchecked", "flagged")),
            format_percent(counts["flagged"] / counts["items"]),
            f"{counts['flagged_non_test']:,}",
        ]
        for task, counts in overlaps.items()
        if counts["items"]  # The needle task has no fixed items.
    ]
    if rows:
        yield Table(
            ["Task"],
            ["Test items", "Too short to look for", "Found", "Share", "Found of other splits"],
            rows,
            caption=f"Overlap{origin}: the items of each task that the corpus holds. "
            "A paraphrase is not found.",
        )


def _loss_tables(model: str, results: dict[str, Json]) -> Iterator[Table]:
    if not (tests := {task: result["loss"] for task, result in results.items() if result["loss"]}):
        return
    columns = [dict(_loss_cells(test)) for test in tests.values()]
    names = dict.fromkeys(name for cells in columns for name in cells)
    yield Table(
        ["Loss"],
        [*tests],
        [[name, *(cells.get(name, "-") for cells in columns)] for name in names],
        total=["Verdict", *(test["verdict"] for test in tests.values())],
        caption=f"The loss test of {model}, in nats per token on each question with its "
        "answer, with 95% intervals. The verdict compares texts of equal length."
        + "".join(f" {task}: {test['reason']}" for task, test in tests.items()),
    )


def _loss_cells(test: Json) -> Iterator[tuple[str, str]]:
    """Yield the label and the cell of each loss and difference that could be measured."""
    yield from (
        (name, f"{test[key]['loss']:.3f}") for key, name in _LOSS_LABELS.items() if test[key]
    )
    for key, name in _DELTA_LABELS.items():
        if test[key] is not None:
            yield name, _DELTA_FORMAT.format(test[key], *test["intervals"][key])
        if matched := test["at_equal_length"].get(key):
            yield (
                f"{name}, at equal length",
                _DELTA_FORMAT.format(matched["value"], matched["low"], matched["high"]),
            )
