"""Computes a body again, from the values that each iteration of a loop was given."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from graphtap.autodiff.algebra import element, is_optional
from graphtap.errors import GradientError
from graphtap.graph import facts, operators, topology
from graphtap.graph.builder import ORIGIN, Builder, Tensor, origin_of
from graphtap.graph.copying import Copier
from graphtap.graph.facts import attribute
from graphtap.graph.shapes import dims


def as_optional_like(x: Tensor, like: ir.Value) -> Tensor:
    """`x` as an optional if `like` is one. A loop may give a plain value to such a body input."""
    return x.op("Optional") if is_optional(x.b[like]) and not is_optional(x) else x


def recompute(
    b: Builder, body: ir.Graph, arguments: Sequence[Tensor]
) -> tuple[list[ir.Node], Copier]:
    """Add a copy of the nodes of `body`, applied to `arguments`."""
    for node in topology.all_nodes(body):
        node.meta[ORIGIN] = origin_of(node)
        if operators.is_random(node) and any(map(_contents_used, node.outputs)):
            raise GradientError(
                f"{node.op_type} node {origin_of(node)!r} draws random numbers inside a branch or "
                "loop, which the backward pass computes again, and it would draw others. Fix its "
                f"result with `patch={{{node.outputs[0].name!r}: ...}}`, or export the model with "
                "the noise as an input."
            )
    given: Iterable[ir.Value | None] = (x.value for x in arguments)
    copier = Copier(
        lambda name: b.name(f"again/{name}"), dict(zip(body.inputs, given, strict=True))
    )
    nodes = [copier.node(node) for node in body]
    b.graph.extend(nodes)
    return nodes, copier


def _contents_used(value: ir.Value) -> bool:
    return value.is_graph_output() or any(node.op_type != "Shape" for node in value.consumers())


class Tape:
    """Gives back the arguments that each iteration of a forward Loop had.

    Tensors of one shape are stacked by the loop itself. Those that change shape are kept in
    sequences by a second run of it. ONNX cannot nest sequences, so a sequence or an optional is
    found by running the loop up to the iteration. Whatever no gradient reads is pruned.
    """

    def __init__(self, b: Builder, loop: ir.Node) -> None:
        self.b, self._body = b, attribute(loop, "body")
        inputs = list(self._body.inputs)
        given = [b[value] for value in loop.inputs[2:] if value is not None]
        self._initial = [
            as_optional_like(x, like) for x, like in zip(given, inputs[2:], strict=True)
        ]
        same_shape = inputs[:2] + [
            value
            for value, first in zip(inputs[2:], given, strict=True)
            if facts.is_tensor(value) and first.dims is not None and b[value].dims == first.dims
        ]
        self._stacks = {value: self._stack(loop, value) for value in same_shape}
        self.trips = self._stacks[inputs[0]].shape.op("Gather", 0)
        ragged = [value for value in inputs if facts.is_tensor(value) and value not in same_shape]
        self._lists = dict(zip(ragged, self._record(ragged), strict=True))

    def arguments(self, i: Tensor) -> list[Tensor]:
        """The inputs that the body had in iteration `i`."""
        arguments, replayed = [], None
        for k, value in enumerate(self._body.inputs):
            if value in self._stacks:
                x = self._stacks[value].op("Gather", i)
            elif value in self._lists:
                x = element(self._lists[value], i)
            else:
                replayed = replayed or self.b.loop(i, self._initial, self._iterate, reshapes=True)
                x = replayed[k - 2]
            facts.copy_facts(value, x.value)
            arguments.append(x)
        return arguments

    def _stack(self, loop: ir.Node, value: ir.Value) -> Tensor:
        with self.b.inside(self._body):
            self.b.output(self.b[value])
        loop.resize_outputs(len(loop.outputs) + 1)
        stack, shape = loop.outputs[-1], facts.shape_of(value)
        stack.name, stack.type = self.b.name("graphtap/tape"), value.type
        facts.set_facts(stack, None if shape is None else (dims.unknown(), *shape))
        return self.b[stack]

    def _iterate(self, i: Tensor, *carried: Tensor) -> list[Tensor]:
        inputs, results = self._body.inputs, self._body.outputs[1 : 1 + len(carried)]
        counters = [self._stacks[value].op("Gather", i) for value in inputs[:2]]
        _, copier = recompute(self.b, self._body, [*counters, *carried])
        pairs = zip(results, inputs[2:], strict=True)
        return [as_optional_like(self.b[copier[y] or y], like) for y, like in pairs]

    def _record(self, values: Sequence[ir.Value]) -> list[Tensor]:
        count = len(self._initial)
        places = [list(self._body.inputs).index(value) - 2 for value in values]

        def step(i: Tensor, *state: Tensor) -> list[Tensor]:
            pairs = zip(state[count:], places, strict=True)
            longer = [so_far.op("SequenceInsert", state[k]) for so_far, k in pairs]
            return [*self._iterate(i, *state[:count]), *longer]

        if not values:
            return []
        empty = [self.b.op("SequenceEmpty", dtype=value.dtype) for value in values]
        return self.b.loop(self.trips, [*self._initial, *empty], step, reshapes=True)[count:]
