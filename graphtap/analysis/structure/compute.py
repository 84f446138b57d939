"""Multiply-accumulates, from shapes alone.

Products of matrices count: convolutions, dense and recurrent layers, and attention. Biases,
activations and normalisations do not, as in PyTorch's FLOP counter, whose figures are twice these.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from graphtap.formats.source import Source
from graphtap.graph import facts, operators, topology
from graphtap.graph.builder import origin_of
from graphtap.graph.facts import attribute
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.footprint import runs_out
from graphtap.inputs.dry_run import DryRun, taken_branch
from graphtap.inputs.sizes import chosen_sizes
from graphtap.inputs.synthetic import dry_run, usual_run

Sizes: TypeAlias = tuple[int | None, ...]


class Count(NamedTuple):
    """A number, which is a lower bound unless it is `exact`."""

    value: int
    exact: bool = True


def usual_sizes(source: Source, given: Mapping[str, int] | None = None) -> dict[str, int]:
    """A size for each dynamic dimension: those `given`, and else those of synthetic inputs."""
    return usual_run(source, chosen_sizes(source, given or {})).sizes


def size_at(dim: dims.Dim, sizes: Mapping[str, int]) -> int | None:
    """The value of a dimension at `sizes`. None if only a run can tell."""
    return max(dims.evaluate(dim, sizes), 0) if dims.symbols(dim) <= sizes.keys() else None


def shape_at(value: ir.Value, sizes: Mapping[str, int]) -> Sizes | None:
    shape = facts.shape_of(value)
    return None if shape is None else tuple(size_at(dim, sizes) for dim in shape)


class Tally:
    """Some measure of each node, added up over one run with the dynamic dimensions at `sizes`.

    A node in a loop counts once for each trip.
    """

    def __init__(
        self, graph: ir.Graph, sizes: Mapping[str, int], measure: Callable[[ir.Node], dims.Dim]
    ) -> None:
        self.sizes = dict(sizes)
        self._owners = topology.owners(graph)
        self._parts: dict[str, dict[ir.Node, int | None]] = defaultdict(dict)
        for node in topology.all_nodes(graph):
            try:
                trips = self._trips(topology.graph_of(node))
                count = size_at(trips and measure(node) * trips, sizes)
            except (LookupError, TypeError):
                # A rank or an attribute is missing.
                count = None
            if count != 0:
                self._parts[origin_of(node)][node] = count

    def total(self, nodes: Iterable[str] | None = None) -> Count:
        """The sum over some of the author's nodes, or all.

        Of an If whose condition depends on the data, the costlier branch counts.
        """
        within: dict[ir.Graph, int] = defaultdict(int)
        exact = True
        for name in self._parts if nodes is None else nodes:
            for node, count in self._parts.get(name, {}).items():
                within[topology.graph_of(node)] += count or 0
                exact = exact and count is not None
        # Inner graphs come before the graphs around them.
        for owner in dict.fromkeys(self._owners.values()):
            inner = max(within.pop(graph, 0) for graph in topology.subgraphs(owner))
            within[topology.graph_of(owner)] += inner
        return Count(sum(within.values()), exact)

    def of_node(self, node: ir.Node) -> int:
        """The count of one node of the graph, with the nodes that are nested in it."""
        inner = (x for graph in topology.subgraphs(node) for x in topology.all_nodes(graph))
        counts = ((x, self._parts.get(origin_of(x), {})) for x in (node, *inner))
        return sum(count or 0 for x, own in counts for y, count in own.items() if y.name == x.name)

    def _trips(self, graph: ir.Graph) -> dims.Dim:
        owner = self._owners.get(graph)
        if owner is None:
            return 1
        if taken_branch(owner) not in (None, graph):
            return 0
        return _iterations(owner) * self._trips(topology.graph_of(owner))


class Compute(Tally):
    """The multiply-accumulates of one run; by default, at the `usual_sizes`."""

    def __init__(self, source: Source, sizes: Mapping[str, int] | DryRun | None = None) -> None:
        if not isinstance(sizes, DryRun):
            sizes = usual_run(source, {}) if sizes is None else dry_run(source, sizes)
        self._kinds = kinds(sizes.graph)
        super().__init__(sizes.graph, sizes.sizes, self._products)

    def _products(self, node: ir.Node) -> dims.Dim:
        # A product of constants is computed once, when the model is loaded.
        if all(self._kinds[value] is Kind.CONSTANT for value in node.outputs):
            return 0
        if node.op_type in _RULES:
            return _RULES[node.op_type](node)
        return dims.unknown() if _is_unknown_layer(node) else 0


def activation_memory(source: Source, run: DryRun) -> Tally:
    """The bytes of the data that each node makes, without constants and shape arithmetic."""
    graph = sized_graph(source, run)
    kind_of = source.outline.kinds if graph is source.model.graph else kinds(graph)

    def made(node: ir.Node) -> dims.Dim:
        total: dims.Dim = 0
        for value in topology.outputs_of(node):
            if kind_of[value] is Kind.DATA:
                if value.dtype is None or not facts.is_tensor(value):
                    return dims.unknown()
                total += dims.product([value.dtype.numpy().itemsize, *_shape(value)])
        return total

    return Tally(graph, run.sizes, made)


def sized_graph(source: Source, run: DryRun) -> ir.Graph:
    """The author's graph, with all that a dry run knows of its shapes if it is an ONNX graph."""
    return run.graph if source.native is None else source.model.graph


def _iterations(node: ir.Node) -> dims.Dim:
    if node.op_type == "If":
        return 1
    if node.op_type == "Scan":
        first = len(node.inputs) - attribute(node, "num_scan_inputs")
        return _input(node, first)[int(attribute(node, "scan_input_axes", [0])[0])]
    limit = facts.argument(node, 0) if node.op_type == "Loop" and runs_out(node) else None
    return limit[0] if limit and limit[0] is not None else dims.unknown()


def _is_unknown_layer(node: ir.Node) -> bool:
    """Whether a non-standard operator has a weight matrix, and so surely multiplies."""
    looks_up = any(word in node.op_type for word in ("Embed", "Gather", "uantizeLinear"))
    weights = (v for v in topology.inputs_of(node) if facts.stored_tensor(v) is not None)
    matrices = (v for v in weights if sum(size != 1 for size in facts.shape_of(v) or ()) > 1)
    return bool(node.domain) and not looks_up and next(matrices, None) is not None


def _shape(value: ir.Value | None) -> dims.Shape:
    shape = None if value is None else facts.shape_of(value)
    if shape is None:
        raise LookupError
    return shape


def _input(node: ir.Node, index: int) -> dims.Shape:
    return _shape(node.inputs[index])


def _outputs(node: ir.Node) -> dims.Dim:
    return dims.product(_shape(node.outputs[0]))


def _conv(node: ir.Node) -> dims.Dim:
    kernel = _shape(operators.operand(node, 1))
    return _outputs(node) * dims.product(kernel[1:])


def _conv_transpose(node: ir.Node) -> dims.Dim:
    return dims.product(_input(node, 0)) * dims.product(_input(node, 1)[1:])


def _matmul(node: ir.Node) -> dims.Dim:
    return _outputs(node) * _input(node, 0)[-2 if attribute(node, "transA", 0) else -1]


def _packed_matmul(node: ir.Node) -> dims.Dim:
    return dims.product([*_input(node, 0), attribute(node, "N")])


def _linear_model(node: ir.Node) -> dims.Dim:
    return dims.product([*_input(node, 0)[:-1], len(attribute(node, "coefficients"))])


def _recurrent(node: ir.Node) -> dims.Dim:
    weights = dims.product(_input(node, 1)) + dims.product(_input(node, 2))
    return dims.product(_input(node, 0)[:2]) * weights


def _einsum(node: ir.Node) -> dims.Dim:
    """An Einsum's products, contracted from left to right. A step that sums nothing is free."""
    subscripts, result = operators.einsum_subscripts(node)
    terms, size = [], dict[str, dims.Dim]()
    for index, term in enumerate(subscripts):
        shape = _input(node, index)
        terms.append(operators.einsum_axes(term, len(shape)))
        for letter, dim in zip(terms[-1], shape, strict=False):
            size[letter] = dims.broadcast(size.get(letter, 1), dim)
    kept = {letter for letter in size if not letter.isalpha() or letter in result}
    total: dims.Dim = 0
    held = set(terms[0])
    for index, term in enumerate(terms[1:], 1):
        needed = kept.union(*terms[index + 1 :])
        if summed := (held & set(term)) - needed:
            total += dims.product(size[c] for c in (held | set(term)) & needed | summed)
        held = (held | set(term)) & needed
    return total


def _past(node: ir.Node, index: int) -> dims.Dim:
    return 0 if facts.input_at(node, index) is None else _input(node, index)[-2]


def _attention(node: ir.Node) -> dims.Dim:
    if operators.projects_input(node):
        return _projecting_attention(node)
    keys = _input(node, 1)[-2] + _past(node, 4)
    return (dims.product(_input(node, 0)) + _outputs(node)) * keys


def _projecting_attention(node: ir.Node) -> dims.Dim:
    """The products of ONNX Runtime's Attention, which includes its projections."""
    batch, length, _ = _input(node, 0)
    weight = _input(node, 1)
    third = dims.floor_divide(weight[1], 3)
    query, _, value = attribute(node, "qkv_hidden_sizes") or [third] * 3
    keys = length + _past(node, 8 if node.op_type == "QAttention" else 4)
    return batch * length * (dims.product(weight) + dims.product([query + value, keys]))


def _multi_head_attention(node: ir.Node) -> dims.Dim:
    key = _input(node, 0 if facts.input_at(node, 1) is None else 1)
    past = _past(node, 3 if node.op_type == "GroupQueryAttention" else 6)
    packed = len(_input(node, 0)) != 3 or facts.input_at(node, 1) is None
    queries = _outputs(node) if packed else dims.product(_input(node, 0))
    return (queries + _outputs(node)) * (key[2 if len(key) == 4 else 1] + past)


_Rule: TypeAlias = Callable[[ir.Node], dims.Dim]
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(operators.CONVOLUTIONS, _conv),
    "ConvTranspose": _conv_transpose,
    **dict.fromkeys(operators.MATMULS | operators.GEMMS, _matmul),
    **dict.fromkeys(operators.PACKED_MATMULS, _packed_matmul),
    **dict.fromkeys(operators.LINEAR_MODELS, _linear_model),
    **dict.fromkeys(operators.RECURRENT, _recurrent),
    "Einsum": _einsum,
    **dict.fromkeys(operators.ATTENTION, _multi_head_attention),
    **dict.fromkeys(operators.with_forms("Attention"), _attention),
}
