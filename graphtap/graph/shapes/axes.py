"""Finds which axis of each tensor holds the samples, and which the channels.

A role starts at the axes where it is certain, such as an input's `batch` or a convolution's axis 1,
and spreads along the links of `axis_links`. `padding` finds the token axes.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

import onnx_ir as ir

from graphtap.graph import attention, operators, topology
from graphtap.graph.facts import attribute, is_float, rank_of, shape_of
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.padding import Padding
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.axis_links import Axis, AxisLinks
from graphtap.graph.shapes.merged_batch import Merge, merges

_BATCH_NAME = re.compile(r"(?i:batch)|^(N|B|bs)$")


class Axes:
    """The roles of axes in a graph whose facts are inferred."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._kinds = kinds(graph)
        self._nodes = list(topology.all_nodes(graph))
        self._links = AxisLinks(graph)

    def batch(self, value: ir.Value) -> int | None:
        """The axis with one entry for each sample, if there is one."""
        linked, merge = self._batch.get(value, ()), self.merges.get(value)
        if merge is None or merge.axis in linked:
            return min(linked, default=None)
        return merge.axis if merge.outer == merge.inner == 1 else None

    @functools.cached_property
    def merges(self) -> dict[ir.Value, Merge]:
        """Where each tensor has its samples, if their number is fixed and above 1."""
        starts = [(v, min(self._batch[v])) for v in self._graph.inputs if v in self._batch]
        count = next(((shape_of(value) or ())[axis] for value, axis in starts), None)
        return (
            merges(starts, count, self._links.neighbours)
            if isinstance(count, int) and count > 1
            else {}
        )

    def merged_batch(self, value: ir.Value) -> int | None:
        """The axis whose size grows with the batch, as where samples and heads are merged."""
        if value in self.merges:
            return self.merges[value].axis
        sizes = (shape_of(v) or () for v in self._graph.inputs)
        batches = {
            s[a]
            for v, s in zip(self._graph.inputs, sizes, strict=True)
            if (a := self.batch(v)) is not None
        }
        names = set().union(*map(dims.symbols, batches))
        return next(
            (a for a, d in enumerate(shape_of(value) or ()) if names & dims.symbols(d)), None
        )

    def channel(self, value: ir.Value) -> int | None:
        """The axis of channels, if an operator that is linked to the tensor shows it."""
        return next((a for a in self._channel.get(value, ()) if a != self.batch(value)), None)

    def channel_or_usual(self, value: ir.Value, rank: int) -> int:
        """The channel axis if known. Else that of N×T×D, or of N×C×H×W from four axes on."""
        found, batch = self.channel(value), self.batch(value)
        if found is not None:
            return found
        batch = self.merged_batch(value) if batch is None else batch
        free = [axis for axis in range(rank) if axis != (batch or 0)] or [0]
        free = [axis for axis in free if axis not in self.padding.token_axes(value)] or free
        return free[-1] if rank <= 3 else free[0]

    @functools.cached_property
    def padding(self) -> Padding:
        """Which positions of each tensor are padding."""
        return Padding(self._graph, self)

    @functools.cached_property
    def _batch(self) -> dict[ir.Value, list[int]]:
        inputs = [(value, shape) for value in self._graph.inputs if (shape := shape_of(value))]
        named = [
            (value, axis)
            for value, shape in inputs
            for axis, dim in enumerate(shape)
            if isinstance(dim, dims.Sym) and "[" not in str(dim) and _BATCH_NAME.search(str(dim))
        ]
        seeds = list({value: (value, axis) for value, axis in reversed(named)}.values())
        attended = self._attended_axes() if len(seeds) < len(inputs) else {}
        # A causal mask has tokens on both of its axes.
        inputs = [(v, s) for v, s in inputs if len(s) != 2 or len(attended.get(v, ())) < 2]
        time_major = {
            value: [1]
            for value, shape in inputs
            if attended.get(value) == [0] and len(shape) > (2 if is_float(value) else 1)
        }
        if time_major:
            time_major |= {v: [1] for v, s in inputs if attended.get(v) == [0] and len(s) > 1}
        shown = time_major | self._links.spread(self._recurrent_batches())
        # The first input with several axes is the data; the others may be state or settings.
        main = max(inputs, key=lambda item: len(item[1]) > 1, default=None)
        first = [dim for value, axis in seeds for dim in (shape_of(value) or ())[axis : axis + 1]]
        first = first or ([main[1][shown.get(main[0], [0])[0]]] if main else [])
        seeded = {value for value, _ in seeds}
        for value, shape in inputs:
            axis = shown.get(value, [0])[0]
            if value not in seeded and (shape[axis] in first or isinstance(shape[axis], dims.Sym)):
                seeds.append((value, axis))
        found = self._links.spread_with_size(seeds)
        # Merging a fixed batch with another axis breaks the links, so come from the far end too.
        ends = [
            v for v in self._graph.outputs if v not in found and (shape_of(v) or [0])[0] in first
        ]
        return (
            self._links.spread_with_size([(value, 0) for value in ends]) | found if ends else found
        )

    def _attended_axes(self) -> dict[ir.Value, list[int]]:
        """The axes that are linked to the keys of an attention which has samples or heads."""
        nodes = attention.attended_values(self._graph, self._kinds)
        maps = [
            (n.outputs[0], shape_of(n.outputs[0]) or ()) for n in nodes if n.op_type == "Softmax"
        ]
        return self._links.spread((v, len(s) - 1) for v, s in maps if len(s) > 2 and s[-1] != 1)

    def _recurrent_batches(self) -> Iterator[Axis]:
        for node in self._nodes:
            if node.op_type in operators.RECURRENT and node.inputs[0] is not None:
                yield node.inputs[0], 0 if attribute(node, "layout", 0) else 1

    @functools.cached_property
    def _channel(self) -> dict[ir.Value, list[int]]:
        return self._links.spread(
            axis for node in self._nodes for axis in self._channel_seeds(node)
        )

    def _channel_seeds(self, node: ir.Node) -> Iterator[Axis]:
        """The axes of a node's first input and output that its operator treats as channels."""
        inputs, op = operators.operands(node), operators.float_equivalent(node.op_type)
        ends = [*node.outputs[:1], *inputs[:1]]
        weighted = any(self._kinds[value] is Kind.CONSTANT for value in inputs[1:])
        axis = None
        if op in operators.SPATIAL:
            axis = -1 if operators.is_channels_last(node) else 1
        elif (op == "MatMul" and weighted) or op == "Attention" or op in operators.RECURRENT:
            axis = -1
        elif op in operators.LAYER_NORMS or op in operators.FUSED_EMBEDDINGS:
            last = attribute(node, "axis", -1) in (-1, (rank_of(ends[0]) or 0) - 1)
            axis = -1 if last else None
        elif op == "Gather" and self._kinds[inputs[0]] is Kind.CONSTANT and rank_of(inputs[0]) == 2:
            axis, ends = -1, ends[:1]
        for value in ends:
            rank = rank_of(value)
            if axis is not None and rank is not None and rank > 1:
                yield value, axis % rank
