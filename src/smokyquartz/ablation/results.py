"""What an ablation found: each variant's differences from the base, as figures and as a plot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal

from smokyquartz.ablation.intervals import CONFIDENCE, paired_interval
from smokyquartz.ablation.trials import Outcome
from smokyquartz.ablation.variants import BASE
from smokyquartz.charts import Interval, difference_chart

Verdict = Literal["better", "worse", "no measurable difference"]


@dataclass(frozen=True)
class Comparison:
    by_seed: list[float]
    mean: float
    difference: float  # from the base, with the ends of its interval
    low: float
    high: float
    verdict: Verdict


@dataclass(frozen=True)
class VariantResult:
    tokens: int  # that it trained on
    corpus_tokens: int  # that it had to draw from
    most_epochs: float  # over any one source
    same_as_base: bool  # the change left the training as it was
    bits_per_byte: dict[str, Comparison]  # by held-out set
    mean_bits_per_byte: Comparison  # over those sets, which count alike
    tasks: dict[str, Comparison]
    models: list[str]  # the Llama folder of each seed, within the run

    @property
    def measures(self) -> dict[str, Comparison]:
        """All of them, by their headings."""
        sets = {f"{name}, bits per byte": c for name, c in self.bits_per_byte.items()}
        mean = {"mean of all sets, bits per byte": self.mean_bits_per_byte} if len(sets) > 1 else {}
        return mean | sets | {f"{name}, score": c for name, c in self.tasks.items()}


@dataclass(frozen=True)
class Ablation:
    seeds: list[int]
    variants: dict[str, VariantResult]  # the first is `base`
    plot: Path


def compare(own: Sequence[Outcome], bases: Sequence[Outcome], run: Path) -> VariantResult:
    """Both have an outcome for each seed."""
    sets = _comparisons([o.bits_per_byte for o in own], [o.bits_per_byte for o in bases], -1)
    means, base_means = ([fmean(o.bits_per_byte.values()) for o in each] for each in (own, bases))
    return VariantResult(
        tokens=sum(own[0].trained.values()),
        corpus_tokens=sum(own[0].available.values()),
        most_epochs=max(n / own[0].available[name] for name, n in own[0].trained.items() if n),
        same_as_base=own[0].training == bases[0].training,
        bits_per_byte=sets,
        mean_bits_per_byte=_comparison(means, base_means, -1),
        tasks=_comparisons([o.tasks for o in own], [o.tasks for o in bases], 1),
        models=[outcome.model.relative_to(run).as_posix() for outcome in own],
    )


def _comparisons(
    own: list[dict[str, float]], bases: list[dict[str, float]], better: int
) -> dict[str, Comparison]:
    return {n: _comparison([o[n] for o in own], [b[n] for b in bases], better) for n in own[0]}


def _comparison(values: list[float], bases: list[float], better: int) -> Comparison:
    """`better` is the sign of a change for the better."""
    difference, low, high = paired_interval(values, bases)
    verdict: Verdict = "better" if difference * better > 0 else "worse"
    if low <= 0 <= high:
        verdict = "no measurable difference"
    return Comparison(values, fmean(values), difference, low, high, verdict)


def plot(variants: Mapping[str, VariantResult], seeds: int) -> str:
    panels: dict[str, dict[str, Interval]] = {}
    for name, result in variants.items():
        for heading, c in result.measures.items() if name != BASE else ():
            panels.setdefault(heading, {})[name] = Interval(c.difference, c.low, c.high)
    return difference_chart(
        panels,
        title="Differences from the base",
        x_label=f"{CONFIDENCE:.0%} intervals over {seeds} seeds; fewer bits per byte are better",
    )
