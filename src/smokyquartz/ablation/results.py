"""What an ablation found: each variant's differences from the base, as figures and as a plot."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal

from smokyquartz.ablation.intervals import CONFIDENCE, paired_interval
from smokyquartz.ablation.trials import Outcome
from smokyquartz.ablation.variants import BASE
from smokyquartz.charts import Interval, difference_chart
from smokyquartz.evaluation.scores import BITS_PER_BYTE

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

    def of_set(name: str) -> Comparison:
        return _comparison(own, bases, lambda outcome: outcome.bits_per_byte[name], rising=False)

    def of_task(name: str) -> Comparison:
        rising = own[0].tasks[name].metric != BITS_PER_BYTE
        return _comparison(own, bases, lambda outcome: outcome.tasks[name].score, rising)

    return VariantResult(
        tokens=sum(own[0].trained.values()),
        corpus_tokens=sum(own[0].available.values()),
        most_epochs=max(n / own[0].available[name] for name, n in own[0].trained.items() if n),
        same_as_base=own[0].model == bases[0].model,
        bits_per_byte={name: of_set(name) for name in own[0].bits_per_byte},
        mean_bits_per_byte=_comparison(own, bases, _mean_bits, rising=False),
        tasks={name: of_task(name) for name in own[0].tasks},
        models=[outcome.model.relative_to(run).as_posix() for outcome in own],
    )


def _mean_bits(outcome: Outcome) -> float:
    return fmean(outcome.bits_per_byte.values())


def _comparison(
    own: Sequence[Outcome], bases: Sequence[Outcome], of: Callable[[Outcome], float], rising: bool
) -> Comparison:
    """`rising` says that a higher value is better."""
    values = [*map(of, own)]
    difference, low, high = paired_interval(values, [*map(of, bases)])
    verdict: Verdict = "better" if (difference > 0) == rising else "worse"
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
