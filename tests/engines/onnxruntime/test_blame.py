"""The nodes that OpenVINO's errors are about."""

import onnx_ir as ir
import pytest

from graphtap.engines.onnxruntime.adapting.blame import blamed
from harness.onnx_models import parse

MODEL = parse("""g (float[N,2,4] x, float[2,1,K] w) => (float[] y) {
    [conv] c = Conv <group=2> (x, w)  [relu] h = Relu (c)  [tanh] y = Tanh (h) }""")
MESSAGES = {
    "Unsupported operation of type: GroupConvolution name: conv/WithoutBiases Details:": ["conv"],
    "Unsupported operation of type: GroupConvolution name: conv Details:": ["conv"],
    "Expected output number of Relu node is 3 while the implementation provides 2": ["relu"],
    "support Parameter operation with dynamic rank. Operation name: h": ["relu", "tanh"],
    "Output names mismatch between OpenVINO and ONNX": [],
}


@pytest.mark.parametrize("message", MESSAGES)
def test_a_message_names_its_nodes(message):
    assert blamed(ir.from_proto(MODEL).graph, message) == MESSAGES[message]
