"""Finds the gradients at modules' inputs and outputs, by listening to autograd's own nodes.

PyTorch's backward hooks add nodes to the graph. Those refuse in-place layers, and change the order
in which gradients are summed. Here the graph stays as it is. Autograd numbers its nodes as they are
made, so the nodes of a call are a range of numbers. What a call sends back to an input is the sum
of what its nodes send there, and the gradient of an output is what later nodes send to it.
"""

from __future__ import annotations

import enum
import functools
import operator
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import get_gradient_edge

from graphtap.formats.frameworks.internals import internal
from graphtap.recording.probing.reducing import TensorReduction
from graphtap.recording.probing.values import base_of

next_node_number = internal("torch.autograd._get_sequence_nr")
_number = operator.methodcaller("_sequence_nr")
# It is -1 outside a backward pass.
backward_pass_id = internal("torch._C._current_graph_task_id")
# The number of every node that accumulates a leaf's gradient.
_LEAF = 2**64 - 1
# Autograd records a write to a view as this node, on the view's base.
_WRITE_TO_VIEW = "torch::autograd::CopySlices"

# A node, and which of its forward results is meant.
_Edge: TypeAlias = tuple[Any, int]


class _View(NamedTuple):
    """Where a view lies in its base."""

    base_shape: tuple[int, ...]
    base_stride: tuple[int, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def of(self, whole: Any) -> Any:
        laid_out = whole.new_empty_strided(self.base_shape, self.base_stride).copy_(whole)
        return laid_out.as_strided(self.shape, self.stride, self.offset)


class _Term(NamedTuple):
    """One term of a gradient: what a node sends along an edge, or else the total that it gets."""

    node: Any
    slot: int
    sent: bool = True
    negated: bool = False
    view: _View | None = None


class GraphPosition:
    """Where a tensor is in autograd's graph, before any later write moves it."""

    __slots__ = ("_owners", "base", "edge", "size", "view")

    def __init__(self, tensor: Any) -> None:
        self._owners: list[Any] = []
        self.edge = self.base = self._edge_of(tensor)
        self.size, base = tensor.numel(), base_of(tensor)
        self.view: _View | None = None
        plain = base is not None and base.dtype == tensor.dtype and not tensor.is_nested
        if plain and base.grad_fn is not None:
            self.base = self._edge_of(base)
            offset = tensor.storage_offset() - base.storage_offset()
            self.view = _View(base.shape, base.stride(), tensor.shape, tensor.stride(), offset)

    def _edge_of(self, tensor: Any) -> _Edge:
        node = tensor.grad_fn
        if node is None or isinstance(node, FunctionCtx):
            # The node of a leaf, or of a custom function, lives only as long as this object does.
            self._owners.append(edge := get_gradient_edge(tensor))
            node = edge.node
        return node, tensor.output_nr


class GradientSum:
    """A gradient, whose terms arrive during the backward pass."""

    __slots__ = ("__weakref__", "_count", "_pass", "_reduced", "_reduction", "_terms")

    def __init__(self, reduction: TensorReduction | None) -> None:
        self._reduction, self._count, self._pass = reduction, 0, -1
        self._terms: list[tuple[Any, bool, _View | None]] = []
        self._reduced: Any = None

    def listen(self, terms: Sequence[_Term]) -> None:
        self._count = len(terms)
        for node, slot, sent, negated, view in terms:
            hook = functools.partial(_on_gradients, weakref.ref(self), slot, negated, view)
            handle = node.register_hook(hook) if sent else node.register_prehook(hook)
            if not sent and _number(node) == _LEAF:
                # A leaf's node can outlive the pass.
                weakref.finalize(self, handle.remove)

    def add(self, gradient: Any, negated: bool, view: _View | None) -> None:
        if self._pass != (current := backward_pass_id()):
            self._pass, self._terms, self._reduced = current, [], None
        self._terms.append((gradient, negated, view))
        if self._reduction and len(self._terms) == self._count:
            self._reduced, self._terms = self.get(), []

    def get(self) -> Any:
        """The gradient, or None if none has arrived."""
        total = None
        for gradient, negated, view in self._terms:
            if gradient is not None:
                term = view.of(gradient) if view else gradient
                term = -term if negated else term
                total = term if total is None else total + term
        if total is None:
            return self._reduced
        if any(negated for _, negated, _ in self._terms) and not total.any():
            # Nothing remains of the total, so no later node used the tensor.
            return None
        return self._reduction(total) if self._reduction else total


def _on_gradients(
    target: weakref.ref[GradientSum],
    slot: int,
    negated: bool,
    view: _View | None,
    gradients: Sequence[Any],
    *_: Any,
) -> None:
    """A hook on a node. Its reference is weak, so a loss that the user keeps holds no gradients."""
    if (found := target()) is not None:
        found.add(gradients[slot], negated, view)


@dataclass(slots=True)
class CallInGraph:
    """The range of node numbers of one call, and its tensors with the sums to fill for them."""

    layer: str
    start: int = 0
    end: int = 0
    inputs: list[tuple[GraphPosition, GradientSum]] = field(default_factory=list)
    outputs: list[tuple[GraphPosition, GradientSum]] = field(default_factory=list)


class Ambiguity(enum.Enum):
    """Where one tensor has two roles, the graph cannot say which of them a consumer used."""

    RETURNED = (
        "These layers return an input unchanged, so their gradients are those of every later use "
        "of that tensor"
    )
    REPEATED = (
        "These layers take or return one tensor several times, and each place has the sum of "
        "those places' gradients"
    )


def listen(
    calls: Sequence[CallInGraph], start: int, leaving: Iterable[Any]
) -> dict[str, Ambiguity]:
    """Attach the sums of a finished pass to its graph, whose first node has the number `start`.

    `leaving` are the tensors that the caller can go on to use. Returns the ambiguous layers.
    """
    exits = [GraphPosition(tensor) for tensor in leaving if tensor.requires_grad]
    inner = [position for call in calls for position, _ in (*call.inputs, *call.outputs)]
    graph, unsure = _PassGraph([*exits, *inner], start, exits), {}
    for call in calls:
        for side in (call.inputs, call.outputs):
            if len(side) > 1 and len({position.edge for position, _ in side}) < len(side):
                unsure[call.layer] = Ambiguity.REPEATED
        outputs = [(position, graph.arriving(position, call)) for position, _ in call.outputs]
        for (_, gradient), (_, terms) in zip(call.outputs, outputs, strict=True):
            gradient.listen(terms)
        for position, gradient in call.inputs:
            terms = graph.sent_to(position, call.start, call.end)
            for output, arriving in outputs:
                if output.edge == position.edge:
                    terms += arriving
                    if graph.is_shared_later(output, call):
                        unsure[call.layer] = Ambiguity.RETURNED
                elif output.view and (output.base, output.size) == (position.base, position.size):
                    # A later write to a view of the input passes this call's nodes by.
                    terms += graph.writes_to(position, call.end, _LEAF)
            gradient.listen(list(dict.fromkeys(terms)))
    return unsure


class _PassGraph:
    """The nodes of one pass, by the edges that they send gradients along."""

    def __init__(
        self, ends: Sequence[GraphPosition], start: int, exits: Sequence[GraphPosition]
    ) -> None:
        self._start, self._exits = start, {position.edge for position in exits}
        self._consumers: dict[_Edge, list[tuple[int, Any, int]]] = defaultdict(list)
        pending = list(dict.fromkeys(position.edge[0] for position in ends))
        seen = {None, *pending}
        for node in pending:
            if start <= (number := _number(node)) < _LEAF:
                for slot, edge in enumerate(node.next_functions):
                    self._consumers[edge].append((number, node, slot))
                    if edge[0] not in seen:
                        seen.add(edge[0])
                        pending.append(edge[0])

    def _uses(self, edge: _Edge, start: int, end: int) -> list[_Term]:
        return [_Term(node, slot) for n, node, slot in self._consumers[edge] if start <= n < end]

    def writes_to(self, position: GraphPosition, start: int, end: int) -> list[_Term]:
        """The terms from the nodes in a range that write to a view of the tensor's memory."""
        uses = self._uses(position.base, start, end)
        return [t._replace(view=position.view) for t in uses if t.node.name() == _WRITE_TO_VIEW]

    def sent_to(self, position: GraphPosition, start: int, end: int) -> list[_Term]:
        """The terms that the nodes in a range send to a tensor."""
        writes = self.writes_to(position, start, end) if position.view else []
        return self._uses(position.edge, start, end) + writes

    def arriving(self, output: GraphPosition, call: CallInGraph) -> list[_Term]:
        """The terms that an output gets from what comes after its call."""
        edge = output.edge
        earlier = self._uses(edge, 0, call.end)
        whole = not earlier and self._start <= _number(edge[0]) < _LEAF
        if whole and output.view is None:
            return [_Term(*edge, False)]
        later = self.sent_to(output, call.end, _LEAF)
        if later and not whole and edge not in self._exits:
            return later
        if whole and edge in self._exits and self._is_only_view(output):
            # The caller may write to the view, and only its base would then get a gradient.
            return [_Term(*output.base, sent=False, view=output.view)]
        # Consumers outside the pass are not known, so theirs is what remains of the total.
        rest = [term._replace(negated=True) for term in earlier]
        return [_Term(*edge, sent=False), *rest, *(term for term in later if term.view)]

    def _is_only_view(self, position: GraphPosition) -> bool:
        view, base = position.view, position.base
        return (
            view is not None
            and position.size == torch.Size(view.base_shape).numel()
            and base not in self._exits
            and self._start <= _number(base[0])
            and [node for _, node, _ in self._consumers[base]] == [position.edge[0]]
        )

    def is_shared_later(self, output: GraphPosition, call: CallInGraph) -> bool:
        later = self.sent_to(output, call.end, _LEAF)
        return len(later) + (output.edge in self._exits) > 1
