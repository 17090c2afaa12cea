"""Charts are well-formed, draw values where they belong, and keep names as text."""

import math
from xml.etree.ElementTree import fromstring

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smokyquartz.reporting.charts import (
    ChartInterval,
    ChartLine,
    PointLink,
    bar_chart,
    difference_chart,
    largest_colours,
    line_chart,
)
from smokyquartz.reporting.charts.canvas import fit_axis
from smokyquartz.reporting.threshold_chart import threshold_chart

LABELS = {"title": "t", "x_label": "x", "y_label": "y"}


def shapes(svg, tag):
    return fromstring(svg).findall(f".//{{*}}{tag}")


def points(shape):
    return [tuple(map(float, point.split(","))) for point in shape.get("points").split()]


@given(st.lists(st.floats(-1e13, 1e13).map(lambda v: round(v, 7)), min_size=1), st.integers(4, 12))
def test_each_tick_is_on_the_axis_and_its_label_is_its_value(values, most):
    axis = fit_axis(values, 0, 100)
    ticks = axis.ticks(most)
    assert 1 <= len(set(ticks.values())) == len(ticks) <= most + 1
    for value, text in ticks.items():
        size = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}.get(text[-1], 1)
        read = float(text.rstrip("KMBT").replace(",", "").replace("−", "-")) * size
        assert read == pytest.approx(value)
        assert -0.01 <= axis(value) <= 100.01


def test_a_logarithmic_axis_counts_as_contexts_do():
    ticks = fit_axis([256, 5000], 0, 1, log=True).ticks(8)
    assert list(ticks.values()) == ["256", "512", "1K", "2K", "4K"]


def test_a_line_is_drawn_to_scale_with_a_gap_for_what_is_not_finite():
    svg = line_chart([ChartLine("a", [0, 1, 2, 3, 4], [4, 3, math.nan, 1, 0])], **LABELS)
    (a, b), (c, d) = map(points, shapes(svg, "polyline"))
    assert a[0] < b[0] < c[0] < d[0]
    assert a[1] < b[1]
    assert c[1] - b[1] == pytest.approx(2 * (b[1] - a[1]), abs=0.3)


def test_the_strips_of_links_cover_the_plot_and_hold_their_points():
    links = [PointLink(x, 1, f"/step?n={x}&m", str(x)) for x in (1, 2, 10)]
    anchors = shapes(
        line_chart([ChartLine("a", [1, 2, 10], [1, 1, 1])], links=links, **LABELS), "a"
    )
    assert [anchor.get("href") for anchor in anchors] == [link.url for link in links]
    edge = float(anchors[0][1].get("x"))
    for _, strip, dot in anchors:
        assert float(strip.get("x")) == pytest.approx(edge, abs=0.2)
        edge += float(strip.get("width"))
        assert float(strip.get("x")) < float(dot.get("cx")) < edge


def test_bars_share_a_scale_and_a_colour_for_each_name():
    svg = bar_chart({"x": {"a": 1, "b": 3}, "y": {"b": 2}}, title="t", formatter=str)
    a, b, other_b = (bar for bar in shapes(svg, "rect") if len(bar))
    assert float(b.get("width")) == pytest.approx(1.5 * float(other_b.get("width")), abs=0.2)
    assert float(b.get("x")) == pytest.approx(float(a.get("x")) + float(a.get("width")), abs=0.2)
    assert a.get("fill") != b.get("fill") == other_b.get("fill")


def test_parts_beyond_the_largest_are_drawn_as_one():
    parts = {"a": 1, "b": 9, "c": 2, "d": 5}
    svg = bar_chart({"x": parts}, title="t", formatter=str, colours=largest_colours(parts, 3))
    tooltips = [bar[0].text for bar in shapes(svg, "rect") if len(bar)]
    assert tooltips == ["x, b: 9", "x, d: 5", "x, others: 3"]


def test_a_histogram_has_logarithmic_heights_and_no_bar_for_nothing():
    values = np.repeat([0.0, 1, 3], [1, 10, 100])
    bins = shapes(threshold_chart(values, kept=values == 3, title="t", x_label="x"), "g")
    (one,), (ten,), (hundred,) = ([bar for bar in group if bar.get("y")] for group in bins)
    one_y, ten_y, hundred_y = (float(bar.get("y")) for bar in (one, ten, hundred))
    assert one_y - ten_y == pytest.approx(ten_y - hundred_y, abs=0.2)
    assert one.get("fill") == ten.get("fill") != hundred.get("fill")


def test_only_an_interval_that_excludes_zero_has_colour():
    rows = {
        "a": ChartInterval(1, 0.5, 2),
        "b": ChartInterval(1, -1, 2),
        "c": ChartInterval(1, -math.inf, math.inf),
    }
    svg = difference_chart({"loss": rows}, title="t", x_label="x")
    a, b, c = (group.get("fill") for group in shapes(svg, "g"))
    assert a != b == c
    assert "inf" not in str([line.attrib for line in shapes(svg, "line")])


@pytest.mark.parametrize("name", ["</text><script>x</script>", "\x00\x1b[2J\uffff", "长" * 500])
def test_any_name_stays_text(name):
    charts = [
        line_chart([ChartLine(name, [1], [1]), ChartLine("b", [], [])], marks={1: name}, **LABELS),
        bar_chart({name: {name: 1, "b": 0}, "none": {}}, title="t", formatter=str),
        difference_chart({name: {name: ChartInterval(0, 0, 0)}}, title=name, x_label="x"),
    ]
    for svg in charts:
        assert not shapes(svg, "script")
        assert all(len(text.text) < 80 for text in shapes(svg, "text"))


def test_a_name_in_an_axis_label_is_masked():
    labels = {"title": "t", "x_label": "Difference from ann.lee@quartzmail.cn"}
    charts = line_chart([], y_label="y", **labels), difference_chart({}, **labels)
    assert all("Difference from &lt;EMAIL&gt;" in svg for svg in charts)
