"""The chart types, as SVG: stacked bars, lines and confidence intervals."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple
from xml.etree.ElementTree import Element

from smokyquartz.reporting.charts import canvas
from smokyquartz.reporting.charts.canvas import (
    INK,
    Axis,
    add_element,
    add_tooltip,
    draw_label,
    draw_rule,
    fit_axis,
    text_width,
    truncate_to_width,
)

_BAR_ROW, _BAR_HEIGHT = 24, 17
_OTHERS = "others"
_DARKEST, _LIGHTEST = -0.4, 0.65  # of the shades of a colour

_LINE_TOP, _LINE_BOTTOM = 24, 234
_MAX_DOTTED_POINTS = 24  # points of one line

_INTERVAL_ROW, _HEADING_ROW = 22, 15
_SIGNIFICANT, _NOT_SIGNIFICANT = canvas.COLOURS[0], "#8c8c8c"


def largest_colours(
    sizes: Mapping[str, float], max_colours: int = len(canvas.COLOURS)
) -> dict[str, str]:
    """Assign colours in descending order of size. Names beyond the limit share "others"."""
    names = sorted(sizes, key=lambda name: -sizes[name])
    return canvas.assign_colours(
        names if len(names) <= max_colours else [*names[: max_colours - 1], _OTHERS]
    )


def member_colours(colours: Mapping[str, str], groups: Mapping[str, str]) -> dict[str, str]:
    """Give each name of `groups` a shade of its group's colour. Only a sole one keeps that."""
    shades = {}
    for group, colour in colours.items():
        members = [name for name in groups if groups[name] == group] or [group]
        for number, name in enumerate(members):
            amount = _DARKEST + (_LIGHTEST - _DARKEST) * (number + 0.5) / len(members)
            shades[name] = canvas.shade(colour, amount) if len(members) > 1 else colour
    return shades


def bar_chart(
    rows: Mapping[str, Mapping[str, float]],
    *,
    title: str,
    formatter: Callable[[float], str],
    shares: bool = False,
    colours: Mapping[str, str] | None = None,
    width: int = canvas.WIDTH,
) -> str:
    """Draw horizontal stacked bars. `rows` has each bar's parts by name.

    Each bar is labelled with its total, through `formatter`. With `shares`, the totals are equal
    and each part is labelled instead. Parts follow the order of `colours`, and those that it does
    not name are drawn as one.
    """
    svg = canvas.new_chart(title)
    colours = colours or canvas.assign_colours(name for parts in rows.values() for name in parts)
    rows = {row: _merge_others(parts, colours) for row, parts in rows.items()}
    used = {name for parts in rows.values() for name, amount in parts.items() if amount > 0}
    totals = {row: sum(parts.values()) for row, parts in rows.items()}
    left = min(max(map(text_width, rows), default=0), width * 0.4) + 12
    right = 0 if shares else max(map(text_width, map(formatter, totals.values())), default=0) + 10
    scale = (width - 4 - left - right) / (max(totals.values(), default=0) or 1)

    draw_label(svg, title, 4, 9, "start", opacity=".7")
    for index, (row, parts) in enumerate(rows.items()):
        x, y = left, _BAR_ROW * (index + 1.5)
        draw_label(svg, truncate_to_width(row, left - 11), left - 8, y, "end")
        for name, colour in colours.items():
            if (amount := parts.get(name, 0)) > 0:
                length, text = amount * scale, formatter(amount)
                bar = add_element(
                    svg,
                    "rect",
                    x=x,
                    y=y - _BAR_HEIGHT / 2,
                    width=length,
                    height=_BAR_HEIGHT,
                    fill=colour,
                )
                add_tooltip(bar, f"{row}, {name}", f": {text}")
                if shares and text_width(text) + 4 < length:
                    ink = canvas.ink_on(colour)
                    draw_label(svg, text, x + length / 2, y, "middle", fill=ink, font_size=11)
                x += length
        if not shares:
            draw_label(svg, formatter(totals[row]), x + 6, y, "start", opacity=".7")
    legend = {name: colour for name, colour in colours.items() if name in used}
    bottom = canvas.draw_legend(svg, legend, _BAR_ROW * (len(rows) + 1) + 6, width)
    return canvas.to_svg(svg, width, bottom + 2)


@dataclass(frozen=True)
class ChartLine:
    """One series. Lines of one name share a colour, and a non-finite `y` leaves a gap."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    band: tuple[Sequence[float], Sequence[float]] | None = None  # the lows and highs around `y`


class PointLink(NamedTuple):
    """A hyperlink for clicks near one point of a line chart."""

    x: float
    y: float
    url: str
    tooltip: str
    ringed: bool = False  # whether a ring around the point takes the clicks of nearby strips too


def line_chart(
    lines: Sequence[ChartLine],
    *,
    title: str,
    x_label: str,
    y_label: str,
    marks: Mapping[float, str] | None = None,
    links: Sequence[PointLink] = (),
    log_x: bool = False,
    width: int = canvas.WIDTH,
) -> str:
    """Draw lines. `marks` are labelled vertical rules by x. With `log_x`, x must be positive."""
    svg = canvas.new_chart(title)
    heights = [y for line in lines for ys in (line.y, *(line.band or ())) for y in ys]
    y_axis = fit_axis(heights, _LINE_BOTTOM, _LINE_TOP, margin=0.05)
    y_ticks = y_axis.ticks(7)
    left = max(map(text_width, y_ticks.values())) + 12
    xs = [x for line in lines for x in line.x]
    x_axis = fit_axis([*xs, *(marks or ())], left, width - 18, log=log_x)
    if not log_x and 0 < x_axis.low < x_axis.high / 10:
        x_axis = replace(x_axis, low=0)

    draw_label(svg, y_label, 4, 9, "start", opacity=".7")
    for value, text in y_ticks.items():
        draw_rule(svg, left, y_axis(value), x_axis.end, y_axis(value), ".1")
        draw_label(svg, text, left - 6, y_axis(value), "end", opacity=".7")
    x_ticks = x_axis.ticks(width // 64, integers=all(x % 1 == 0 for x in xs))
    canvas.draw_x_axis(svg, x_axis, x_ticks, _LINE_BOTTOM)
    x_label = truncate_to_width(x_label, x_axis.end - left)
    draw_label(svg, x_label, (left + x_axis.end) / 2, _LINE_BOTTOM + 32, "middle", opacity=".7")

    colours = canvas.assign_colours(line.name for line in lines)
    dotted = all(len(line.x) <= _MAX_DOTTED_POINTS for line in lines)
    for line in lines:
        _draw_line(svg, line, colours[line.name], dotted, x_axis, y_axis)
    _draw_marks(svg, marks or {}, x_axis)
    _draw_links(svg, sorted(links), x_axis, y_axis)
    return canvas.to_svg(svg, width, canvas.draw_legend(svg, colours, _LINE_BOTTOM + 44, width) + 2)


class ChartInterval(NamedTuple):
    """An estimate with its confidence interval."""

    value: float
    low: float
    high: float


def difference_chart(
    panels: Mapping[str, Mapping[str, ChartInterval]],
    *,
    title: str,
    x_label: str,
) -> str:
    """Draw a forest plot: panels of intervals against zero, on one scale.

    An interval that contains zero is grey. One with an infinite end runs to the edge.
    """
    svg = canvas.new_chart(title)
    names = [name for rows in panels.values() for name in rows]
    left = min(max(map(text_width, names), default=0), canvas.WIDTH * 0.45) + 16
    ends = [end for rows in panels.values() for interval in rows.values() for end in interval]
    axis, top = fit_axis([0, *ends], left, canvas.WIDTH - 20, margin=0.06), 0.0
    for heading, rows in panels.items():
        for line in canvas.wrap_to_width(heading, canvas.WIDTH - 40):
            draw_label(svg, line, 4, top + 12, "start", font_weight=600)
            top += _HEADING_ROW
        top += _INTERVAL_ROW - _HEADING_ROW
        bottom = top + _INTERVAL_ROW * len(rows)
        for value, text in axis.ticks(int(axis.end - axis.start) // 56).items():
            draw_rule(svg, axis(value), top, axis(value), bottom, ".1" if value else ".6")
            draw_label(svg, text, axis(value), bottom + 10, "middle", opacity=".7")
        for number, (name, (value, low, high)) in enumerate(rows.items()):
            y, colour = (
                top + _INTERVAL_ROW * (number + 0.5),
                _SIGNIFICANT if low > 0 or high < 0 else _NOT_SIGNIFICANT,
            )
            draw_label(svg, truncate_to_width(name, left - 15), left - 12, y, "end")
            group = add_element(svg, "g", fill=colour, stroke=colour, stroke_width=2)
            add_tooltip(group, name, f": {value:+.3g} ({low:+.3g} to {high:+.3g})")
            x1, x2 = axis(max(axis.low, low)), axis(min(axis.high, high))
            add_element(group, "line", x1=x1, y1=y, x2=x2, y2=y, stroke_linecap="round")
            add_element(group, "circle", cx=axis(value), cy=y, r=3)
        top = bottom + _INTERVAL_ROW + 2
    x_label = truncate_to_width(x_label, canvas.WIDTH - 8)
    draw_label(svg, x_label, canvas.WIDTH / 2, top + 6, "middle", opacity=".7")
    return canvas.to_svg(svg, canvas.WIDTH, top + 18)


def _merge_others(parts: Mapping[str, float], colours: Mapping[str, str]) -> dict[str, float]:
    others = sum(amount for name, amount in parts.items() if name not in colours)
    named = {name: amount for name, amount in parts.items() if name in colours}
    return named | {_OTHERS: named.get(_OTHERS, 0) + others}


def _finite_runs(line: ChartLine) -> Iterator[list[int]]:
    """Yield the indices of each run of points between gaps."""
    for finite, indices in groupby(range(len(line.x)), lambda n: math.isfinite(line.y[n])):
        if finite:
            yield list(indices)


def _draw_line(
    svg: Element, line: ChartLine, colour: str, dotted: bool, x_axis: Axis, y_axis: Axis
) -> None:
    def points(ys: Sequence[float], indices: Sequence[int]) -> str:
        return " ".join(f"{x_axis(line.x[n]):.1f},{y_axis(ys[n]):.1f}" for n in indices)

    group = add_element(svg, "g", fill=colour, stroke_linejoin="round")
    add_tooltip(group, line.name)
    for indices in _finite_runs(line):
        if line.band:
            lows, highs = line.band
            outline = f"{points(lows, indices)} {points(highs, indices[::-1])}"
            add_element(group, "polygon", points=outline, opacity=".25")
        path = points(line.y, indices)
        add_element(group, "polyline", points=path, fill="none", stroke=colour, stroke_width=1.6)
        if dotted or len(indices) == 1:
            for n in indices:
                add_element(group, "circle", cx=x_axis(line.x[n]), cy=y_axis(line.y[n]), r=2.4)


def _draw_marks(svg: Element, marks: Mapping[float, str], x_axis: Axis) -> None:
    for number, (value, text) in enumerate(sorted(marks.items())):
        x = x_axis(value)
        line = draw_rule(svg, x, _LINE_TOP, x, _LINE_BOTTOM, ".5")
        line.set("stroke-dasharray", "3 3")
        add_tooltip(line, text)
        # Each label is a row lower than the last, so that close marks stay legible.
        y, text = (
            _LINE_TOP + 7 + 14 * (number % 6),
            truncate_to_width(text, (x_axis.end - x_axis.start) / 2),
        )
        fits = x + 4 + text_width(text) <= x_axis.end + 16
        draw_label(svg, text, x + (4 if fits else -4), y, "start" if fits else "end", class_="mark")


def _draw_links(svg: Element, links: Sequence[PointLink], x_axis: Axis, y_axis: Axis) -> None:
    """Give each link the whole vertical strip of the plot that is nearest to its point.

    There may be hundreds, so the Tab key passes over them: the page must offer another way.
    """
    middles = [x_axis((a.x + b.x) / 2) for a, b in pairwise(links)]
    edges = [x_axis.start - 4, *middles, x_axis.end + 4]
    for link, (left, right) in zip(links, pairwise(edges), strict=False):
        anchor = add_element(svg, "a", href=link.url, tabindex=-1)
        add_element(anchor, "title", link.tooltip)
        add_element(
            anchor,
            "rect",
            x=left,
            y=_LINE_TOP,
            width=right - left,
            height=_LINE_BOTTOM - _LINE_TOP,
            opacity=0,
        )
        if math.isfinite(link.y):
            add_element(
                anchor, "circle", cx=x_axis(link.x), cy=y_axis(link.y), r=4, fill=INK, opacity=0
            )
    # A strip may be three pixels wide. Where rings overlap, the highest is on top.
    for link in sorted((link for link in links if link.ringed), key=lambda link: link.y):
        anchor = add_element(svg, "a", href=link.url, tabindex=-1, class_="ring")
        add_element(anchor, "title", link.tooltip)
        style = {"fill_opacity": 0, "stroke": canvas.COLOURS[5], "stroke_width": 1.5}
        add_element(anchor, "circle", cx=x_axis(link.x), cy=y_axis(link.y), r=8, **style)
