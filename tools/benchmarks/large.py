"""A model past 2 GB. It writes 2.4 GB to a temporary folder."""

from __future__ import annotations

import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from tools.benchmarks.measuring import GRAPHTAP, whole

LAYERS, WIDTH = 36, 4096
PLAIN = (
    "import sys, numpy as np, onnxruntime as ort;"
    f"ort.InferenceSession(sys.argv[1]).run(None, {{'h0': np.ones((1, {WIDTH}), 'f4')}})"
)


def build(folder: Path) -> Path:
    nodes, weights, random = [], [], np.random.default_rng(0)
    with (folder / "weights.bin").open("wb") as file:
        for i in range(LAYERS):
            weight = onnx.TensorProto(name=f"w{i}", dims=[WIDTH] * 2, data_type=1, data_location=1)
            where = {"location": "weights.bin", "offset": file.tell(), "length": 4 * WIDTH**2}
            for key, value in where.items():
                weight.external_data.add(key=key, value=str(value))
            (random.standard_normal((WIDTH, WIDTH), np.float32) / 64).tofile(file)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"h{i}", f"w{i}"], [f"z{i}"]))
            nodes.append(helper.make_node("Tanh", [f"z{i}"], [f"h{i + 1}"]))
    ends = [[helper.make_tensor_value_info(f"h{i}", 1, ["batch", WIDTH])] for i in (0, LAYERS)]
    graph = helper.make_graph(nodes, "large", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def memory(arguments: Namespace) -> None:
    """Peak memory on a model past 2 GB, as a multiple of its weights."""
    with tempfile.TemporaryDirectory() as name:
        path, size = build(Path(name)), 4 * LAYERS * WIDTH**2
        extract = [*GRAPHTAP, "extract", path]
        commands = {
            "plain session": [sys.executable, "-c", PLAIN, path],
            "every tensor": [*extract, "-o", Path(name, "all.npz")],
            "every tensor and its gradient": [*extract, "--grad", f"h{LAYERS}"],
            "first layer, --no-outputs": [*extract, "--select", "h1", "--no-outputs"],
        }
        print(f"  weights: {size / 1e9:.2f} GB")
        for title, (_, peak) in whole(commands).items():
            print(f"    {title:32}{peak / 1e9:6.2f} GB {peak / size:6.2f}×")
