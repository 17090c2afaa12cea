"""What the corpus holds: the paper's Figure 1."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from rich.filesize import decimal

from smokyquartz.amounts import brief, percent
from smokyquartz.charts import bar_chart
from smokyquartz.charts.canvas import COLOURS
from smokyquartz.reporting.blocks import Block, Figure, Table
from smokyquartz.reporting.outputs import Outputs

_LANGUAGES = {"zh": "Chinese", "en": "English", "und": "unknown"}

Stacks = Mapping[str, Mapping[str, float]]


def size(amount: float) -> str:
    return decimal(round(amount))


def with_few_parts(rows: Stacks, most: int = len(COLOURS)) -> dict[str, Counter[str]]:
    """The largest parts of the bars, in that order, and the rest as one."""
    totals = sum(map(Counter, rows.values()), Counter[str]())
    named = dict(totals.most_common(most if len(totals) <= most else most - 1))
    return {row: folded(parts, named) for row, parts in rows.items()}


def folded(parts: Mapping[str, float], named: Iterable[str]) -> Counter[str]:
    """The parts with these names, in their order, and the rest as `others`."""
    fewer = Counter(dict.fromkeys(named, 0))
    for name, amount in parts.items():
        fewer.update({name if name in fewer else "others": amount})
    return fewer


def corpus_blocks(outputs: Outputs) -> Iterator[Block]:
    largest_first = sorted(outputs.kept, key=lambda name: -outputs.kept[name]["bytes"])
    by_source = with_few_parts({name: _languages(outputs, name) for name in largest_first}, 6)
    charts = [bar_chart(by_source, title="Text by source", written=size)]
    if "dedup" not in outputs.stages:
        yield Figure("The text of each source after cleaning, before deduplication.", charts)
    else:
        by_kind: dict[str, Counter[str]] = {}
        for name in largest_first:
            by_kind.setdefault(outputs.kept[name]["kind"], Counter()).update(by_source[name])
        by_kind = dict(sorted(by_kind.items(), key=lambda item: -item[1].total()))
        charts.append(bar_chart(by_kind, title="Text by kind", written=size))
        yield Figure(f"The corpus by source and language: {language_shares(outputs)}.", charts)
    yield source_table(outputs)


def _languages(outputs: Outputs, source: str) -> dict[str, int]:
    tallies = outputs.kept[source].get("languages", {"text": outputs.kept[source]})
    return {_LANGUAGES.get(code, code): tally["bytes"] for code, tally in tallies.items()}


def language_shares(outputs: Outputs) -> str:
    sizes = sum((Counter(_languages(outputs, name)) for name in outputs.kept), Counter[str]())
    shares = (f"{percent(part / sizes.total())} {name}" for name, part in sizes.most_common(4))
    return f"{', '.join(shares)}, by bytes" if sizes else "it is empty"


def source_table(outputs: Outputs) -> Table:
    cleaned, encoded = outputs.facts("clean", "sources"), outputs.facts("encode", "sources")
    whole = sum(source["bytes"] for source in outputs.kept.values())
    licences = {n: s.get("license", "not stated") for n, s in outputs.recipe["sources"].items()}

    def amounts(names: list[str]) -> list[str]:
        def total(sources: Mapping[str, Mapping[str, int]], key: str) -> int:
            return sum(sources[name][key] for name in names)

        text = total(outputs.kept, "bytes")
        counts = total(cleaned, "records"), total(outputs.kept, "documents")
        tokens = [brief(total(encoded, "tokens"))] if encoded else []
        return [*map("{:,}".format, counts), size(text), percent(text / max(whole, 1)), *tokens]

    return Table(
        "The sources." + (" Tokens are those that training may draw on." if encoded else ""),
        ["Source", "Kind", "Licence"],
        ["Records", "Kept", "Text", "Share", *(["Tokens"] if encoded else [])],
        [[n, s["kind"], licences[n], *amounts([n])] for n, s in cleaned.items()],
        ["All", "", "", *amounts([*cleaned])],
    )
