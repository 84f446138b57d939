"""Runs the commands that show a model."""

from pathlib import Path

import onnx
from click.testing import CliRunner
from onnx import helper

from graphtap.cli import main
from harness.onnx_models import build, randn

SCRIPT = "</script><script>alert(1)</script>"
IMAGE = '"><img src=x onerror=alert(2)>&amp;{{ 7 * 7 }}'
FORMULA, ESCAPE = "=cmd|' /C calc'!A0", "[bold]a\x1b[2J\u202eb\x00"


def command(name, model, *arguments, folder=Path(), status=0):
    """`model` is a path, or bytes or a ModelProto, which are saved in `folder`."""
    if not isinstance(model, Path):
        data = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        (model := folder / "net.onnx").write_bytes(data)
    arguments = [name, *map(str, [model, *arguments])]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False, color=True)
    assert result.exit_code == status, result.output
    return result.output


def written(name, model, out, *arguments):
    command(name, model, "-o", out, *arguments, folder=out.parent)
    return out


def hostile():
    """Every name is markup, a formula or a terminal's escape, and the output holds NaN."""
    nodes = [
        helper.make_node("Conv", ["<script>", FORMULA], [ESCAPE], FORMULA),
        helper.make_node("Relu", [ESCAPE], [IMAGE], ESCAPE),
        helper.make_node("Neg", [IMAGE], ["negative"], IMAGE),
        helper.make_node("Sqrt", ["negative"], [SCRIPT], "<script>"),
    ]
    return build(nodes, {"<script>": ["<b>", 3, 6, 6]}, [SCRIPT], {FORMULA: randn(4, 3, 3, 3)})
