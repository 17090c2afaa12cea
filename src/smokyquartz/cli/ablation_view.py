"""An ablation in the terminal: what each variant trained on, and then a table for each measure."""

from collections.abc import Iterator

from rich.console import RenderableType, group
from rich.text import Text

from smokyquartz.ablation.intervals import CONFIDENCE
from smokyquartz.ablation.results import Ablation, Comparison
from smokyquartz.ablation.variants import BASE
from smokyquartz.amounts import brief
from smokyquartz.cli.fitted_table import FittedTable
from smokyquartz.cli.tables import unbroken, warning
from smokyquartz.progress import printable

_MANY_EPOCHS = 4


@group()
def ablation_view(ablation: Ablation) -> Iterator[RenderableType]:
    variants = ablation.variants
    sizes = [
        (name, brief(v.corpus_tokens), brief(v.tokens), f"{v.most_epochs:.2f}")
        for name, v in variants.items()
    ]
    yield FittedTable(["variant"], ["corpus tokens", "trained on", "most epochs"], sizes)
    for heading, base in reversed(variants[BASE].measures.items()):  # the mean ends up on screen
        rows = [_row(name, v.measures[heading]) for name, v in variants.items() if name != BASE]
        yield ""
        yield Text(printable(heading), "bold")
        figures = ["mean", f"difference, {CONFIDENCE:.0%}", "verdict"]
        yield FittedTable(["variant"], figures, [(BASE, f"{base.mean:.4f}"), *rows])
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


def _row(name: str, found: Comparison) -> tuple[str, ...]:
    difference = f"{found.difference:+.4f} ±{found.high - found.difference:.4f}"
    return name, f"{found.mean:.4f}", difference, found.verdict
