"""The pages of a training: each phase's loss curve, and one step's batch."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import NonNegativeInt

from smokyquartz.core.amounts import format_count
from smokyquartz.lineage.results import BatchDocument, PassagePart
from smokyquartz.reporting.charts import PointLink, bar_chart, line_chart
from smokyquartz.reporting.curves import CurvePoints, downsample
from smokyquartz.reporting.explorer.record_views import mark_passage
from smokyquartz.reporting.explorer.site import ExplorerSite, Start, page_url
from smokyquartz.reporting.training_sections import change_marks
from smokyquartz.tokens.phases import PhasePlan

_CURVE_POINTS = 300
_WIDE, _HALF, _PHONE = 1000, 500, 380  # the widths of charts
_WORST_STEPS, _TREND_POINTS = 8, 9
_NEARBY_STEPS = 40  # steps on either side of the one that is shown
_SLICES_PER_PAGE = 40


class _LossCurve(NamedTuple):
    """Charts of the loss over a range of steps, with its spikes and skipped steps."""

    charts: list[str]  # one for each width
    worst: dict[int, float]  # losses by step, the highest first
    skipped: list[int]


def loss_page(site: ExplorerSite) -> str:
    """Show the training loss curve of each phase that has started."""
    curves = {}
    for plan in site.started_phases:
        if steps := range(1, site.metrics[plan.name].steps + 1):
            curves[plan.name] = _loss_curve(site, plan, steps, change_marks(plan), [_WIDE, _PHONE])
    return site.render("loss.html", curves=curves, plans=site.started_phases, metrics=site.metrics)


def batch_page(
    site: ExplorerSite,
    step: int,
    phase: str | None = None,
    start: Start | None = None,
    id: str | None = None,
    at: NonNegativeInt = 0,
    end: NonNegativeInt | None = None,
) -> str:
    """Show one step's batch: the nearby loss, the tokens by source and the document slices.

    With `id`, it opens at that record's slice, in which the characters `at` to `end` are marked.
    """
    batch = site.trail.open_batch(phase, step)
    plan = site.outputs.train_plan.schedule.plan(batch.phase)
    tokens = batch.source_tokens()
    sources = {name: {"tokens": count} for name, count in tokens.most_common()}
    charts = [bar_chart(sources, title="Tokens by source", formatter=format_count)]
    if plan.name in site.metrics and step <= (trained := site.metrics[plan.name].steps):
        near = range(max(step - _NEARBY_STEPS, 1), min(step + _NEARBY_STEPS, trained) + 1)
        curve = _loss_curve(site, plan, near, {step: f"step {step:,}"}, [_HALF], 1)
        charts = curve.charts + charts
    numbers = batch.find(site.trail.locate(id)) if id else []
    wanted = {
        number: _mark_slice(site, piece, at, end)
        for number, piece in zip(numbers, batch.read(numbers), strict=True)
        if at < piece.end and (end is None or piece.start < end)
    }
    if start is None:
        start = min(wanted, default=0) // _SLICES_PER_PAGE * _SLICES_PER_PAGE
    return site.render(
        "batch.html",
        batch=batch,
        pieces=batch.read(range(len(batch))[start : start + _SLICES_PER_PAGE]),
        tokens=tokens.total(),
        steps=plan.steps,
        charts=charts,
        wanted=wanted,
        place={"id": id, "at": at, "end": end} if id else {},
        start=start,
        size=_SLICES_PER_PAGE,
    )


def _mark_slice(
    site: ExplorerSite, piece: BatchDocument, at: int, end: int | None
) -> list[PassagePart]:
    """Mark as much of a record's passage as a slice has. With no `end`, there is no passage."""
    if end is None or (first := max(at, piece.start)) >= (last := min(end, piece.end)):
        return [PassagePart(piece.text, False)]
    overlap = site.trail.passage(piece.id, first, last)
    return mark_passage(piece.text, overlap.text, first - piece.start)


def _loss_curve(
    site: ExplorerSite,
    plan: PhasePlan,
    steps: range,
    marks: dict[float, str],
    widths: list[int],
    max_worst: int = _WORST_STEPS,
) -> _LossCurve:
    """Chart the loss with links to batches. A bucket of steps links to the highest of them."""
    losses = site.metrics[plan.name].series["loss"][steps.start - 1 : steps.stop - 1]
    points = downsample(losses, _CURVE_POINTS, steps.start)
    # Skipped steps are listed apart, so that one of them does not hide the peak beside it.
    peaks = downsample(np.where(np.isfinite(losses), losses, 0), _CURVE_POINTS, steps.start).worst
    ringed, links = _worst_buckets(points, max_worst), []
    for bucket, (middle, step) in enumerate(zip(points.step.tolist(), peaks.tolist(), strict=True)):
        loss, url = float(points.high[bucket]), page_url("batch", phase=plan.name, step=step)
        tooltip = f"step {step:,}: {f'loss {loss:.3f}' if math.isfinite(loss) else 'skipped'}"
        links.append(PointLink(middle, loss, url, tooltip, bucket in ringed))
    draw = partial(
        line_chart,
        [points.line(plan.name)],
        title=f"Training loss of {plan.name}",
        x_label="Step",
        y_label="Training loss",
        marks={step: text for step, text in marks.items() if step in steps},
        links=links,
    )
    worst = {int(peaks[bucket]): float(points.high[bucket]) for bucket in ringed}
    skipped = np.flatnonzero(~np.isfinite(losses)) + steps.start
    return _LossCurve([draw(width=width) for width in widths], worst, skipped.tolist())


def _worst_buckets(points: CurvePoints, count: int) -> list[int]:
    """Pick the highest bucket, and those that rise most above the running median, highest first."""
    if not len(finite := np.flatnonzero(np.isfinite(points.high))):
        return []
    high, padded = points.high[finite], np.pad(points.mean[finite], _TREND_POINTS // 2, "edge")
    excess = high - np.median(sliding_window_view(padded, _TREND_POINTS), axis=1)
    excess[high.argmax()] = np.inf
    spikes = [n for n in np.argsort(-excess)[:count].tolist() if excess[n] > 0]
    return [int(finite[n]) for n in sorted(spikes, key=lambda n: -high[n])]
