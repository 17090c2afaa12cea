"""Curves on two axes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple
from xml.etree.ElementTree import Element

from smokyquartz.charts import canvas
from smokyquartz.charts.axes import Axis, axis_over
from smokyquartz.charts.canvas import INK, add, label, rule, shortened, text_width

_TOP, _BOTTOM = 24, 234
_DOTTED_UP_TO = 24  # points of one line


@dataclass(frozen=True)
class Line:
    """Lines of one name share a colour. A `y` that is not finite leaves a gap."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    band: tuple[Sequence[float], Sequence[float]] | None = None  # the lows and highs around `y`


class Link(NamedTuple):
    """Where a click near this point leads."""

    x: float
    y: float
    address: str
    hint: str


def line_chart(
    lines: Sequence[Line],
    *,
    title: str,
    x_label: str,
    y_label: str,
    marks: Mapping[float, str] | None = None,
    links: Sequence[Link] = (),
    log_x: bool = False,
    width: int = canvas.WIDTH,
) -> str:
    """`marks` are labelled upright rules, by their x. With `log_x`, each x must be above 0."""
    svg = canvas.new_chart(title)
    heights = [y for line in lines for ys in (line.y, *(line.band or ())) for y in ys]
    y_axis = axis_over(heights, _BOTTOM, _TOP, margin=0.05)
    y_ticks = y_axis.ticks(7)
    left = max(map(text_width, y_ticks.values())) + 12
    xs = [x for line in lines for x in line.x]
    x_axis = axis_over([*xs, *(marks or ())], left, width - 18, log=log_x)
    if not log_x and 0 < x_axis.low < x_axis.high / 10:
        x_axis = replace(x_axis, low=0)

    label(svg, y_label, 4, 9, "start", opacity=".7")
    for value, text in y_ticks.items():
        rule(svg, left, y_axis(value), x_axis.end, y_axis(value), ".1")
        label(svg, text, left - 6, y_axis(value), "end", opacity=".7")
    x_ticks = x_axis.ticks(width // 64, whole=all(x % 1 == 0 for x in xs))
    canvas.draw_x_axis(svg, x_axis, x_ticks, _BOTTOM)
    label(svg, x_label, (left + x_axis.end) / 2, _BOTTOM + 32, "middle", opacity=".7")

    colours = canvas.colours_of(line.name for line in lines)
    dotted = all(len(line.x) <= _DOTTED_UP_TO for line in lines)
    for line in lines:
        _draw_line(svg, line, colours[line.name], dotted, x_axis, y_axis)
    _draw_marks(svg, marks or {}, x_axis)
    _draw_links(svg, sorted(links), x_axis, y_axis)
    return canvas.finished(svg, width, canvas.legend(svg, colours, _BOTTOM + 44, width) + 2)


def _stretches(line: Line) -> Iterator[list[int]]:
    """The numbers of the points between one gap and the next."""
    for finite, numbers in groupby(range(len(line.x)), lambda n: math.isfinite(line.y[n])):
        if finite:
            yield list(numbers)


def _draw_line(
    svg: Element, line: Line, colour: str, dotted: bool, x_axis: Axis, y_axis: Axis
) -> None:
    def points(ys: Sequence[float], numbers: Sequence[int]) -> str:
        return " ".join(f"{x_axis(line.x[n]):.1f},{y_axis(ys[n]):.1f}" for n in numbers)

    group = add(svg, "g", fill=colour, stroke_linejoin="round")
    add(group, "title", line.name)
    for numbers in _stretches(line):
        if line.band:
            lows, highs = line.band
            outline = f"{points(lows, numbers)} {points(highs, numbers[::-1])}"
            add(group, "polygon", points=outline, opacity=".25")
        course = points(line.y, numbers)
        add(group, "polyline", points=course, fill="none", stroke=colour, stroke_width=1.6)
        if dotted or len(numbers) == 1:
            for n in numbers:
                add(group, "circle", cx=x_axis(line.x[n]), cy=y_axis(line.y[n]), r=2.4)


def _draw_marks(svg: Element, marks: Mapping[float, str], x_axis: Axis) -> None:
    for number, (value, text) in enumerate(sorted(marks.items())):
        x = x_axis(value)
        line = rule(svg, x, _TOP, x, _BOTTOM, ".5")
        line.set("stroke-dasharray", "3 3")
        add(line, "title", text)
        # Each label is a row lower than the last, so that close marks stay legible.
        y, text = _TOP + 7 + 14 * (number % 6), shortened(text, (x_axis.end - x_axis.start) / 2)
        fits = x + 4 + text_width(text) <= x_axis.end + 16
        label(svg, text, x + (4 if fits else -4), y, "start" if fits else "end", class_="mark")


def _draw_links(svg: Element, links: Sequence[Link], x_axis: Axis, y_axis: Axis) -> None:
    """Each takes the clicks in the whole upright strip that is nearest to it."""
    middles = [x_axis((a.x + b.x) / 2) for a, b in pairwise(links)]
    edges = [x_axis.start - 4, *middles, x_axis.end + 4]
    for link, (left, right) in zip(links, pairwise(edges), strict=False):
        anchor = add(svg, "a", href=link.address)
        add(anchor, "title", link.hint)
        add(anchor, "rect", x=left, y=_TOP, width=right - left, height=_BOTTOM - _TOP, opacity=0)
        if math.isfinite(link.y):
            add(anchor, "circle", cx=x_axis(link.x), cy=y_axis(link.y), r=4, fill=INK, opacity=0)
