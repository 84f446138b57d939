"""Finds a transformer's residual stream from how the graph is wired, whatever its names.

A block starts at a self-attention. The tensor that the attention's result is added to, and that
the attention itself reads, is the stream at that block.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from graphtap.graph import attention, facts, operators, patterns, topology
from graphtap.graph.kinds import Kind
from graphtap.graph.subgraph import nodes_behind

# They add their first two inputs, and normalise the sum, which is their fourth output.
SKIP_NORMS = operators.named("SkipLayerNormalization SkipSimplifiedLayerNormalization")
_SAME_NUMBERS = operators.IDENTITIES | operators.CONVERSIONS
_WRITTEN_OUT_NORM = patterns.LAYER_NORM | patterns.RMS_NORM
_NORM_STEPS = operators.CASTS | operators.named("Sub Mul Div")


@dataclass(frozen=True)
class Sublayer:
    """An attention, the stream that it reads, and the node that adds its result to that stream."""

    attention: ir.Node
    stream: ir.Value
    join: ir.Node
    # Whether the keys and values come from elsewhere, as from an encoder.
    is_cross: bool


class ResidualStream:
    """The attentions of a graph's top level that have a residual connection around them."""

    def __init__(self, graph: ir.Graph, kinds: Mapping[ir.Value, Kind]) -> None:
        self._kinds = kinds
        attended = attention.attended_values(graph, kinds).items()
        found = (self._sublayer(node, values) for node, values in attended if node.graph is graph)
        self.sublayers = [sublayer for sublayer in found if sublayer is not None]

    def stacks(self) -> list[list[ir.Value]]:
        """For each chain of blocks, what enters each block, and then what leaves the last.

        That last tensor is the one after the final normalisation, if there is one.
        """
        blocks = [sublayer for sublayer in self.sublayers if not sublayer.is_cross]
        starts = {block.stream for block in blocks}
        stacks: list[list[ir.Value]] = []
        reached: dict[ir.Value, list[ir.Value]] = {}
        for block in blocks:
            if (stack := reached.pop(block.stream, None)) is None:
                stacks.append(stack := [block.stream])
            stack.append(self._follow(block.join, starts))
            reached[stack[-1]] = stack
        return stacks

    def _sublayer(self, node: ir.Node, values: ir.Value) -> Sublayer | None:
        behind = nodes_behind(node.outputs[:1], contents_only=True)
        read = {value for each in behind for value in topology.inputs_of(each)}
        queue, seen = deque(node.outputs[:1]), {node}
        while queue:
            for reader in (n for n in queue.popleft().consumers() if n not in seen):
                seen.add(reader)
                for term in self._terms(reader):
                    for stream in _copies_before(term):
                        if stream in read or (
                            _is_fused_sum(stream) and stream.producer() in behind
                        ):
                            return Sublayer(node, stream, reader, not _reaches(stream, values))
                # Past the next attention, a sum belongs to another sublayer.
                if reader.op_type not in operators.SHAPE_READERS | operators.ATTENTION | {
                    "Softmax"
                }:
                    queue.extend(reader.outputs)
        return None

    def _terms(self, node: ir.Node) -> list[ir.Value]:
        """The tensors that a node adds, if both are data."""
        if node.op_type != "Add" and node.op_type not in SKIP_NORMS:
            return []
        terms = topology.inputs_of(node)[:2]
        return terms if all(self._kinds[term] is Kind.DATA for term in terms) else []

    def _follow(self, join: ir.Node, starts: set[ir.Value]) -> ir.Value:
        """The stream after a sum: where the next block starts, or else at its end."""
        while True:
            last = join.outputs[0]
            ends = (*_copies_after(sum_of(join)), *self._normalised(join))
            for value in (shaped for end in ends for shaped in _reshapes_after(end)):
                if value in starts:
                    return value
                if (later := next(filter(self._terms, value.consumers()), None)) is not None:
                    join = later
                    break
            else:
                return [last, *self._normalised(join)][-1]

    def _normalised(self, join: ir.Node) -> Iterator[ir.Value]:
        """A sum after each of the normalisations that follow it."""
        value: ir.Value | None = join.outputs[0]
        if join.op_type in SKIP_NORMS:
            yield from _copies_after(value)
        while value is not None and (value := self._norm_of(value)) is not None:
            yield from _copies_after(value)

    def _norm_of(self, given: ir.Value) -> ir.Value | None:
        """The result of a normalisation of a tensor, with its scale and shift."""
        queue = deque((x, 0) for value in _copies_after(given) for x in _reshapes_after(value))
        while queue:
            value, distance = queue.popleft()
            for node, index in value.uses():
                result = node.outputs[0]
                if node.op_type in operators.LAYER_NORMS and not distance and not index:
                    return result
                if node.op_type in _NORM_STEPS and distance < 3:
                    if any(patterns.matches(_WRITTEN_OUT_NORM, result)):
                        return self._with_affine(result)
                    queue.append((result, distance + 1))
        return None

    def _with_affine(self, value: ir.Value) -> ir.Value:
        """A written-out normalisation after its scale and its shift, which are vectors."""
        for op_type in ("Mul", "Add"):
            for node in (n for copy in _copies_after(value) for n in copy.consumers()):
                weights = [x for x in topology.inputs_of(node) if self._kinds[x] is Kind.CONSTANT]
                if (
                    node.op_type == op_type
                    and weights
                    and set(facts.shape_of(weights[0]) or ()) - {1}
                ):
                    value = node.outputs[0]
                    break
        return value


def sum_of(join: ir.Node) -> ir.Value | None:
    """The sum that a node makes. A fused normalisation may keep it inside."""
    if join.op_type not in SKIP_NORMS:
        return join.outputs[0]
    return join.outputs[3] if len(join.outputs) > 3 and join.outputs[3].name else None


def _is_fused_sum(value: ir.Value) -> bool:
    """Whether a tensor is the sum that a fused operator gives beside its normalised form."""
    node = value.producer()
    fused = node is not None and node.op_type in SKIP_NORMS | operators.FUSED_EMBEDDINGS
    return fused and bool(value.index())


def _reaches(stream: ir.Value, values: ir.Value) -> bool:
    behind = nodes_behind([values], contents_only=True)
    if _is_fused_sum(stream):
        return stream.producer() in behind
    return values is stream or not behind.isdisjoint(stream.consumers())


def _copies_before(value: ir.Value) -> Iterator[ir.Value]:
    """A tensor, and those that it is a copy or a conversion of."""
    yield value
    while (node := value.producer()) is not None and node.op_type in _SAME_NUMBERS:
        yield (value := topology.inputs_of(node)[0])


def _copies_after(value: ir.Value | None) -> Iterator[ir.Value]:
    """A tensor, and its copies and conversions that are floating-point."""
    if value is not None:
        yield from filter(facts.is_float, [value])
        for node, index in value.uses():
            if node.op_type in _SAME_NUMBERS - {"DynamicQuantizeLinear"} and not index:
                yield from _copies_after(node.outputs[0])


def _reshapes_after(value: ir.Value) -> Iterator[ir.Value]:
    """A tensor, and the same in other shapes. OPT merges samples and tokens inside each block."""
    yield value
    for node, index in value.uses():
        if node.op_type == "Reshape" and not index:
            yield from _reshapes_after(node.outputs[0])
