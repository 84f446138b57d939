"""Charts, as the SVG that a page holds."""

import re
from xml.etree import ElementTree

import pytest

from graphtap.render.chart import chart

SVG = "{http://www.w3.org/2000/svg}"


def drawn(labels, series, **options):
    return ElementTree.fromstring(chart(labels, series, title="t", across="x", up="y", **options))


def test_an_error_bar_spans_one_standard_error_each_way():
    svg = drawn(["a", "b", "c"], {"s": [0.5, 0.6, 0.4]}, errors={"s": [0.1, None, None]})
    _, above, below = (float(dot.get("cy")) for dot in svg.iter(f"{SVG}circle"))
    (bar,) = svg.findall(".//*[@class='error-bar']")
    ends = re.fullmatch(r"M\S+ ([\d.]+)m.*V([\d.]+)m.*", bar.get("d")).groups()
    assert list(map(float, ends)) == pytest.approx([below, above], abs=0.11)
    assert "± one standard error" in svg.itertext()


def test_of_many_layers_the_marked_one_and_both_ends_are_named():
    labels = [f"layer{at}" for at in range(500)]
    svg = drawn(labels, {"s": list(range(500))}, marked=[123], mark="the worst")
    names = [item.text for item in svg.findall(".//*[@class='name']")]
    assert {"layer0", "layer123", "layer499"} < set(names) and len(names) < 35
    assert "the worst" in svg.itertext()
