"""Builds the ONNX models in models/. Their weights are seeded, not trained."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

MODELS = Path(__file__).resolve().parents[2] / "models"


def model(name: str, nodes: list, inputs: dict, outputs: dict, weights: dict) -> onnx.ModelProto:
    def declared(shapes: dict) -> list:
        return [
            helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in shapes.items()
        ]

    tensors = [numpy_helper.from_array(np.asarray(a, np.float32), n) for n, a in weights.items()]
    graph = helper.make_graph(nodes, name, declared(inputs), declared(outputs), tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def neuron() -> onnx.ModelProto:
    """1 / (1 + exp(-(w0*x0 + w1*x1 + w2))), one step to a node."""
    steps = [
        ("mul0", "Mul", ["w0", "x0"], "w0x0"),
        ("mul1", "Mul", ["w1", "x1"], "w1x1"),
        ("add", "Add", ["w0x0", "w1x1"], "dot"),
        ("bias", "Add", ["dot", "w2"], "z"),
        ("negate", "Neg", ["z"], "minus_z"),
        ("exp", "Exp", ["minus_z"], "e"),
        ("plus_one", "Add", ["e", "one"], "denominator"),
        ("invert", "Reciprocal", ["denominator"], "y"),
    ]
    nodes = [helper.make_node("Constant", [], ["one"], "constant", value_float=1.0)]
    nodes += [helper.make_node(op, inputs, [output], name) for name, op, inputs, output in steps]
    weights = {"w0": 2, "w1": -3, "w2": -3}
    return model("neuron", nodes, {"x0": [], "x1": []}, {"y": []}, weights)


def cnn() -> onnx.ModelProto:
    """A residual network for 32×32 images, with the names that PyTorch's tracer gives."""
    random, nodes, weights = np.random.default_rng(0), [], {}

    def node(scope: str, op: str, inputs: list[str], output: str, **attrs: object) -> str:
        nodes.append(helper.make_node(op, inputs, [output], f"/{scope}/{op}", **attrs))
        return output

    def learned(scope: str, *shape: int) -> list[str]:
        path = scope.replace("/", ".")
        weights[f"{path}.weight"] = random.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))
        weights[f"{path}.bias"] = random.standard_normal(shape[0]) * 0.1
        return [f"{path}.weight", f"{path}.bias"]

    def conv(scope: str, x: str, output: str, channels: int, stride: int = 1) -> str:
        inputs = [x, *learned(scope, 8, channels, 3, 3)]
        return node(scope, "Conv", inputs, output, pads=[1] * 4, strides=[stride] * 2)

    stem = node("stem/relu", "Relu", [conv("stem/conv", "image", "conv0", 3, 2)], "relu0")
    x = node("block/relu1", "Relu", [conv("block/conv1", stem, "conv1", 8)], "relu1")
    x = node("block", "Add", [conv("block/conv2", x, "conv2", 8), stem], "sum")
    x = node("block/relu2", "Relu", [x], "relu2")
    x = node("pool", "Flatten", [node("pool", "GlobalAveragePool", [x], "pooled")], "features")
    node("fc", "Gemm", [x, *learned("fc", 10, 8)], "logits", transB=1)
    return model("cnn", nodes, {"image": ["batch", 3, 32, 32]}, {"logits": ["batch", 10]}, weights)


if __name__ == "__main__":
    for build in (neuron, cnn):
        onnx.checker.check_model(build(), full_check=True)
        onnx.save(build(), MODELS / f"{build.__name__}.onnx")
