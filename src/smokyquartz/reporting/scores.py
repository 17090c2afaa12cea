"""Benchmark scores and the leakage tests: the paper's Tables 1 to 4."""

from collections.abc import Iterator

from smokyquartz.amounts import percent
from smokyquartz.charts import Interval, difference_chart
from smokyquartz.evaluation.tables import Results, remarks, score_tables
from smokyquartz.reporting.blocks import Block, Figure, Table
from smokyquartz.reporting.outputs import Outputs
from smokyquartz.store.files import Json

_LOSSES = {"non_test": "Non-test split", "test": "Test split", "general": "General text"}
_DELTA = "{:+.3f} ({:+.3f} to {:+.3f})"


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
        "All but bits per byte are in percent.",
        "The clean score leaves out the items that the training text holds.",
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
        if found["items"]  # the needle has no fixed ones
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
    columns = [_loss_cells(test) for test in tests.values()]
    return Table(
        f"The loss test of {phase}, in nats per token on each question with its answer, with 95% "
        "intervals. The verdict rests on texts of equal length."
        + "".join(f" {task}: {test['reason']}" for task, test in tests.items()),
        ["Loss"],
        [*tests],
        [[name, *(cells[name] for cells in columns)] for name in columns[0]],
        ["Verdict", *(test["verdict"] for test in tests.values())],
    )


def _loss_cells(test: Json) -> dict[str, str]:
    def delta(key: str) -> str:
        return "-" if test[key] is None else _DELTA.format(test[key], *test["intervals"][key])

    fair = test["at_equal_length"].get("delta_split")
    return {
        **{name: f"{test[key]['loss']:.3f}" if test[key] else "-" for key, name in _LOSSES.items()},
        "Non-test − general": delta("delta_domain"),
        "Test − non-test": delta("delta_split"),
        "At equal length": _DELTA.format(fair["value"], fair["low"], fair["high"]) if fair else "-",
    }
