"""How the time to rewrite a graph, and to compare two, grows with their size."""

from __future__ import annotations

import itertools
import multiprocessing
import resource
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import psutil
from onnx import helper, numpy_helper

import graphtap as gt
from graphtap.compiler.rewrite import rewrite as rewrite_graph
from harness import large_graphs
from harness.planting import scrambled

PORTS = ("same", "bug", "quantised", "recordings")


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


def _sides(shape: str, port: str, count: int) -> tuple[tuple, list[str] | None]:
    """The arguments of `gt.diff`, and the culprits that it must name, if they are known."""
    wrong = large_graphs.layers(shape, count) // 2 if port in ("bug", "recordings") else None
    a = large_graphs.graph(shape, count)
    b = large_graphs.graph(shape, count, wrong, quantised=port == "quantised")
    if port == "recordings":
        renamed = {f"port/{name}": x for name, x in large_graphs.recorded(b).items()}
        return (large_graphs.recorded(a), renamed), [f"port/p{wrong}"]
    b, names = scrambled(b, np.random.default_rng(0))
    return (a, b, large_graphs.X), {"same": [], "bug": [names.get(f"p{wrong}")]}.get(port)


def _diff_cost(shape: str, port: str, count: int) -> tuple[float, float]:
    """The CPU seconds of a comparison, and the peak bytes that it adds to a warmed-up process."""
    gt.diff(*_sides(shape, port, 15)[0])
    arguments, expected = _sides(shape, port, count)
    before, start = psutil.Process().memory_info().rss, time.process_time()
    found = gt.diff(*arguments)
    seconds = time.process_time() - start
    if expected is not None and [culprit.node for culprit in found.culprits] != expected:
        print(f"    {shape}, {port}, {count} nodes: the culprits are not {expected}", flush=True)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def diff(arguments: Namespace) -> None:
    """`gt.diff` on 100, 1,000 and 10,000 nodes with scrambled names, each in a new process."""
    context = multiprocessing.get_context("fork")
    for shape, port in itertools.product(large_graphs.SHAPES, PORTS):
        costs = []
        for count in (100, 1000, 10_000):
            with ProcessPoolExecutor(1, context) as pool:
                costs.append(pool.submit(_diff_cost, shape, port, count).result())
        shown = "".join(f"{seconds:8.2f} s {size / 2**20:6.1f} MiB" for seconds, size in costs)
        growth = np.divide(costs[1:], costs[:-1]).T
        ratios = "; ".join(" and ".join(f"{x:.1f}x" for x in row) for row in growth)
        print(f"    {shape:15}{port:11}{shown}   {ratios}", flush=True)
