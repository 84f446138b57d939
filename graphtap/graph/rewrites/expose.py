"""Makes any value an output of the main graph, however deep it lies in branches and loops.

A value in a nested graph is appended to a sequence that passes through every enclosing node. So
are the condition of each If and the trip count of each Loop, and from those `Probe.read` restores
which iteration and branch each record belongs to.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.graph import facts, topology
from graphtap.graph.builder import Builder, Tensor
from graphtap.graph.facts import DataType
from graphtap.graph.shapes import dims

# From this opset, sequences and optionals can pass through If, Loop and Identity.
NESTED_OPSET = 16
# Marks a Loop that visits the iterations of a forward loop last to first, in `Node.meta`.
REVERSED = "reversed"
ABSENT: Any = object()

_NATIVE = {np.dtype(code) for code in "?bBhHiIqQefdFDO"}


def is_native(dtype: DataType) -> bool:
    """Whether NumPy has the type without `ml_dtypes`."""
    return dtype.numpy() in _NATIVE


@dataclass(frozen=True)
class _Enclosure:
    """One enclosing node: an If with the branch taken, or a Loop."""

    control: Probe
    branch: bool | None
    reverse: bool


@dataclass(frozen=True)
class Probe:
    """Says where a value is among the outputs of a run, and reads it from them."""

    output: str
    steps: tuple[_Enclosure, ...] = ()
    # The type that the value had before it was widened for the runtime's Python interface.
    narrow: DataType | None = None
    # Set if a record holds all iterations of the innermost loop: 1 if in order, -1 if reversed.
    stacked: int = 0
    # For a sequence or an optional: how many records each value has, or -1 for none.
    lengths: Probe | None = None
    single: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether the value is the output as it comes."""
        return not (self.steps or self.stacked or self.lengths) and self.narrow is None

    def outputs(self) -> Iterator[str]:
        """The names of all the outputs that `read` needs."""
        yield self.output
        for probe in (*(step.control for step in self.steps), *filter(None, [self.lengths])):
            yield from probe.outputs()

    def read(self, outputs: Mapping[str, Any]) -> Any:
        """The value, or `ABSENT` if it was never computed."""
        if self.is_plain:
            return outputs[self.output]
        controls = [step.control.records(outputs) for step in self.steps]
        return _assemble(list(zip(self.steps, controls, strict=True)), self.records(outputs))

    def records(self, outputs: Mapping[str, Any]) -> Iterator[Any]:
        """The value from each time that its graph ran, in order."""
        raw = outputs[self.output]
        records = iter(raw if self.steps else [raw])
        if self.lengths is not None:
            for length in self.lengths.records(outputs):
                items = [next(records) for _ in range(int(length))]
                yield None if length < 0 else items[0] if self.single else items
            return
        for record in records:
            if self.narrow is not None:
                record = record.astype(self.narrow.numpy())
            if self.stacked:
                record = np.ascontiguousarray(record[:: self.stacked]) if len(record) else ABSENT
            yield record


def _assemble(levels: Sequence[tuple[_Enclosure, Iterator[Any]]], records: Iterator[Any]) -> Any:
    # A closure that called itself would be a cycle, and keep every array until a collection.
    if not levels:
        return next(records)
    (step, controls), *inner = levels
    control = next(controls)
    if step.branch is not None:
        return _assemble(inner, records) if bool(control) == step.branch else ABSENT
    items = [_assemble(inner, records) for _ in control]
    return _stack(items[::-1] if step.reverse else items)


def _stack(items: list[Any]) -> Any:
    if all(item is ABSENT for item in items):
        return ABSENT
    if all(isinstance(item, np.ndarray) and item.shape == items[0].shape for item in items):
        return np.stack(items)
    return [None if item is ABSENT else item for item in items]


@dataclass(eq=False)
class _Recording:
    """A sequence that `append` adds to, each time that `graph` runs."""

    name: str
    dtype: DataType
    graph: ir.Graph
    append: Callable[[Tensor], Tensor]


def can_expose(value: ir.Value, root: ir.Graph, owners: Mapping[ir.Graph, ir.Node]) -> bool:
    """Whether a value can become an output: no nested map can, nor what is in a custom operator."""
    graph = topology.graph_of(value)
    while graph is not root:
        if value.dtype is None or owners[graph].domain != "":
            return False
        graph = topology.graph_of(owners[graph])
    return True


class Exposer:
    """Makes values outputs of the builder's graph, in place. Call `add` for each, then `finish`.

    Nested values must lie in If and Loop nodes only, in a model of at least `NESTED_OPSET`.
    """

    def __init__(self, builder: Builder, kept_names: Container[str]) -> None:
        self.b, self._kept_names = builder, kept_names
        self._owners = topology.owners(builder.root)
        self._recordings: list[_Recording] = []
        self._controls: dict[ir.Node, Probe] = {}
        self._probes: dict[tuple[ir.Value, str | None], Probe] = {}

    def add(self, value: ir.Value, name: str | None = None) -> Probe:
        """Expose `value`. The output is called `name` if that is free, by default as the value."""
        if (value, name) not in self._probes:
            with self.b.inside(topology.graph_of(value)):
                self._probes[value, name] = self._add(self.b[value], name)
        return self._probes[value, name]

    def _add(self, x: Tensor, name: str | None) -> Probe:
        graph, label = self.b.graph, name or topology.name_of(x.value)
        if facts.is_tensor(x.value) and not is_native(x.dtype):
            wide = x.cast(DataType.INT8 if x.dtype.is_integer() else DataType.FLOAT)
            return replace(self._add(wide, name or f"wide:{label}"), narrow=x.dtype)
        if graph is self.b.root:
            if name is not None:
                x = self._named(x, name)
            if not x.value.is_graph_output():
                graph.outputs.append(x.value)
            return Probe(topology.name_of(x.value))
        if not facts.is_tensor(x.value):
            return self._add_container(x, label)
        owner = self._owners[graph]
        # A size that changes between iterations is always an unknown one.
        same_shape = x.dims is not None and None not in map(dims.shown, x.dims)
        # Old runtimes crash when a Loop stacks strings.
        if owner.op_type == "Loop" and same_shape and x.dtype != DataType.STRING:
            stacked = self.add(self._scan_output(owner, x), name or f"all:{label}")
            return replace(stacked, stacked=-1 if owner.meta.get(REVERSED) else 1)
        return self._record(x, label, lambda records: records.op("SequenceInsert", x))

    def _named(self, x: Tensor, name: str) -> Tensor:
        value = x.value
        # The runtime copies at an Identity whose input has other readers, so rename where we may.
        if value.producer() is None or value.is_graph_output() or value.name in self._kept_names:
            node = ir.Node("", "Identity", [value])
            self.b.append(node)
            value = node.outputs[0]
            facts.copy_facts(x.value, value)
        value.name = self.b.name(name)
        return self.b[value]

    def _scan_output(self, loop: ir.Node, x: Tensor) -> ir.Value:
        with self.b.inside(facts.attribute(loop, "body")):
            self.b.output(x)
        loop.resize_outputs(len(loop.outputs) + 1)
        stacked = loop.outputs[-1]
        stacked.name, stacked.type = self.b.name("graphtap/stacked"), x.value.type
        return stacked

    def _add_container(self, x: Tensor, label: str) -> Probe:
        b, kind = self.b, x.value.type
        single = isinstance(kind, ir.OptionalType) and isinstance(kind.elem_type, ir.TensorType)
        if isinstance(kind, ir.OptionalType):
            optional = x

            def present() -> list[Tensor]:
                items = optional.op("OptionalGetElement")
                items = items.op("SequenceConstruct") if single else items
                return [items, items.op("SequenceLength")]

            x, length = b.branch(
                optional.op("OptionalHasElement"),
                present,
                lambda: [b.op("SequenceEmpty", dtype=optional.dtype), b.const(-1)],
            )
        else:
            length = x.op("SequenceLength")

        def append(records: Tensor) -> Tensor:
            def step(i: Tensor, so_far: Tensor) -> list[Tensor]:
                return [so_far.op("SequenceInsert", x.op("SequenceAt", i))]

            return b.loop(x.op("SequenceLength"), [records], step)[0]

        lengths = self._record(
            length, "length", lambda records: records.op("SequenceInsert", length)
        )
        return replace(self._record(x, label, append), lengths=lengths, single=single)

    def _record(self, x: Tensor, label: str, append: Callable[[Tensor], Tensor]) -> Probe:
        graph = self.b.graph
        recording = _Recording(self.b.name(f"all:{label}"), x.dtype, graph, append)
        self._recordings.append(recording)
        return Probe(recording.name, self._steps(graph))

    def _steps(self, graph: ir.Graph) -> tuple[_Enclosure, ...]:
        if graph is self.b.root:
            return ()
        owner = self._owners[graph]
        outer = topology.graph_of(owner)
        if owner not in self._controls:
            is_loop = owner.op_type == "Loop"
            value = self._scan_output(owner, self.b.const(0)) if is_loop else owner.inputs[0]
            assert value is not None
            # One record for each time that the node runs, wherever its condition was made.
            with self.b.inside(outer):
                x = self._named(self.b[value], "graphtap/control")
                facts.set_facts(x.value, None)
                self._controls[owner] = self._add(x, None)
        branch = None if owner.op_type == "Loop" else graph is facts.attribute(owner, "then_branch")
        step = _Enclosure(self._controls[owner], branch, bool(owner.meta.get(REVERSED)))
        return (*self._steps(outer), step)

    def finish(self) -> None:
        """Pass the sequences of nested values out through their enclosing nodes."""
        b, root = self.b, self.b.root
        empty = {}
        for dtype in dict.fromkeys(recording.dtype for recording in self._recordings):
            node = b.node("SequenceEmpty", 1, dtype=dtype)
            root.remove(node)
            root.insert_before(root[0], node)
            empty[dtype] = b[node.outputs[0]]
        filled = self._fill(
            root, {recording: empty[recording.dtype] for recording in self._recordings}
        )
        for recording, records in filled.items():
            records.value.name = recording.name
            root.outputs.append(records.value)

    def _fill(
        self, graph: ir.Graph, records: Mapping[_Recording, Tensor]
    ) -> dict[_Recording, Tensor]:
        """Pass each sequence through `graph`, and return it with the new records."""
        filled = dict(records)
        below: dict[ir.Node, dict[_Recording, Tensor]] = defaultdict(dict)
        with self.b.inside(graph):
            for recording, sequence in records.items():
                if recording.graph is graph:
                    filled[recording] = recording.append(sequence)
                elif (inner := self._child(graph, recording.graph)) is not None:
                    below[self._owners[inner]][recording] = sequence
        for node, passing in below.items():
            through = self._through_loop if node.op_type == "Loop" else self._through_branches
            filled.update(
                zip(passing, map(self.b.__getitem__, through(node, passing)), strict=True)
            )
        return filled

    def _child(self, outer: ir.Graph, graph: ir.Graph) -> ir.Graph | None:
        """The graph directly in `outer` that holds `graph`."""
        while graph in self._owners:
            parent = topology.graph_of(self._owners[graph])
            if parent is outer:
                return graph
            graph = parent
        return None

    def _through_branches(
        self, node: ir.Node, records: Mapping[_Recording, Tensor]
    ) -> list[ir.Value]:
        for branch in topology.subgraphs(node):
            filled = self._fill(branch, records)
            with self.b.inside(branch):
                for sequence in filled.values():
                    self.b.output(sequence)
        node.resize_outputs(len(node.outputs) + len(records))
        return self._describe(node.outputs[-len(records) :], records)

    def _through_loop(self, node: ir.Node, records: Mapping[_Recording, Tensor]) -> list[ir.Value]:
        body, graph = facts.attribute(node, "body"), topology.graph_of(node)
        carried, count = len(body.inputs) - 2, len(records)
        inner = {s: self.b.value("graphtap/records", x.value.type) for s, x in records.items()}
        body.inputs.extend(x.value for x in inner.values())
        filled = self._fill(body, inner)
        for offset, sequence in enumerate(filled.values()):
            body.outputs.insert(1 + carried + offset, sequence.value)
        # Carried outputs come before the stacked ones, and a node's outputs cannot move.
        inputs = [
            *node.inputs,
            *[None] * (2 - len(node.inputs)),
            *(x.value for x in records.values()),
        ]
        wider = ir.Node(
            "", "Loop", inputs, node.attributes.values(), num_outputs=len(body.outputs) - 1
        )
        wider.name, self._owners[body] = node.name, wider
        new = wider.outputs[carried : carried + count]
        kept = [*wider.outputs[:carried], *wider.outputs[carried + count :]]
        for old, value in zip(node.outputs, kept, strict=True):
            value.name = old.name or self.b.name("graphtap/unused")
            facts.copy_facts(old, value)
            old.replace_all_uses_with(value, replace_graph_outputs=True)
        described = self._describe(new, records)
        graph.insert_after(node, wider)
        graph.remove(node, safe=True)
        return described

    def _describe(
        self, new: Sequence[ir.Value], like: Mapping[_Recording, Tensor]
    ) -> list[ir.Value]:
        for value, sequence in zip(new, like.values(), strict=True):
            value.name, value.type = self.b.name("graphtap/records"), sequence.value.type
        return list(new)
