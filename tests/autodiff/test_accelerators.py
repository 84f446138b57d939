"""The forms that rules emit for a GPU are ones that CUDA has kernels for, and equal the CPU's."""

import itertools

import pytest
from numpy.testing import assert_allclose

import graphtap as gt
from graphtap.compiler.rewrite import rewrite
from graphtap.engines import Runtime
from graphtap.engines.onnxruntime.session import Session
from harness.onnx_models import parse, randn


@pytest.mark.parametrize(
    ("size", "stride", "pads"),
    list(itertools.product([8, 9], [2, 3], [(0, 0), (1, 1), (0, 1), (2, 0)])),
)
def test_a_strided_convolution_goes_back_through_even_pads(size, stride, pads):
    attributes = f"strides = [{stride}], pads = {list(pads)}"
    text = (
        f"g (float[2,3,{size}] x) => (float[] y) {{ c = Conv <{attributes}> (x, w) y = Sin (c) }}"
    )
    model, x = gt.load(parse(text, weights={"w": randn(4, 3, 3)})), randn(2, 3, size)
    tap = model.tap("x", grad="y")
    rewritten = rewrite(model.source, tap.runner.plan, on_cpu=False)
    [back] = [node for node in rewritten.model.graph if node.op_type == "ConvTranspose"]
    assert len(set(back.attributes.get_ints("pads", [0]))) == 1
    found = rewritten.read(Session(rewritten.model, Runtime(), "the model").run({"x": x}))
    assert_allclose(found.grads["x"], tap(x).grads["x"], atol=1e-5)
