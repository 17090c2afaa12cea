"""What every chart is drawn with: shapes, text, colours and a legend."""

from collections.abc import Iterable, Mapping
from itertools import cycle
from xml.etree.ElementTree import Element, SubElement, tostring

from rich.cells import cell_len

from smokyquartz.charts.axes import Axis
from smokyquartz.progress import printable

WIDTH = 480
INK = "currentColor"  # black in a file, and the colour of the text around it in a page
# Okabe and Ito's six, which stay apart for colour-blind readers, and then six more.
COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"),
    *("#6a51c0", "#999933", "#aa4499", "#44aa99", "#b0355f", "#888888"),
)
_FONT_SIZE = 12
_CELL = 7.0  # the width of a Latin letter in a wide font, or of half a Han character
_LEGEND_ROW = 18
# XML has no way to write these two.
_NONCHARACTERS = dict.fromkeys([0xFFFE, 0xFFFF], "\ufffd")


def colours_of(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), cycle(COLOURS)))


def text_width(text: str) -> float:
    return (cell_len(printable(text)) + sum(map(text.count, "mwMW%")) / 2) * _CELL


def shortened(text: str, width: float) -> str:
    """The text, or as much of its start as fits."""
    if text_width(text) <= width:
        return text
    text = text[: int(width / _CELL)]
    while text and text_width(f"{text}…") > width:
        text = text[:-1]
    return f"{text}…"


def add(parent: Element, tag: str, text: str | None = None, /, **attributes: object) -> Element:
    """`stroke_width` stands for `stroke-width`, and `class_` for `class`."""
    written = {
        name.rstrip("_").replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else value
        for name, value in attributes.items()
    }
    child = SubElement(parent, tag, {name: str(value) for name, value in written.items()})
    child.text = text and printable(text).translate(_NONCHARACTERS)
    return child


def label(svg: Element, text: str, x: float, y: float, anchor: str, **attributes: object) -> None:
    """`y` is the middle of the letters."""
    add(svg, "text", text, x=x, y=y + _FONT_SIZE / 3, text_anchor=anchor, **attributes)


def rule(svg: Element, x1: float, y1: float, x2: float, y2: float, opacity: str) -> Element:
    return add(svg, "line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=INK, stroke_opacity=opacity)


def draw_x_axis(svg: Element, axis: Axis, ticks: Mapping[float, str], y: float) -> None:
    rule(svg, axis.start, y, axis.end, y, ".45")
    for value, text in ticks.items():
        rule(svg, axis(value), y, axis(value), y + 4, ".45")
        label(svg, text, axis(value), y + 14, "middle", opacity=".7")


def new_chart(title: str) -> Element:
    """The title is for screen readers and a viewer's tab: a figure's caption is not part of it."""
    svg = add(Element("file"), "svg", xmlns="http://www.w3.org/2000/svg", class_="chart", fill=INK)
    svg.attrib |= {"font-family": "system-ui, sans-serif", "font-size": str(_FONT_SIZE)}
    add(svg, "title", title)
    add(svg, "rect", width="100%", height="100%", fill="#fff", class_="backdrop")
    return svg


def legend(svg: Element, colours: Mapping[str, str], top: float, width: float) -> float:
    """Draw it in rows below `top`, and give its lower edge. One name alone needs none."""
    if len(colours) < 2:
        return top
    x = 4.0
    for name, colour in colours.items():
        name = shortened(name, width - 24)
        if x + 14 + text_width(name) > width:
            x, top = 4.0, top + _LEGEND_ROW
        add(svg, "rect", x=x, y=top + 4, width=10, height=10, rx=2, fill=colour)
        label(svg, name, x + 14, top + 9, "start")
        x += text_width(name) + 28
    return top + _LEGEND_ROW


def finished(svg: Element, width: float, height: float) -> str:
    svg.attrib |= {
        "viewBox": f"0 0 {width:.0f} {height:.0f}",
        "width": f"{width:.0f}",
        "height": f"{height:.0f}",
    }
    return tostring(svg, encoding="unicode")
