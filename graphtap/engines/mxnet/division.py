"""Divides a plan's graph between MXNet's executor and the ONNX graphs that run beside it."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from graphtap.autodiff.dependencies import GradientPath
from graphtap.compiler.objective import tensors_read
from graphtap.engines import Runtime
from graphtap.formats.mxnet.lowering import DOMAIN
from graphtap.formats.source import Source
from graphtap.graph import topology
from graphtap.graph.builder import origin_of
from graphtap.graph.derivative_nodes import Derivative, derivatives_in
from graphtap.graph.operators import is_random
from graphtap.graph.rewrites.patch import UNPATCHED, apply_patches
from graphtap.graph.rewrites.seeding import seed_random_nodes
from graphtap.graph.subgraph import nodes_behind
from graphtap.graph.topology import name_of
from graphtap.plan import EXPRESSION, FUNCTION, PATCHED, REDUCED, Plan

_RANDOM_PREFIXES = ("_random_", "_sample_", "_shuffle")


def is_expression(node: ir.Node | None) -> bool:
    return node is not None and origin_of(node).startswith(EXPRESSION)


class Division:
    """The lowered graph with a plan's patches, and which of its tensors MXNet computes.

    It refuses a plan that cannot be divided.
    """

    def __init__(self, source: Source, plan: Plan, runtime: Runtime) -> None:
        self.name, self.model = source.name, source.standard.clone()
        graph, self._has_placeholders = self.model.graph, bool(source.placeholders)
        if plan.seed is not None:
            seed_random_nodes(graph, plan.seed)
        if plan.patches:
            apply_patches(graph, plan, source.oracle)
        self.tensors = tensors = topology.values_by_name(graph)
        functions = [patch.tensor for patch in plan.patches if patch.mode == "expression"]
        # The executor's tensors: the symbol's, and what each patch function replaces.
        self.native = {*source.outline.values, *(UNPATCHED + name for name in functions)}
        ends = [*plan.outputs, *plan.values, *plan.weight_grads]
        ends += tensors_read(plan.objective) if plan.objective else ()
        ends += [REDUCED + name for name in plan.values if plan.reduction_of(name) == FUNCTION]
        needed = nodes_behind(tensors[name] for name in ends)
        self.derivatives = [d for d in derivatives_in(graph) if d.node in needed]
        # What the ONNX graphs are given, and do not compute.
        self.given = {*self.native, *source.placeholders, *map(result_of, self.derivatives)}
        # The tensors that functions patch, in groups. Each group depends only on those before it.
        self.patch_levels = self._levels(n for n in functions if tensors[n].producer() in needed)
        self._check(plan, runtime, needed)

    def _levels(self, names: Iterable[str]) -> list[list[str]]:
        patched = {self.tensors[name]: name for name in names}
        depth: dict[ir.Value, int] = {}
        for node in self.model.graph if patched else ():
            before = max((depth.get(value, 0) for value in topology.reads(node)), default=0)
            depth.update({value: before + (value in patched) for value in node.outputs})
        levels = sorted({depth[value] for value in patched})
        return [[name for v, name in patched.items() if depth[v] == level] for level in levels]

    def _check(self, plan: Plan, runtime: Runtime, needed: set[ir.Node]) -> None:
        def refuse(feature: str) -> None:
            runtime.require("runs_onnx", feature)

        if not plan.trust_names and self._has_placeholders:
            refuse("a placeholder with another size than the one that it names")
        functions = (EXPRESSION + PATCHED, EXPRESSION + REDUCED)
        if any(origin_of(d.node).startswith(functions) for d in self.derivatives):
            refuse("gt.grad or gt.jacobian inside a `patch` or `reduce` function")
        targets = [d.y for d in self.derivatives]
        targets += (
            map(self.tensors.__getitem__, tensors_read(plan.objective)) if plan.objective else ()
        )
        results = [d.node.outputs[0] for d in self.derivatives]
        if results and GradientPath(list(self.model.graph), results, targets).values:
            refuse("a gradient of a gradient")
        for node in filter(_draws, needed):
            # Such a node would run more than once in a call, with other numbers each time.
            if targets if is_expression(node) else self.derivatives or self.patch_levels:
                refuse(f"the random operator {node.op_type}, together with these expressions,")


def result_of(derivative: Derivative) -> str:
    """The name of the tensor that holds a derivative."""
    return name_of(derivative.node.outputs[0])


def _draws(node: ir.Node) -> bool:
    return is_random(node) or (node.domain == DOMAIN and node.op_type.startswith(_RANDOM_PREFIXES))
