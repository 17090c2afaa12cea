"""A small histogram of a whole and of the part of it that stays."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

from smokyquartz.amounts import brief
from smokyquartz.charts import canvas
from smokyquartz.charts.axes import axis_over
from smokyquartz.charts.canvas import add, label, rule

_WIDTH, _TOP, _BOTTOM = 232, 24, 112
_FLOOR = 0.4  # below 1, so that a bar of one has a height


def histogram_chart(
    edges: Sequence[float],
    whole: Sequence[float],
    part: Sequence[float],
    *,
    title: str,
    marks: Iterable[float],
    log_x: bool,
) -> str:
    """The part is blue, in front of the whole in orange. Heights are logarithmic, for the tails."""
    svg = canvas.new_chart(title)
    x_axis = axis_over(edges, 34, _WIDTH - 12, log=log_x)
    y_axis = axis_over([_FLOOR, 10, *filter(None, whole)], _BOTTOM, _TOP, log=True)
    label(svg, canvas.shortened(title, _WIDTH - 40), x_axis.start, 9, "start", font_weight=600)
    powers = range(int(math.log10(y_axis.high)) + 1)
    for count in (10**power for power in powers[:: len(powers) // 5 + 1]):
        rule(svg, x_axis.start, y_axis(count), x_axis.end, y_axis(count), ".1")
        label(svg, brief(count), x_axis.start - 5, y_axis(count), "end", opacity=".7")
    for counts, colour in ((whole, canvas.COLOURS[1]), (part, canvas.COLOURS[0])):
        bars = (
            f"M{x_axis(low):.1f} {_BOTTOM}V{y_axis(count):.1f}H{x_axis(high) - 0.6:.1f}V{_BOTTOM}"
            for (low, high), count in zip(pairwise(edges), counts, strict=True)
            if count
        )
        add(svg, "path", d="".join(bars), fill=colour)
    for x in map(x_axis, marks):
        rule(svg, x, _TOP - 4, x, _BOTTOM, ".8").set("stroke-dasharray", "3 2")
    canvas.draw_x_axis(svg, x_axis, x_axis.ticks(5), _BOTTOM)
    return canvas.finished(svg, _WIDTH, _BOTTOM + 24)
