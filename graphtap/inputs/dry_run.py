"""What a run at given sizes would do, from shapes alone: whether it fits, and its memory."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from graphtap.formats.source import Source
from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import Array
from graphtap.graph.shapes import dims, solver
from graphtap.graph.shapes.inference import Inference
from graphtap.inputs.size_constraints import constraints_of

# Attention scores of unknown shape are taken to be float32, with 16 heads.
_BYTES_PER_SCORE = 64
_SCORING = operators.ATTENTION | operators.MATMULS | {"Einsum"}
_EXTREMES = {"ReduceMax": max, "ReduceMin": min}


class DryRun:
    """A model at one choice of sizes, with the `contents` of inputs such as lengths.

    The shapes of `graph` are evaluated at `sizes`. It is the model's own graph if its formulas give
    every size. If not, it is a clone that was inferred again with numbers, which often tell more: a
    mask of unknown length that is broadcast with 50 steps gives 50 steps.
    """

    def __init__(
        self, source: Source, sizes: Mapping[str, int], contents: Mapping[str, Array]
    ) -> None:
        self.sizes, self._source, self._contents = dict(sizes), source, contents

    @functools.cached_property
    def graph(self) -> ir.Graph:
        own = self._source.standard.graph
        if not (self.sizes or self._contents) or all(
            map(self._is_decided, topology.all_nodes(own))
        ):
            return own
        graph = self._source.standard.clone().graph
        for value, original in zip(graph.inputs, own.inputs, strict=True):
            shape, data = facts.shape_of(original), self._contents.get(topology.name_of(value))
            facts.set_facts(
                value,
                shape and tuple(self._size(dim) for dim in shape),
                None if data is None else data.astype(object),
            )
        _WithExtremes(graph.opset_imports, self._source.oracle).graph(graph)
        return graph

    @functools.cached_property
    def fits(self) -> bool:
        """False if the shapes show that some node cannot work. True is no promise."""
        # The model's own formulas rule out most sizes, without a second inference.
        return self._holds(self._source.standard.graph) and self._holds(self.graph)

    def _holds(self, graph: ir.Graph) -> bool:
        constraints = (c for node in _certain_nodes(graph) for c in constraints_of(node))
        return solver.first_unmet(constraints, self.sizes) is None

    def memory(self) -> int:
        """An estimate of the bytes of all tensors.

        One whose size only a run can tell counts as the largest of the others.
        """
        nodes = list(topology.all_nodes(self.graph))
        made = [value for node in nodes for value in topology.outputs_of(node)]
        counts = [self._bytes(value) for value in (*self.graph.inputs, *made)]
        largest = max(filter(None, counts), default=0)
        return sum(largest if count is None else count for count in counts) + self.hidden_scores()

    def largest_tensor(self) -> int:
        """The bytes of the largest tensor whose size is known."""
        made = (value for node in _certain_nodes(self.graph) for value in topology.outputs_of(node))
        return max(filter(None, map(self._bytes, made)), default=0)

    def hidden_scores(self) -> int:
        """An estimate of the bytes of attention scores that no shape shows."""
        hidden = any(
            node.op_type in operators.ATTENTION
            or (
                node.op_type in _SCORING
                and self._bytes(node.outputs[0]) is None
                and all(facts.stored_tensor(value) is None for value in topology.inputs_of(node))
            )
            for node in topology.all_nodes(self.graph)
        )
        return _BYTES_PER_SCORE * max(self.sizes.values(), default=0) ** 2 if hidden else 0

    def _is_decided(self, node: ir.Node) -> bool:
        """Whether numbers in place of the formulas would tell nothing more of a node."""
        sized = all(self._bytes(value) is not None for value in topology.outputs_of(node))
        return sized and node.op_type != "If"

    def _size(self, dim: dims.Dim) -> dims.Dim:
        return dims.evaluate(dim, self.sizes) if dims.symbols(dim) <= self.sizes.keys() else dim

    def _bytes(self, value: ir.Value) -> int | None:
        shape = facts.shape_of(value)
        if shape is None:
            return None
        count = dims.product(map(self._size, shape))
        width = 1 if value.dtype is None else value.dtype.numpy().itemsize
        return max(count, 0) * width if isinstance(count, int) else None


def taken_branch(node: ir.Node) -> ir.Graph | None:
    """The branch that an If takes, if its condition is known."""
    condition = facts.constant_of(topology.inputs_of(node)[0]) if node.op_type == "If" else None
    if condition is None:
        return None
    branch: ir.Graph = facts.attribute(node, "then_branch" if condition.all() else "else_branch")
    return branch


def _certain_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """The nodes that are sure to run."""
    for node in graph:
        yield node
        if (branch := taken_branch(node)) is not None:
            yield from _certain_nodes(branch)


class _WithExtremes(Inference):
    """Inference that also knows the largest of some lengths, from which models build masks."""

    def node(self, node: ir.Node) -> None:
        super().node(node)
        if node.op_type in _EXTREMES and node.outputs[0].dtype in facts.INDEX_TYPES:
            data, shape = (
                facts.constant_of(topology.inputs_of(node)[0]),
                facts.shape_of(node.outputs[0]),
            )
            if data is not None and data.size and shape is not None and set(shape) <= {1}:
                extreme = int(_EXTREMES[node.op_type](data.flat))
                facts.set_facts(node.outputs[0], shape, np.full([1] * len(shape), extreme, object))
