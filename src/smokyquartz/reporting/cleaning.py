"""What each step of cleaning took away: the paper's Figure 2, with every rule and edit."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from smokyquartz.amounts import brief, measured, percent
from smokyquartz.charts import bar_chart
from smokyquartz.charts.canvas import colours_of
from smokyquartz.cleaning.policy import Rule
from smokyquartz.reporting.blocks import Block, Figure, Quote, Quotes, Table
from smokyquartz.reporting.corpus import folded, size, with_few_parts
from smokyquartz.reporting.outputs import Outputs
from smokyquartz.reporting.removals import Place, documents_in, places_by_rule, read_removals

_EXAMPLES = 3  # for each rule, from as many sources as there are
_LEAST_BARS = 6
_MOST_RULES = 100  # a user's function can give a new reason for every record
_COPIES = {"same_url": "Same URLs", "exact_copy": "Exact copies", "near_copy": "Near copies"}


def cleaning_blocks(outputs: Outputs) -> Iterator[Block]:
    steps, places = _sizes_by_step(outputs), places_by_rule(outputs)
    left = with_few_parts({step: outputs.by_group(sizes) for step, sizes in steps.items()})
    colours = colours_of(name for parts in left.values() for name in parts)
    charts = [bar_chart(left, title="Text left after each step", written=size, colours=colours)]
    if places:
        commonest = islice(places.items(), max(len(steps), _LEAST_BARS))
        gone = {r: folded(outputs.by_group(sources_by_loss(own)), colours) for r, own in commonest}
        charts.append(bar_chart(gone, title="Records removed", written=brief, colours=colours))
    raw, *_, last = (sum(sizes.values()) for sizes in steps.values())
    yield Figure(
        f"The corpus after each step of cleaning, which leave {percent(last / max(raw, 1))} of the "
        "raw text, and the rules that removed most. A removed record counts with all its raw text.",
        charts,
    )
    yield _step_table(steps)
    if places:
        yield rule_table(outputs, places)
        yield _examples(places)
    if (edits := edit_table(outputs)).rows:
        yield edits


def _sizes_by_step(outputs: Outputs) -> dict[str, dict[str, int]]:
    cleaned, unique = outputs.facts("clean", "sources"), outputs.facts("dedup", "sources")
    left = {name: source["kept_bytes"] for name, source in cleaned.items()}
    steps = {
        "Raw": {name: source["bytes"] for name, source in cleaned.items()},
        "Rules": {
            name: source["bytes"] - sum(tally["bytes"] for tally in source["removed"].values())
            for name, source in cleaned.items()
        },
        "Edits": left,
    }
    used = dict.fromkeys(rule for source in unique.values() for rule in source["removed"])
    for rule in (_COPIES | used) if used else ():
        gone = {name: s["removed"].get(rule, {"bytes": 0})["bytes"] for name, s in unique.items()}
        left = steps[_COPIES.get(rule, rule)] = {name: left[name] - gone[name] for name in left}
    return steps


def _step_table(steps: Mapping[str, Mapping[str, int]]) -> Table:
    def row(name: str, sizes: Sequence[int]) -> list[str]:
        return [name, size(sizes[0]), *(percent(left / max(sizes[0], 1)) for left in sizes[1:])]

    return Table(
        "The share of each source's raw text that is left after each step.",
        ["Source"],
        [*steps],
        [row(name, [sizes[name] for sizes in steps.values()]) for name in steps["Raw"]],
        row("All", [sum(sizes.values()) for sizes in steps.values()]),
    )


def threshold(rule: Rule) -> str:
    """`below 25`, with the limit for Chinese where that is another."""
    chinese = "none" if rule.chinese_limit is None else measured(rule.chinese_limit)
    differs = "" if rule.chinese_limit == rule.limit else f" (Chinese: {chinese})"
    return f"{'above' if rule.above else 'below'} {measured(rule.limit)}{differs}"


def condition(outputs: Outputs, name: str, places: Sequence[Place]) -> str:
    """What the rule removed in those places. It is empty unless the rule is a threshold."""
    sources = dict.fromkeys(place.source for place in places)
    rules = [rule for source in sources for rule in outputs.rules[source] if rule.name == name]
    return f"{rules[0].signal} {' or '.join(dict.fromkeys(map(threshold, rules)))}" if rules else ""


def sources_by_loss(places: Sequence[Place]) -> dict[str, int]:
    counts = Counter[str]()
    for place in places:
        counts[place.source] += place.documents
    return dict(counts.most_common())


def rule_table(outputs: Outputs, places: Mapping[str, Sequence[Place]]) -> Table:
    def amounts(own: Sequence[Place]) -> list[str]:
        return [f"{documents_in(own):,}", size(sum(place.size for place in own))]

    rows = [
        [rule, condition(outputs, rule, own), next(iter(sources_by_loss(own))), *amounts(own)]
        for rule, own in islice(places.items(), _MOST_RULES)
    ]
    return Table(
        "What each rule removed. A record counts under the first rule that it fails."
        + (f" These are the first {len(rows)} of {len(places):,}." * (len(places) > len(rows))),
        ["Rule", "Removes", "Mostly from"],
        ["Records", "Text"],
        rows,
        ["All", "", "", *amounts([place for own in places.values() for place in own])],
    )


def _examples(places: Mapping[str, Sequence[Place]]) -> Quotes:
    groups = {}
    for rule, own in islice(places.items(), _MOST_RULES):
        sources = list(sources_by_loss(own))[:_EXAMPLES]
        shown = [
            removal
            for number, source in enumerate(sources)
            for removal in read_removals(
                [place for place in own if place.source == source],
                rule,
                start=0,
                count=len(range(number, _EXAMPLES, len(sources))),
            )
        ]
        groups[rule] = [Quote(each.reason, each.id, each.text) for each in shown]
    return Quotes("Examples for each rule, with personal data masked.", groups)


def edit_table(outputs: Outputs) -> Table:
    edits: dict[str, Counter[str]] = {}
    for source in outputs.facts("clean", "sources").values():
        for name, tally in source["edits"].items():
            edits.setdefault(name, Counter()).update(tally)
    largest_first = sorted(edits.items(), key=lambda item: -item[1]["bytes"])
    return Table(
        "The edits in kept documents. Each can be undone from the run's audit folder.",
        ["Edit"],
        ["Times", "Text cut"],
        [[name, f"{n['edits']:,}", size(max(n["bytes"], 0))] for name, n in largest_first],
    )
