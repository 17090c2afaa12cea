"""Benchmark scores and the leakage tests: the paper's Tables 1 to 4."""

from collections.abc import Iterator

from smokyquartz.amounts import percent
from smokyquartz.charts import Interval, difference_chart
from smokyquartz.evaluation.tables import Results, remarks, score_tables
from smokyquartz.reporting.blocks import Block, Figure, Table
from smokyquartz.reporting.outputs import Outputs
from smokyquartz.store.files import Json

_LOSSES = {"non_test": "Non-test split", "test": "Test split", "general": "General text"}
_DELTAS = {"delta_split": "Test − non-test", "delta_domain": "Non-test − general"}


def score_blocks(outputs: Outputs) -> Iterator[Block]:
    results = outputs.facts("evaluate", "phases")
    yield from benchmark_tables(results)
    panels = {
        f"After {phase}": rows
        for phase, own in results.items()
        if (rows := {task: _over_chance(s) for task, s in own.items() if s["chance"]})
    }
    if panels:
        yield Figure(
            "Scores against chance, with 95% intervals. A grey one cannot be told from guessing.",
            [difference_chart(panels, title="Scores against chance", x_label="Points over chance")],
        )


def _over_chance(scores: Json) -> Interval:
    return Interval(*(100 * (x - scores["chance"]) for x in (scores["score"], *scores["interval"])))


def benchmark_tables(results: Results) -> Iterator[Table]:
    notes = [
        "They are in percent, but for bits per byte.",
        "The clean score is on the items that the training text does not hold.",
        *remarks(results),
    ]
    for number, (title, names, amounts, rows) in enumerate(score_tables(results)):
        caption = f"{title}." if number else " ".join([f"{title} of {', '.join(results)}.", *notes])
        yield Table(caption, [*map(str.capitalize, names)], [*map(_heading, amounts)], rows)


def _heading(words: str) -> str:
    return words.capitalize() if words.islower() else words


def leakage_blocks(outputs: Outputs) -> Iterator[Block]:
    yield from leakage_tables(outputs, outputs.facts("evaluate", "phases"))


def leakage_tables(outputs: Outputs, results: Results) -> Iterator[Table]:
    rows = [
        [
            task,
            *(f"{found[key]:,}" for key in ("items", "unchecked", "flagged")),
            percent(found["flagged"] / found["items"]),
            f"{found['flagged_non_test']:,}",
        ]
        for task, found in outputs.facts("evaluate", "overlap").items()
    ]
    if rows:
        yield Table(
            "Overlap: the items of each task that the corpus holds. A paraphrase is not found.",
            ["Task"],
            ["Test items", "Too short to look for", "Found", "Share", "Found of other splits"],
            rows,
        )
    for phase, own in results.items():
        if tests := {task: scores["loss"] for task, scores in own.items() if scores["loss"]}:
            yield _loss_table(phase, tests)


def _loss_table(phase: str, tests: dict[str, Json]) -> Table:
    def loss(test: Json, key: str) -> str:
        return f"{test[key]['loss']:.3f}" if test[key] else "-"

    def delta(test: Json, key: str) -> str:
        if test[key] is None:
            return "-"
        return "{:+.3f} ({:+.3f} to {:+.3f})".format(test[key], *test["intervals"][key])

    rows = [[name, *(loss(test, key) for test in tests.values())] for key, name in _LOSSES.items()]
    rows += [[name, *(delta(t, key) for t in tests.values())] for key, name in _DELTAS.items()]
    return Table(
        f"The loss test of {phase}, in nats per token on each question with its answer, with 95% "
        "intervals. No evidence of leakage is not proof that there is none.",
        ["Loss"],
        [*tests],
        rows,
        ["Verdict", *(test["verdict"] for test in tests.values())],
    )
