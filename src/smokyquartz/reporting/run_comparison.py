"""The result of `quartz compare`: the differences between runs, as tables and as a page."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from smokyquartz.core.store.cache_key import flatten_settings
from smokyquartz.core.store.files import digest_json
from smokyquartz.evaluation.batches import BITS_PER_BYTE
from smokyquartz.evaluation.paired import PairedScore
from smokyquartz.reporting.blocks import Block, Figure, Notes, masked
from smokyquartz.reporting.charts import ChartInterval, ChartLine, difference_chart, line_chart
from smokyquartz.reporting.curves import downsample, load_metrics
from smokyquartz.reporting.outputs import RunOutputs
from smokyquartz.reporting.public_recipe import shareable_recipe
from smokyquartz.reporting.removals import removed_by_rule
from smokyquartz.reporting.render import render_template
from smokyquartz.reporting.score_tables import PAIRED_COLUMNS, paired_cells
from smokyquartz.reporting.tables import Table

_MAX_POINTS = 300  # of one run's curve, shared among its phases by their steps
LOSS_TITLE, TOKENS_TITLE = "Training loss, nats per token", "Tokens trained on"

ByRun = dict[str, Any]


@dataclass(frozen=True)
class LossCurve:
    """A run's training loss over its phases. A point is the mean of some steps."""

    tokens: list[int]
    loss: list[float]


@dataclass(frozen=True)
class ScoreComparison:
    """Each later run against the first, on one task or one source's text."""

    metric: str
    runs: dict[str, PairedScore]


@dataclass(frozen=True)
class Comparison:
    """What differs between runs. The first of `runs` is the baseline."""

    runs: list[str]  # the last parts of their paths
    recipes: dict[str, ByRun]  # by key; None where a recipe leaves it out
    corpora: dict[str, dict[str, ByRun]]  # by source and measure; None where a run lacks the source
    curves: dict[str, LossCurve]
    bits_per_byte: dict[str, ScoreComparison]  # by source, on text that no run trained on
    scores: dict[str, ScoreComparison]  # by task
    notes: list[str]
    html: Path | None

    def recipe_blocks(self) -> list[Table | str]:
        rows = [
            [key, *("(not set)" if v is None else _format_setting(v) for v in by_run.values())]
            for key, by_run in self.recipes.items()
        ]
        caption = "The keys that differ."
        table = Table(["key", *self.runs], [], rows, caption=caption, whole_first_column=True)
        return [table if rows else "The recipes are the same, apart from any outside paths."]

    def corpus_blocks(self) -> list[Table | str]:
        rows = [
            [source, measure, *map(_format_measure, by_run.values())]
            for source, measures in self.corpora.items()
            for measure, by_run in measures.items()
        ]
        table = Table(["source", "measure"], self.runs, rows, caption="What differs, by source.")
        return [table if rows else "The corpora are the same."]

    def paired_table(self, compared: Mapping[str, ScoreComparison], heading: str) -> Table:
        """Tabulate `bits_per_byte` or `scores`."""
        skip = len(self.runs) == 2  # The one other run names its column.
        rows = [
            [name, *[run][skip:], *paired_cells(asdict(paired), scores.metric)]
            for name, scores in compared.items()
            for run, paired in scores.runs.items()
        ]
        has_points = any(scores.metric != BITS_PER_BYTE for scores in compared.values())
        return Table(
            [heading, *["run"][skip:]],
            [self.runs[0], self.runs[1] if skip else "score", *PAIRED_COLUMNS],
            rows,
            caption=f"Against {self.runs[0]}, with intervals paired by item."
            + " All but bits per byte are in percent." * has_points,
            note_columns=["verdict"],
            stack_if_wide=True,
        )

    def page(self) -> str:
        """Render one HTML page, with no text of any corpus, no script and nothing to fetch."""
        lines = [ChartLine(run, curve.tokens, curve.loss) for run, curve in self.curves.items()]
        chart = line_chart(lines, title=LOSS_TITLE, x_label=TOKENS_TITLE, y_label=LOSS_TITLE)
        sections: dict[str, list[Block]] = {
            "Notes": [Notes(self.notes)] if self.notes else [],
            "Recipes": [*self.recipe_blocks()],
            "Corpora": [*self.corpus_blocks()],
            "Training": [Figure("Each run's loss is on its own mix of text.", [chart])],
            "Text": [*self._paired_blocks(self.bits_per_byte, "source")],
            "Scores": [*self._paired_blocks(self.scores, "task")],
        }
        if self.bits_per_byte:
            sections["Text"].insert(0, "Bits per byte on text that none of the runs trained on.")
        return render_template(
            __package__,
            "report.html",
            title="Comparison of runs",
            stages=[*map(masked, self.runs)],
            headline={},
            sections={name: [*map(masked, blocks)] for name, blocks in sections.items() if blocks},
        )

    def _paired_blocks(
        self, compared: Mapping[str, ScoreComparison], heading: str
    ) -> Iterator[Block]:
        if not compared:
            return
        yield self.paired_table(compared, heading)
        by_unit: dict[str, dict[str, dict[str, ChartInterval]]] = {}  # then by run and by name
        for name, scores in compared.items():
            scale, unit = (1, BITS_PER_BYTE) if scores.metric == BITS_PER_BYTE else (100, "points")
            for run, paired in scores.runs.items():
                if paired.interval:
                    values = (scale * value for value in (paired.difference, *paired.interval))
                    by_unit.setdefault(unit, {}).setdefault(run, {})[name] = ChartInterval(*values)
        for unit, panels in by_unit.items():
            title = f"Difference from {self.runs[0]}, in {unit}"
            yield Figure(
                "Differences with 95% intervals. A grey one is not distinguishable from zero.",
                [difference_chart(panels, title=title, x_label=title)],
            )


def recipe_differences(runs: Mapping[str, RunOutputs]) -> dict[str, ByRun]:
    """Find the keys that the recipes set differently. Phases are matched by their order."""
    recipes = {}
    for run, outputs in runs.items():
        recipe = shareable_recipe(outputs.recipe)
        phases = {str(number): phase for number, phase in enumerate(recipe.get("phases", []), 1)}
        flat = flatten_settings(recipe | {"phases": phases})
        recipes[run] = {key: json.loads(value) for key, value in flat.items()}
    return dict(sorted(_differences(recipes).items()))


def corpus_differences(runs: Mapping[str, RunOutputs]) -> dict[str, dict[str, ByRun]]:
    """Find how each source differs: in its size, its text, and what each rule removed."""
    removals = {run: removed_by_rule(outputs) for run, outputs in runs.items()}
    rules = dict.fromkeys(rule for by_rule in removals.values() for rule in by_rule)
    differences = {}
    for source in dict.fromkeys(name for outputs in runs.values() for name in outputs.kept):
        measures: dict[str, dict[str, Any]] = {run: {} for run in runs}
        for run, outputs in runs.items():
            if kept := outputs.kept.get(source):
                digests = [shard.digest("corpus/") for shard in outputs.shards["dedup"][source]]
                measures[run] = {"documents": kept["documents"], "bytes": kept["bytes"]}
                if sum(source in other.kept for other in runs.values()) == 1:
                    continue  # there is nothing to set the details against
                measures[run]["digest"] = digest_json(digests)[:8]
                for rule in rules:
                    removed = removals[run].get(rule)
                    measures[run][f"removed as {rule}"] = (
                        removed.by_source[source] if removed else 0
                    )
        differing = _differences(measures).items()
        if shown := {measure: by_run for measure, by_run in differing if any(by_run.values())}:
            differences[source] = shown
    return differences


def loss_curve(outputs: RunOutputs, last_phase: str) -> LossCurve:
    """Downsample the training loss up to the end of a phase, against the tokens trained on."""
    plans = outputs.plans_through(last_phase)
    curve, start, steps = LossCurve([], []), 0, sum(plan.steps for plan in plans)
    for plan in plans:
        losses = load_metrics(outputs.metrics_file(plan.name), [*outputs.kept]).series["loss"]
        points = downsample(losses, max(_MAX_POINTS * plan.steps // steps, 1))
        finite = np.isfinite(points.mean)
        curve.tokens.extend((start + points.step[finite] * plan.batch_tokens).tolist())
        curve.loss.extend(points.mean[finite].tolist())
        start += plan.steps * plan.batch_tokens
    return curve


def _differences(tables: Mapping[str, Mapping[str, Any]]) -> dict[str, ByRun]:
    """Turn each run's values by key into each key's values by run, where they are not all equal."""
    keys = dict.fromkeys(key for table in tables.values() for key in table)
    rows = {key: {run: table.get(key) for run, table in tables.items()} for key in keys}
    return {
        key: row
        for key, row in rows.items()
        if [*row.values()].count(next(iter(row.values()))) < len(row)
    }


def _format_setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _format_measure(value: int | str | None) -> str:
    return f"{value:,}" if isinstance(value, int) else value or "-"
