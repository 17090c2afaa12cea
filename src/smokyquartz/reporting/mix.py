"""The mix that was asked for, beside the mix that was trained on."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from smokyquartz.amounts import brief, percent
from smokyquartz.charts import bar_chart
from smokyquartz.reporting.blocks import Block, Figure, Table
from smokyquartz.reporting.corpus import Stacks, with_few_parts
from smokyquartz.reporting.outputs import Outputs
from smokyquartz.tokens.phases import PhasePlan


def mix_blocks(outputs: Outputs) -> Iterator[Block]:
    if not (phases := outputs.facts("train", "phases")):
        return
    mixes: dict[str, Mapping[str, float]] = {}
    for plan in outputs.plans:
        tokens = phases[plan.name]["tokens"]
        mixes[f"{plan.name}, asked"] = plan.source_shares
        mixes[f"{plan.name}, trained"] = {s: n / sum(tokens.values()) for s, n in tokens.items()}

    views: dict[str, Stacks] = {"Tokens by source": mixes}
    if (by_group := {name: outputs.by_group(mix) for name, mix in mixes.items()}) != mixes:
        views = {"Tokens by group": by_group, **views}
    yield Figure(
        "Shares of each phase's tokens, as the recipe asked for them and as its batches had them.",
        [
            bar_chart(with_few_parts(view), title=title, written="{:.0%}".format, shares=True)
            for title, view in views.items()
        ],
    )

    trained = sum((Counter(phase["tokens"]) for phase in phases.values()), Counter[str]())
    rows = [
        [
            name,
            outputs.group(name),
            *(percent(mix.get(name, 0)) for mix in mixes.values()),
            brief(trained[name]),
            f"{trained[name] / max(source['tokens'], 1):.2f}",
        ]
        for name, source in outputs.facts("encode", "sources").items()
    ]
    yield Table(
        "The mix by source. Tokens and epochs are over all phases." + padding_note(outputs.plans),
        ["Source", "Group"],
        [*mixes, "Tokens", "Epochs"],
        rows,
    )


def padding_note(plans: Sequence[PhasePlan]) -> str:
    return " A row of conversations counts as full." if plans[-1].chat else ""
