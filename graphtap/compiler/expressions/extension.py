"""Adds a tap's expressions to a copy of its model, where each is a tensor with a name.

A plan then refers to them as to any other tensor. A patch or a reduction is added beside the tensor
that it is for, and the rewrite puts it in place.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from graphtap.compiler.expressions import calls
from graphtap.compiler.expressions.calls import CallNode, KeepingBuilder
from graphtap.compiler.expressions.functions.operands import shown
from graphtap.compiler.selectors import is_selector, selected
from graphtap.errors import InputError, NotFoundError
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.builder import Tensor
from graphtap.graph.names import Namer
from graphtap.graph.rewrites.upgrade import upgrade
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.dims import Dim
from graphtap.plan import ARGUMENT, EXPRESSION, PATCHED, REDUCED


@dataclass
class Expressions:
    """The expressions of one tap."""

    source: Source
    # What is selected or differentiated, by the name of its tensor.
    computed: dict[str, CallNode] = field(default_factory=dict)
    # By the name of the tensor that each is for, which is their argument.
    patches: dict[str, CallNode] = field(default_factory=dict)
    reductions: dict[str, CallNode] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Every tree that was selected or differentiated, also those that only name a tensor.
        self.given: list[CallNode] = []
        self._names: dict[str, str] = {}
        self._free: Callable[[str], str] | None = None

    @property
    def trees(self) -> list[CallNode]:
        return [*self.computed.values(), *self.patches.values(), *self.reductions.values()]

    def add(self, tree: CallNode, wanted: str | None = None) -> str:
        """The name of the tensor that an expression will be: `wanted` or its formula, if free."""
        self.given.append(tree)
        if tree.function == calls.TENSOR:
            return self._existing(tree.name)
        if tree.key not in self._names:
            self._free = self._free or Namer(self.source.values)
            name = tree.name if tree.function == calls.PLACEHOLDER else None
            self._names[tree.key] = name = name or self._free(wanted or repr(tree))
            self.computed[name] = tree
        return self._names[tree.key]

    def _existing(self, name: str) -> str:
        if name not in self.source.values:
            if is_selector(name):
                selected(self.source, name)
            raise NotFoundError(f"{self.source.name} has no tensor {name!r}.")
        return name

    def name_of(self, tree: CallNode) -> str:
        """The name of an expression's tensor, or its formula if it has none."""
        return tree.name if tree.function == calls.TENSOR else self._names.get(tree.key, repr(tree))

    def extended_source(self) -> Source:
        """The source with the expressions in its standard graph, or itself if there are none."""
        if not self.trees:
            return self.source
        for call in (call for tree in self.trees for call in calls.in_order(tree)):
            if call.function == calls.TENSOR:
                self._existing(call.name)
        model = self.source.standard.clone()
        upgrade(model, max(tree.opset for tree in self.trees))
        writer = _Writer(self.source, model.graph, self.computed)
        shared: dict[str, Tensor] = {}
        for name, tree in self.computed.items():
            with writer.b.naming(f"{EXPRESSION}{name}", f"{EXPRESSION}{name}"):
                writer.name(writer.write(tree, shared), name)
        for prefix, trees in ((PATCHED, self.patches), (REDUCED, self.reductions)):
            for name, tree in trees.items():
                writer.write_beside(name, tree, prefix)
        return self.source.with_expressions(model, list(writer.placeholders))


class _Writer:
    """Writes trees into a graph."""

    def __init__(self, source: Source, graph: ir.Graph, computed: dict[str, CallNode]) -> None:
        self._source, self.b = source, KeepingBuilder(graph)
        self._tensors = topology.values_by_name(graph)
        self.placeholders: dict[str, tuple[CallNode, Tensor]] = {}
        self._computed = computed
        for name in computed:
            self.b.name(name)

    def name(self, x: Tensor, name: str) -> None:
        x.value.name, self._tensors[name] = name, x.value

    def write(
        self, tree: CallNode, known: dict[str, Tensor], argument: Tensor | None = None
    ) -> Tensor:
        """Add the calls of a tree that are not `known`, and return its result."""
        for call in calls.in_order(tree, lambda call: call.key in known):
            if call.function == calls.TENSOR:
                known[call.key] = self.b[self._tensors[call.name]]
            elif call.function == calls.PLACEHOLDER:
                known[call.key] = self._placeholder(call)
            elif call.function != calls.ARGUMENT:
                known[call.key] = calls.add_call(self.b, call, known)
            elif argument is not None:
                known[call.key] = argument
            else:
                raise InputError(f"`{tree}` reads the argument of a function outside of it.")
        return known[tree.key]

    def write_beside(self, name: str, tree: CallNode, prefix: str) -> None:
        """Add a patch or a reduction of the tensor `name`, as the tensor `prefix + name`.

        It shares no node with another expression, so its nodes can be told by their origin.
        """
        b, x, origin = self.b, self.b[self._tensors[name]], f"{EXPRESSION}{prefix}{name}"
        with b.inside(topology.graph_of(x.value)), b.naming(origin, origin):
            argument = b[b.node("Identity", 1, x).outputs[0]]
            self.name(argument, f"{ARGUMENT}{prefix}{name}")
            result = self.write(tree, {}, argument)
            if prefix == PATCHED:
                result = _fitted(result, argument, name)
            self.name(b[b.node("Identity", 1, result).outputs[0]], prefix + name)

    def _placeholder(self, call: CallNode) -> Tensor:
        name, sizes, _ = call.args
        if name not in self.placeholders:
            taken = self._computed.get(name, call).key != call.key
            if name in self._source.values or taken:
                raise InputError(f"the placeholder {name!r} has a tensor's name. Choose another.")
            declared = ir.Shape([self._batch() if size == "batch" else size for size in sizes])
            value = ir.Value(name=name, type=ir.TensorType(call.dtype), shape=declared)
            pairs = zip(declared, call.dims or (), strict=True)
            facts.set_facts(value, tuple(_dim(size, own) for size, own in pairs))
            self.b.root.inputs.append(value)
            self.placeholders[name] = call, self.b[value]
        if self.placeholders[name][0].key != call.key:
            raise InputError(f"two placeholders are called {name!r}, and differ in shape or type.")
        return self.placeholders[name][1]

    def _batch(self) -> int | str | None:
        """The model's own size or name for its batch."""
        for value in self._source.standard.graph.inputs:
            if (axis := self._source.axes.batch(value)) is not None:
                return dims.shown((facts.shape_of(value) or ())[axis])
        return "batch"


def _dim(declared: int | ir.SymbolicDim, own: Dim) -> Dim:
    if isinstance(declared, int):
        return declared
    return own if declared.value is None else dims.symbol(str(declared.value))


def _fitted(patch: Tensor, x: Tensor, name: str) -> Tensor:
    """A patch in the type and the shape of its tensor."""
    if patch.dtype.is_floating_point() and not x.dtype.is_floating_point():
        raise InputError(
            f"the patch of {name!r} is {patch.dtype.numpy()}, and the tensor is {x.dtype.numpy()}."
        )
    if patch.dims is not None and x.dims is not None:
        pairs = zip(patch.dims[::-1], x.dims[::-1], strict=False)
        misfit = any(type(a) is type(b) is int and a not in (1, b) for a, b in pairs)
        if misfit or len(patch.dims) > len(x.dims):
            raise InputError(
                f"the patch of {name!r} has shape {shown(patch.dims)}, but the tensor has "
                f"{shown(x.dims)}."
            )
        if patch.dims == x.dims:
            return patch.cast(x.dtype)
    # The reshape fails in a run where the patch is larger than the tensor.
    return patch.cast(x.dtype).expand(x.shape).reshape(x.shape)
