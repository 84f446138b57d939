"""The `.pt2` files of `torch.export`."""

import zipfile

import pytest
from click.testing import CliRunner

import graphtap as gt
from graphtap.cli import main
from harness.onnx_models import randn

torch = pytest.importorskip("torch")
nn = torch.nn

from tests.formats.frameworks.hooks import (  # noqa: E402
    VIEWS,
    assert_parameters_equal,
    assert_views_equal,
    hooked,
)
from tests.formats.frameworks.networks import ResNet  # noqa: E402

X = randn(3, 3, 12, 12)


def test_a_pt2_file_is_exported_under_its_modules_names(tmp_path):
    net, batch = ResNet().eval(), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(net, (torch.tensor(X[:2]),), dynamic_shapes=(batch,))
    torch.export.save(program, tmp_path / "net.pt2")
    done = CliRunner().invoke(main, ["export", f"{tmp_path}/net.pt2", "-o", f"{tmp_path}/net.onnx"])
    assert done.exit_code == 0, done.output
    tap = gt.load(tmp_path / "net.onnx").tap(grad="output[:, 1]")
    expected, _ = hooked(net, X, objective=lambda y: y[:, 1].sum())
    for result in (tap(X), gt.record(tmp_path / "net.pt2", X, grad="output[:, 1]")):
        assert_parameters_equal(result.parameters, net)
        # A program keeps no sign of a module that does nothing.
        for view in VIEWS:
            expected[view].pop("layer1.0.downsample", None)
        assert_views_equal(result, expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"use_pickle": false', '"use_pickle": true', "holds a pickle"),
        ("torch.ops.aten.linear.default", "builtins.print", "holds a call of 'builtins.print'"),
        ('"graph_module"', '"other"', "cannot be read"),
    ],
)
def test_a_pt2_file_that_is_not_plain_data_is_refused(old, new, message, tmp_path):
    torch.export.save(torch.export.export(nn.Linear(4, 2), (torch.ones(1, 4),)), tmp_path / "a.pt2")
    with zipfile.ZipFile(tmp_path / "a.pt2") as a, zipfile.ZipFile(tmp_path / "b.pt2", "w") as b:
        for name in a.namelist():
            b.writestr(name, a.read(name).replace(old.encode(), new.encode()))
    with pytest.raises(gt.ModelError, match=message):
        gt.load(tmp_path / "b.pt2")
