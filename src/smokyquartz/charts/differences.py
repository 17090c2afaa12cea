"""Differences with their intervals, against a rule at zero."""

from collections.abc import Mapping
from typing import NamedTuple

from smokyquartz.charts import canvas
from smokyquartz.charts.axes import axis_over
from smokyquartz.charts.canvas import add, label, rule, shortened, text_width

_ROW = 22
_CLEAR, _UNCLEAR = canvas.COLOURS[0], "#8c8c8c"


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def difference_chart(
    panels: Mapping[str, Mapping[str, Interval]], *, title: str, x_label: str
) -> str:
    """Panels of rows, one below the other, each with its heading and an axis of its own.

    An interval that holds zero is grey. One with an end that is not finite runs to the edge.
    """
    svg = canvas.new_chart(title)
    names = [name for rows in panels.values() for name in rows]
    left = min(max(map(text_width, names), default=0), canvas.WIDTH * 0.45) + 16
    top = 0.0
    for heading, rows in panels.items():
        ends = [0, *(end for interval in rows.values() for end in interval)]
        axis = axis_over(ends, left, canvas.WIDTH - 20, margin=0.06)
        label(svg, shortened(heading, canvas.WIDTH - 40), 4, top + 12, "start", font_weight=600)
        top, bottom = top + _ROW, top + _ROW * (len(rows) + 1)
        for value, text in axis.ticks(int(axis.end - axis.start) // 56).items():
            rule(svg, axis(value), top, axis(value), bottom, ".1" if value else ".6")
            label(svg, text, axis(value), bottom + 10, "middle", opacity=".7")
        for number, (name, (value, low, high)) in enumerate(rows.items()):
            y, colour = top + _ROW * (number + 0.5), _CLEAR if low > 0 or high < 0 else _UNCLEAR
            label(svg, shortened(name, left - 15), left - 12, y, "end")
            group = add(svg, "g", fill=colour, stroke=colour, stroke_width=2)
            add(group, "title", f"{name}: {value:+.3g} ({low:+.3g} to {high:+.3g})")
            x1, x2 = axis(max(axis.low, low)), axis(min(axis.high, high))
            add(group, "line", x1=x1, y1=y, x2=x2, y2=y, stroke_linecap="round")
            add(group, "circle", cx=axis(value), cy=y, r=3)
        top = bottom + _ROW + 2
    label(svg, x_label, canvas.WIDTH / 2, top + 6, "middle", opacity=".7")
    return canvas.finished(svg, canvas.WIDTH, top + 18)
