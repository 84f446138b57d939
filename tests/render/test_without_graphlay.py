"""graphtap on a platform for which graphlay has no wheel."""

import configparser
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement

import graphtap as gt
from graphtap.cli import main
from harness.onnx_models import CNN, parse


@pytest.fixture
def model(monkeypatch):
    """A model that is drawn as blocks, while graphlay cannot be imported."""
    monkeypatch.setitem(sys.modules, "graphlay", None)
    proto = parse("g (float[2, 3] x) => (float[2, 3] y) { hidden = Relu(x)  y = Tanh(hidden) }")
    Path("m.onnx").write_bytes(proto.SerializeToString())
    return "m.onnx"


@pytest.mark.parametrize(
    ("system", "machine", "has_wheel"),
    [
        ("linux", "x86_64", True),
        ("linux", "aarch64", True),
        ("darwin", "arm64", True),
        ("win32", "AMD64", True),
        ("win32", "ARM64", False),
        ("linux", "ppc64le", False),
    ],
)
def test_it_is_required_only_where_it_has_a_wheel(system, machine, has_wheel):
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    required = map(Requirement, setup["options"]["install_requires"].strip().splitlines())
    place = {"sys_platform": system, "platform_machine": machine}
    assert sum(r.marker.evaluate(place) for r in required if r.name == "graphlay") == has_wheel


def test_extraction_never_imports_it():
    code = "import sys; sys.modules['graphlay'] = None; from graphtap.cli import main; main()"
    arguments = ["extract", str(CNN), "--grad", "logits", "-o", "r.npz"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert "relu1" in gt.open("r.npz").grads


def test_a_block_diagram_says_what_is_missing(model):
    result = CliRunner().invoke(main, ["draw", model, "-o", "m.svg"])
    assert result.exit_code != 0
    assert "needs graphlay" in result.output
    assert not Path("m.svg").exists()
    assert "<svg" in gt.draw(CNN).svg


def test_a_report_has_all_but_the_figure(model):
    result = CliRunner().invoke(main, ["report", model, "-o", "m.html"])
    assert result.exit_code == 0, result.output
    page = Path("m.html").read_text(encoding="utf-8")
    assert "Not drawn: a block diagram needs graphlay" in page
    assert "hidden" in page
