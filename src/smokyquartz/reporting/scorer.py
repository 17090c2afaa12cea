"""What the quality scorer has learnt."""

from collections.abc import Iterator

from smokyquartz.cleaning.masking import mask_text
from smokyquartz.reporting.blocks import Block, Quote, Quotes, Table
from smokyquartz.reporting.outputs import Outputs

_SIDES = {"for": "Raise the score", "against": "Lower the score"}


def scorer_blocks(outputs: Outputs) -> Iterator[Block]:
    if not (scorer := outputs.facts("clean", "quality")):
        return
    languages = scorer["languages"]
    yield Table(
        f"The scorer, trained on {scorer['target']}. An AUC of 0.5 is chance.",
        ["Language"],
        ["Good documents", "Other documents", "Held-out AUC"],
        [[n, f"{s['good']:,}", f"{s['other']:,}", f"{s['auc']:.3f}"] for n, s in languages.items()],
    )
    yield Quotes(
        "Its most telling n-grams.",
        {
            name: [Quote(_SIDES[side], "", mask_text(" · ".join(own[side]))) for side in _SIDES]
            for name, own in languages.items()
        },
    )
