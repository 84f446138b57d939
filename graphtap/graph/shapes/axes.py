"""Which axis of each tensor holds the samples, the channels and the tokens.

Sizes can coincide, so they decide nothing. Each operator links axes of its inputs and outputs that
mean the same, and a role spreads along the links from where it is certain.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import onnx_ir as ir

from graphtap.graph import topology
from graphtap.graph.facts import attribute, int_argument, rank_of, shape_of
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.shapes import dims, shape_rules
from graphtap.graph.shapes.dims import Dim, Shape
from graphtap.graph.shapes.merged_batch import Axis, Merge, merges
from graphtap.graph.shapes.shape_rules import operators

Link: TypeAlias = tuple[Axis, Axis]

_BROADCASTING = shape_rules.ARITHMETIC | shape_rules.COMPARISONS | {"Where", "Expand"}
_RESHAPING = operators("Reshape Flatten Squeeze Unsqueeze")
_CHANNELS_FIRST = operators(
    "Conv ConvTranspose ConvInteger QLinearConv FusedConv DeformConv BatchNormalization "
    "InstanceNormalization GroupNormalization LRN MaxPool AveragePool LpPool GlobalAveragePool "
    "GlobalMaxPool DepthToSpace SpaceToDepth GridSample RoiAlign"
)
_MATMULS = operators("MatMul MatMulInteger FusedMatMul")
_DENSE = _MATMULS | operators(
    "QLinearMatMul MatMulNBits MatMulIntegerToFloat DynamicQuantizeMatMul"
)
_CHANNELS_LAST = operators(
    "LayerNormalization RMSNormalization SkipLayerNormalization SimplifiedLayerNormalization "
    "SkipSimplifiedLayerNormalization EmbedLayerNormalization"
)
_RECURRENT = operators("LSTM GRU RNN")
_BATCH_NAME = re.compile(r"(?i:batch)|^(N|B|bs)$")
_MASK_NAME = re.compile(r"(^|[_:./])(attention|attn|input)_?mask(:\d+)?$|^mask$", re.IGNORECASE)


def attention_mask(graph: ir.Graph) -> ir.Value | None:
    """The input of samples × tokens that is 0 at padding."""
    named = (value for value in graph.inputs if _MASK_NAME.search(topology.name_of(value)))
    return next((value for value in named if rank_of(value) == 2), None)


class Axes:
    """The roles of axes in a graph whose facts are inferred."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._kinds = kinds(graph)
        self._nodes = list(topology.all_nodes(graph))
        self._links: dict[Axis, list[Axis]] = defaultdict(list)
        for node in self._nodes:
            for a, b in _links(node):
                self._links[a].append(b)
                self._links[b].append(a)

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
        return merges(starts, count, self._links) if isinstance(count, int) and count > 1 else {}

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
        """The axis of features, if an operator near the tensor tells."""
        return next((a for a in self._channel.get(value, ()) if a != self.batch(value)), None)

    def channel_or_usual(self, value: ir.Value, rank: int) -> int:
        """Where nothing tells, the layout is taken as N×T×D, or as N×C×H×W from four axes on."""
        found, batch = self.channel(value), self.batch(value)
        if found is not None:
            return found
        batch = self.merged_batch(value) if batch is None else batch
        free = [axis for axis in range(rank) if axis != (batch or 0)] or [0]
        free = [axis for axis in free if axis not in self.tokens(value)] or free
        return free[-1] if rank <= 3 else free[0]

    def tokens(self, value: ir.Value) -> list[int]:
        """The axes that run along the tokens, in a model with an attention mask."""
        return [axis for axis in self._tokens.get(value, ()) if axis != self.batch(value)]

    @functools.cached_property
    def mask(self) -> ir.Value | None:
        return attention_mask(self._graph)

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
        recurrent = self._spread(self._recurrent_batches())
        # The first input with several axes is the data; the others may be state or settings.
        main = max(inputs, key=lambda item: len(item[1]) > 1, default=None)
        first = [dim for value, axis in seeds for dim in (shape_of(value) or ())[axis : axis + 1]]
        first = first or ([main[1][recurrent.get(main[0], [0])[0]]] if main else [])
        seeded = {value for value, _ in seeds}
        for value, shape in inputs:
            axis = recurrent.get(value, [0])[0]
            if value not in seeded and (shape[axis] in first or isinstance(shape[axis], dims.Sym)):
                seeds.append((value, axis))
        found = self._spread_with_size(seeds)
        # Merging a fixed batch with another axis breaks the links, so come from the far end too.
        ends = [
            v for v in self._graph.outputs if v not in found and (shape_of(v) or [0])[0] in first
        ]
        return self._spread_with_size([(value, 0) for value in ends]) | found if ends else found

    def _recurrent_batches(self) -> Iterator[Axis]:
        for node in self._nodes:
            if node.op_type in _RECURRENT and node.inputs[0] is not None:
                yield node.inputs[0], 0 if attribute(node, "layout", 0) else 1

    @functools.cached_property
    def _tokens(self) -> dict[ir.Value, list[int]]:
        if self.mask is None:
            return {}
        # The mask may meet the tokens only in the attention scores, so start from both.
        shapes = {v: shape for v in self._graph.inputs if len(shape := shape_of(v) or ()) > 1}
        length = shapes.pop(self.mask)[1]
        twins = [value for value, shape in shapes.items() if shape[1] == length]
        if not twins and isinstance(length, dims.Sym):
            twins = [v for v, shape in shapes.items() if isinstance(shape[1], dims.Sym)][:1]
        return self._spread_with_size([(value, 1) for value in (self.mask, *twins)])

    def is_masked(self, value: ir.Value, axis: int) -> bool:
        """Whether a token axis still has the tokens as they came, not a part or a summary."""
        dim = (shape_of(value) or ())[axis]
        if isinstance(dim, int):
            return self.mask is not None and dim == (shape_of(self.mask) or ())[1]
        lengths = [dims.evaluate(dim, {}, n) for n in (7, 10)]
        return dims.shown(dim) is not None and lengths == [7, 10]

    @functools.cached_property
    def _channel(self) -> dict[ir.Value, list[int]]:
        return self._spread(axis for node in self._nodes for axis in self._channel_seeds(node))

    def _channel_seeds(self, node: ir.Node) -> Iterator[Axis]:
        inputs, op = topology.inputs_of(node), node.op_type
        ends = [*node.outputs[:1], *inputs[:1]]
        weighted = any(self._kinds[value] is Kind.CONSTANT for value in inputs[1:])
        axis = None
        if op in _CHANNELS_FIRST:
            axis = 1
        elif (
            (op in _DENSE and weighted)
            or op in _RECURRENT
            or node.op_type == "Attention"
            or (
                op in _CHANNELS_LAST
                and attribute(node, "axis", -1) in (-1, (rank_of(ends[0]) or 0) - 1)
            )
        ):
            axis = -1
        elif op == "Gather" and self._kinds[inputs[0]] is Kind.CONSTANT and rank_of(inputs[0]) == 2:
            axis, ends = -1, ends[:1]
        for value in ends:
            rank = rank_of(value)
            if axis is not None and rank is not None and rank > 1:
                yield value, axis % rank

    def _spread(self, seeds: Iterable[Axis]) -> dict[ir.Value, list[int]]:
        """Each tensor's axes that the seeds reach, the nearest first."""
        queue = deque(dict.fromkeys(seeds))
        seen = set(queue)
        found: dict[ir.Value, list[int]] = defaultdict(list)
        while queue:
            value, axis = at = queue.popleft()
            found[value].append(axis)
            fresh = [other for other in self._links.get(at, ()) if other not in seen]
            seen.update(fresh)
            queue.extend(dict.fromkeys(fresh))
        return dict(found)

    def _spread_with_size(self, seeds: list[Axis]) -> dict[ir.Value, list[int]]:
        """A dynamic size marks its axis wherever it turns up, also where no link leads."""
        sizes = {(shape_of(value) or ())[axis] for value, axis in seeds}
        dynamic = {dim for dim in sizes if isinstance(dim, dims.Sym)}
        marked = [
            (value, axis)
            for value in topology.all_values(self._graph)
            for axis, dim in enumerate(shape_of(value) or ())
            if dim in dynamic
        ]
        found = self._spread(seeds + marked)
        return {
            value: kept
            for value, axes in found.items()
            if (kept := [a for a in axes if _may_be((shape_of(value) or ())[a], sizes)])
        }


def _may_be(dim: Dim, sizes: set[Dim]) -> bool:
    return dim in sizes or (
        isinstance(dim, dims.Sym) and not any(isinstance(s, int) for s in sizes)
    )


def _links(node: ir.Node) -> Iterator[Link]:
    try:
        for (a, i), (b, j) in _candidate_links(node):
            left, right = shape_of(a), shape_of(b)
            if left and right and -len(left) <= i < len(left) and -len(right) <= j < len(right):
                yield (a, i % len(left)), (b, j % len(right))
    except (IndexError, TypeError, ZeroDivisionError):
        # The node is malformed. If it ever runs, the runtime says how.
        return


def _aligned(a: ir.Value, b: ir.Value, axes: Iterable[int] | None = None) -> Iterator[Link]:
    if axes is None:
        axes = range(rank_of(a) or 0) if rank_of(a) == rank_of(b) else ()
    return (((a, axis), (b, axis)) for axis in axes)


def _candidate_links(node: ir.Node) -> Iterator[Link]:
    inputs, op = topology.inputs_of(node), node.op_type
    if topology.subgraphs(node):
        yield from _control_links(node)
        return
    if not inputs or not node.outputs or not (out := shape_of(y := node.outputs[0])):
        return
    x = inputs[0]
    shape = shape_of(x) or ()
    if op in _BROADCASTING:
        for value in inputs[:1] if op == "Expand" else inputs:
            own = shape_of(value) or ()
            yield from _aligned(
                value, y, (a for a in range(-len(own), 0) if own[a] != 1 or out[a] == 1)
            )
    elif op == "Transpose":
        perm = attribute(node, "perm") or range(len(out))[::-1]
        yield from (((x, source), (y, axis)) for axis, source in enumerate(perm))
    elif op in ("Squeeze", "Unsqueeze") or op in shape_rules.REDUCTIONS or op.startswith("Arg"):
        yield from _dropped_axes(node, x, y)
    elif op in _RESHAPING:
        yield from (((x, a), (y, b)) for a, b in _reshaped(shape, out))
    elif op == "Gather":
        axis, count = attribute(node, "axis", 0) % max(len(shape), 1), rank_of(inputs[1]) or 0
        yield from _aligned(x, y, [*range(axis), *range(axis + 1 - len(shape), 0)])
        yield from (((inputs[1], a), (y, axis + a)) for a in range(count))
    elif op in _DENSE or op == "Gemm":
        rows = (x, -1 if attribute(node, "transA", 0) else -2)
        yield from [(rows, (y, -2)), *_aligned(x, y, range(-len(shape), -2))]
        if op in _MATMULS:
            yield from _aligned(inputs[1], y, [*range(-(rank_of(inputs[1]) or 0), -2), -1])
    elif op in _RECURRENT:
        flipped = attribute(node, "layout", 0)
        yield from [((x, 0), (y, 0)), ((x, 1), (y, 1 if flipped else 2))]
        for state in [*node.outputs[1:], *(v for v in node.inputs[5:7] if v is not None)]:
            yield from _aligned(x, state, [0 if flipped else 1])
    elif op == "Einsum":
        yield from _einsum_links(attribute(node, "equation"), inputs, y)
    elif op == "Concat":
        yield from (link for value in inputs for link in _aligned(value, y))
    elif op not in ("Shape", "ConstantOfShape", "NonZero", "GatherND", "Range"):
        for value in node.outputs:
            yield from _aligned(x, value, None if rank_of(value) == len(shape) else [0])


def _dropped_axes(node: ir.Node, x: ir.Value, y: ir.Value) -> Iterator[Link]:
    long, short = (y, x) if node.op_type == "Unsqueeze" else (x, y)
    shape = shape_of(long) or ()
    axes = (
        [attribute(node, "axis", 0)]
        if node.op_type.startswith("Arg")
        else int_argument(node, 1, "axes")
    )
    if not axes:
        axes = [a for a, dim in enumerate(shape) if dim == 1 or node.op_type != "Squeeze"]
    kept = [a for a in range(len(shape)) if a not in {axis % len(shape) for axis in axes}]
    places = kept if rank_of(short) == len(shape) else range(len(kept))
    return (((long, a), (short, b)) for a, b in zip(kept, places, strict=True))


def _reshaped(source: Shape, target: Shape) -> Iterator[tuple[int, int]]:
    """The axes that a reshape leaves whole: of one size, with as much before or after."""
    taken: set[int] = set()
    for a, dim in enumerate(source):
        before, after = dims.product(source[:a]), dims.product(source[a + 1 :])
        for b in range(len(target)):
            placed = before == dims.product(target[:b]) or after == dims.product(target[b + 1 :])
            if b not in taken and target[b] == dim and placed:
                taken.add(b)
                yield a, b
                break
        else:
            ones = [b for b, size in enumerate(target) if size == 1]
            if dim == 1 and source.count(1) == len(ones) == 1:
                yield a, ones[0]


def _einsum_links(equation: str, inputs: list[ir.Value], y: ir.Value) -> Iterator[Link]:
    def letters(term: str, value: ir.Value) -> dict[str, int]:
        hidden = (rank_of(value) or 0) - len(term.replace("...", ""))
        spelled = term.replace("...", "".join(map(chr, range(hidden, 0, -1))))
        return {letter: axis for axis, letter in enumerate(spelled)}

    terms, _, result = equation.replace(" ", "").partition("->")
    out = letters(result, y)
    for term, value in zip(terms.split(","), inputs, strict=False):
        for letter, axis in letters(term, value).items():
            if letter in out:
                yield (value, axis), (y, out[letter])


def _control_links(node: ir.Node) -> Iterator[Link]:
    for body in topology.subgraphs(node):
        skip = 2 if node.op_type == "Loop" else 0
        for given, value in zip(node.inputs[skip:], body.inputs[skip:], strict=False):
            if given is not None:
                yield from _aligned(given, value, range(-(rank_of(value) or 0), 0))
        for made, value in zip(body.outputs[skip // 2 :], node.outputs, strict=False):
            yield from _aligned(made, value, range(-(rank_of(made) or 0), 0))
