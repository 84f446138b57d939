"""How the time to rewrite a graph grows with its size."""

from __future__ import annotations

import tempfile
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import graphtap as gt
from graphtap.compiler.rewrite import rewrite as rewrite_graph


def chain(count: int) -> onnx.ModelProto:
    """Residual blocks of four nodes."""
    nodes, weights, random = [], [], np.random.default_rng(0)
    for i in range(count // 4):
        for name, shape in ((f"w{i}", (8, 8)), (f"b{i}", (8,))):
            weights.append(numpy_helper.from_array(random.standard_normal(shape, "f4") / 99, name))
        nodes += [
            helper.make_node("MatMul", [f"h{i}", f"w{i}"], [f"p{i}"]),
            helper.make_node("Add", [f"p{i}", f"b{i}"], [f"z{i}"]),
            helper.make_node("Tanh", [f"z{i}"], [f"a{i}"]),
            helper.make_node("Add", [f"a{i}", f"h{i}"], [f"h{i + 1}"]),
        ]
    ends = [[helper.make_tensor_value_info(f"h{i}", 1, ["batch", 8])] for i in (0, count // 4)]
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def _seconds(function, *arguments) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def rewrite(arguments: Namespace) -> None:
    """Rewriting and differentiating a chain, for every value and gradient."""
    for count in (1000, 10_000):
        model = gt.load(chain(count))
        tap = model.tap(grad=f"h{count // 4}")
        with tempfile.TemporaryDirectory() as name:
            tap.save(Path(name, "tapped.onnx"))
            ours, runtime = np.median(
                [
                    (
                        _seconds(rewrite_graph, model.source, tap.runner.plan),
                        _seconds(onnxruntime.InferenceSession, Path(name, "tapped.onnx")),
                    )
                    for _ in range(min(arguments.rounds, 3))
                ],
                0,
            )
        print(f"    {count:6} nodes: {ours:.2f} s; the runtime opens the result in {runtime:.2f} s")
