"""A repro of a fault that shows only on a device is checked on that device."""

import numpy as np
import onnx

import graphtap as gt
from harness.onnx_models import parse

ROOT_OF_SQUARE = """g (float[4] x) => (y) {
    a = Cast <to = %d> (x) s = Mul (a, a) r = Sqrt (s) y = Cast <to = 1> (r) }"""


def test_a_piece_of_b_is_run_on_the_device_of_b(webgpu, tmp_path):
    b = gt.load(parse(ROOT_OF_SQUARE % 10), check_device=False, **webgpu)
    gt.diff(parse(ROOT_OF_SQUARE % 1), b, np.float32([1, 2, 300, 400]), repro=tmp_path)
    assert [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node] == ["Mul"]
    assert webgpu.provider in (tmp_path / "README.txt").read_text()
