"""`gt.draw` and `gt.report`, against the commands that write the same files."""

import html
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import graphtap as gt
from harness.onnx_models import CNN, randn
from tests.render.commands import command

X = randn(2, 3, 32, 32)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def test_a_drawing_is_the_commands_figure():
    command("draw", CNN, "--style", "blocks", "--depth", "2", "-o", "command.svg")
    drawing = gt.draw(CNN, style="blocks", depth=2)
    drawing.save("function.svg")
    assert Path("function.svg").read_bytes() == Path("command.svg").read_bytes()
    assert drawing._repr_svg_().startswith("<svg")


def test_a_report_is_the_commands_page():
    model = gt.load(CNN)
    command("report", CNN, "-i", "x.npy", "--grad", "logits[:, 3] - logits[:, 5]", "-o", "a.html")
    report = gt.report(model, X, grad=model["logits"][:, 3] - model["logits"][:, 5])
    report.save("b.html")
    assert Path("b.html").read_bytes() == Path("a.html").read_bytes()
    assert report.html != gt.report(model, X, grad="logits[:, 3]").html
    framed = re.search('srcdoc="([^"]*)"', report._repr_html_())
    assert html.unescape(framed[1]) == report.html


def test_a_report_takes_a_data_set_or_no_inputs():
    data = gt.dataset(randn(9, 3, 32, 32), labels=np.arange(9))
    assert "4 of the 9 samples" in gt.report(CNN, data, grad=gt.CrossEntropy, samples=4).notes[0]
    assert "made up" in gt.report(CNN).notes[0]


def test_a_report_lists_its_warnings():
    assert "NaN" in gt.report(CNN, X * np.nan).warnings[0]


def test_a_report_does_not_overwrite_its_input():
    Image.new("RGB", (32, 32)).save("cat.png")
    Path("page.html").symlink_to("cat.png")
    with pytest.raises(gt.InputError):
        gt.report(CNN, "cat.png").save("page.html")
    assert Image.open("cat.png").size == (32, 32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gt.draw(CNN, style="flat"), "perspective, blocks"),
        (lambda: gt.draw(CNN, depth=0), "from 1"),
        (lambda: gt.draw(CNN).save("net.png"), ".svg"),
        (lambda: gt.report(CNN, X, samples=2), "data set"),
        (lambda: gt.report(CNN, gt.dataset(iter([X]))), "one of its batches"),
        (lambda: gt.report(CNN, "missing.csv"), "missing.csv"),
        (lambda: gt.report(CNN).save("page.txt"), ".html"),
    ],
)
def test_bad_arguments_are_clear_errors(call, message):
    with pytest.raises(gt.InputError, match=message):
        call()
