"""The CPU's rounding after every node, held to a device that really computes in float16."""

import numpy as np
import pytest

import graphtap as gt
from harness.half_models import CASES, float_model, in_float16
from harness.onnx_models import relative_error, run_plain


@pytest.mark.parametrize("case", ["overflow", "underflow", "softmax written out", "large constant"])
def test_the_cpu_judges_float16_as_webgpu_runs_it(webgpu, case):
    body, x, culprits, _ = CASES[case]
    a = float_model(body)
    on_cpu = gt.diff(a, in_float16(a), x)
    on_device = gt.diff(a, gt.load(in_float16(a), **webgpu, check_device=False), x)
    assert [culprit.node for culprit in on_device.culprits] == culprits
    assert on_cpu.score == pytest.approx(on_device.score, rel=0.01)
    assert not any("rounded after" in note for note in on_device.notes)
    mended = gt.load(in_float16(a, on_cpu.nodes_to_exclude), **webgpu).tap([])(x).outputs["y"]
    assert np.isfinite(mended).all()
    assert relative_error(mended, run_plain(a, {"x": x})["y"]) < 5e-3


def test_every_provider_shows_an_overflow(device):
    body, x, culprits, _ = CASES["overflow"]
    a = float_model(body)
    found = gt.diff(a, gt.load(in_float16(a), **device, check_device=False), x, tolerance=0.05)
    assert (found.match, found.culprits[0].node) == (False, culprits[0])


def test_quantize_judges_float16_on_the_device(webgpu):
    body, x, culprits, _ = CASES["overflow"]
    a = float_model(body)
    small = gt.quantize(gt.load(a, **webgpu), np.tile(x, (3, 1)), to="float16", max_error=0.005)
    assert small.quantization.wide[0].node == culprits[0]
    assert not any("rounding after" in note for note in small.quantization.notes)
    assert relative_error(small.tap([])(x).outputs["y"], run_plain(a, {"x": x})["y"]) < 0.005
