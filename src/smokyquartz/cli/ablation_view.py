"""An ablation in the terminal: what each variant trained on, and then a table for each measure."""

from collections.abc import Iterator

from rich.console import RenderableType, group

from smokyquartz.ablation.intervals import CONFIDENCE
from smokyquartz.ablation.results import Ablation, Comparison
from smokyquartz.ablation.variants import BASE
from smokyquartz.amounts import brief
from smokyquartz.cli.tables import table, unbroken, warning

_MANY_EPOCHS = 4


@group()
def ablation_view(ablation: Ablation) -> Iterator[RenderableType]:
    variants = ablation.variants
    sizes = [
        (name, brief(v.corpus_tokens), brief(v.tokens), f"{v.most_epochs:.2f}")
        for name, v in variants.items()
    ]
    yield table(["variant"], ["corpus tokens", "trained on", "most epochs"], sizes)
    for heading, base in reversed(variants[BASE].measures.items()):  # the mean ends up on screen
        rows = [_row(name, v.measures[heading]) for name, v in variants.items() if name != BASE]
        yield ""
        yield table(
            [heading],
            ["mean", "difference", f"{CONFIDENCE:.0%} interval", "verdict"],
            [(BASE, f"{base.mean:.4f}"), *rows],
        )
    yield ""
    for name, variant in variants.items():
        if variant.same_as_base and name != BASE:
            yield warning(
                f"'{name}' changes nothing that is trained on: its models are the base's."
            )
        elif variant.most_epochs > max(_MANY_EPOCHS, variants[BASE].most_epochs):
            yield warning(f"'{name}' repeats its text, so its figures show that as well.")
    yield f"Intervals are over {len(ablation.seeds)} seeds, paired with the base's."
    yield unbroken(f"  {ablation.plot}: the plot")


def _row(name: str, c: Comparison) -> tuple[str, ...]:
    return (
        name,
        f"{c.mean:.4f}",
        f"{c.difference:+.4f}",
        f"{c.low:+.4f} to {c.high:+.4f}",
        c.verdict,
    )
