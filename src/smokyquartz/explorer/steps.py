"""The loss curves, and the batch behind each of their points."""

import math
from collections import Counter

from pydantic import NonNegativeInt

from smokyquartz.amounts import brief
from smokyquartz.charts import Link, bar_chart, line_chart
from smokyquartz.explorer.site import Site, address
from smokyquartz.reporting.curves import thinned
from smokyquartz.reporting.training import change_marks
from smokyquartz.tokens.phases import PhasePlan

_POINTS, _WIDE = 300, 1000
_NEAR = 40  # steps on either side of the one that is shown
_PAGE = 40  # pieces of a batch


def loss_page(site: Site) -> str:
    curves = {
        plan.name: _curve(site, plan, range(1, steps + 1), change_marks(plan), _WIDE)
        for plan in site.started
        if (steps := site.metrics[plan.name].steps)
    }
    return site.page("loss.html", curves=curves, plans=site.started, metrics=site.metrics)


def batch_page(site: Site, step: int, phase: str | None = None, start: NonNegativeInt = 0) -> str:
    batch = site.batch(phase, step)
    plan = site.outputs.course.schedule.plan(batch.phase)
    tokens = Counter[str]()
    for piece in batch.documents:
        tokens[piece.source] += piece.tokens
    sources = {name: {"tokens": count} for name, count in tokens.most_common()}
    charts = [bar_chart(sources, title="Tokens by source", written=brief)]
    if plan.name in site.metrics and step <= (trained := site.metrics[plan.name].steps):
        near = range(max(step - _NEAR, 1), min(step + _NEAR, trained) + 1)
        charts.insert(0, _curve(site, plan, near, {step: f"step {step:,}"}, _WIDE // 2))
    return site.page(
        "batch.html", batch=batch, steps=plan.steps, charts=charts, start=start, size=_PAGE
    )


def _curve(site: Site, plan: PhasePlan, steps: range, marks: dict[float, str], width: int) -> str:
    """A point that stands for several steps leads to the worst of them."""
    losses = site.metrics[plan.name].series["loss"]
    points = thinned(losses[steps.start - 1 : steps.stop - 1], _POINTS, steps.start)
    links = []
    for middle, worst in zip(points.step.tolist(), points.worst.tolist(), strict=True):
        loss = float(losses[worst - 1])
        hint = f"step {worst:,}: {f'loss {loss:.3f}' if math.isfinite(loss) else 'skipped'}"
        links.append(Link(middle, loss, address("batch", phase=plan.name, step=worst), hint))
    return line_chart(
        [points.line(plan.name)],
        title=f"Training loss of {plan.name}",
        x_label="Step",
        y_label="Training loss",
        marks={at: text for at, text in marks.items() if at in steps},
        links=links,
        width=width,
    )
