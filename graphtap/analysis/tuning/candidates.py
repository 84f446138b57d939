"""The candidates of a ranking: tensors to take features from, and blocks of weights to train."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence

import networkx as nx
import onnx_ir as ir

from graphtap.errors import InputError, NotFoundError, listing
from graphtap.formats.source import Source
from graphtap.graph import facts, operators, topology
from graphtap.graph.layers.outline import ROOT, Layer, Outline
from graphtap.graph.layers.parameters import Parameter
from graphtap.graph.layers.selection import (
    Patterns,
    as_patterns,
    parameter_index,
    tensor_index,
    wildcard,
)
from graphtap.graph.scores import final_softmax
from graphtap.graph.subgraph import made_from, nodes_added, reached_by
from graphtap.graph.topology import name_of
from graphtap.support import memory

_STATISTIC = re.compile(r"(running|moving)_(mean|var|variance)\b")
_QUANTISED = "are quantised. Fine-tune the float model, then quantise it"
_LOOK_UPS = operators.named("Gather")
# A model with more blocks than this has them joined, since each costs a trial.
_MOST_BLOCKS, _JOINED_BLOCKS = 16, 8
# From this many weights on, trials would take several times as long as training them all.
_LARGE_MODEL = 1_000_000
# For a weight, its average, its best value, its gradient and Adam's two moments.
BYTES_PER_WEIGHT = 24


def _is_matrix(weight: Parameter) -> bool:
    return sum(size != 1 for size in weight.tensor.shape.numpy()) > 1


def dominators(outline: Outline) -> list[ir.Value]:
    """The floating-point tensors that all data passes, from the main input to the deepest output.

    Masks and positions go round every layer, so only what the main input reaches counts.
    """
    graph = outline.graph
    readers = {name for weight in outline.parameters.values() for name in weight.readers}

    def weighted(values: Iterable[ir.Value]) -> int:
        return sum(node.name in readers for v in values if (node := v.producer()) is not None)

    reach = {value: reached_by(graph, [value]) for value in graph.inputs}
    main = max(reach, key=lambda value: weighted(reach[value]), default=None)
    ends = [value for value in graph.outputs if main is not None and value in reach[main]]
    if main is None or not ends:
        return []
    edges: nx.DiGraph[ir.Value] = nx.DiGraph()
    edges.add_node(main)
    for node in graph:
        read = [value for value in topology.reads(node) if value in reach[main]]
        edges.add_edges_from(itertools.product(read, reach[main].intersection(node.outputs)))
    above = nx.immediate_dominators(edges, main)
    chain = [max(ends, key=lambda value: weighted(made_from([value])))]
    while chain[-1] is not main:
        chain.append(above[chain[-1]])
    return [value for value in chain[-2::-1] if facts.is_float(value) and facts.is_tensor(value)]


def _layer_of(outline: Outline, value: ir.Value) -> str | None:
    """The layer that a tensor alone leaves: a numbered block, or else the outermost."""
    node = value.producer()
    layers = [outline.layers[frame.path] for frame in (outline.scopes[node] if node else ())]
    layers = [layer for layer in layers if layer.outputs == (value.name,)]
    blocks = [layer for layer in layers if _is_block(layer)]
    # The name of most of the model would not say which layer is meant.
    small = [layer for layer in layers if 2 * len(layer.nodes) <= len(outline.scopes)]
    return next((layer.path for layer in (*blocks[-1:], *small, *layers[-1:])), None)


def _is_block(layer: Layer) -> bool:
    return bool(layer.children) and layer.path[-1].isdigit()


def cut_points(source: Source) -> dict[str, str]:
    """The tensors to take features from, by the name of their layer, in forward order."""
    outline, weights = source.outline, source.outline.parameters.values()
    points = [
        value
        for value in dominators(outline)
        if final_softmax(source.values[name_of(value)]) is None
    ]
    names = {value: layer for value in points if (layer := _layer_of(outline, value))}
    blocks = [outline.layers[path] for path in names.values() if _is_block(outline.layers[path])]
    inside = {child for block in blocks for child in block.children}
    names = {v: n for v, n in names.items() if n not in inside or _is_block(outline.layers[n])}
    names = names if len(names) > 1 else {value: name_of(value) for value in points}

    # How many matrices, and how many weights of any kind, come before each tensor.
    behind, used, matrices = dict[ir.Value, tuple[int, int]](), set[str](), 0
    read_by: dict[str, list[Parameter]] = {}
    for weight in weights:
        for reader in weight.readers:
            read_by.setdefault(reader, []).append(weight)
    for value, (nodes, follows) in zip(names, nodes_added(names), strict=True):
        used, matrices = (used, matrices) if follows else (set(), 0)
        new = {w.path: w for n in nodes for w in read_by.get(name_of(n), ()) if w.path not in used}
        used.update(new)
        matrices += sum(map(_is_matrix, new.values()))
        behind[value] = matrices, len(used)

    def stage(value: ir.Value) -> tuple[int, object]:
        shape, own = facts.shape_of(value), source.values[name_of(value)]
        return behind[value][0], shape and shape[source.axes.channel_or_usual(own, len(shape))]

    # Activations, normalisations and pooling between two matrices give much the same features.
    chosen = []
    for _, group in itertools.groupby(names, stage):
        run = list(group)
        ends = [v for v in run if names[v] in outline.layers and outline.layers[names[v]].children]
        chosen += [*ends[:1], *([] if ends and behind[ends[0]] == behind[run[-1]] else run[-1:])]
    chosen = [value for value in chosen if behind[value][0]] or chosen
    return {names[value]: name_of(value) for value in chosen}


def _layers_matching(outline: Outline, pattern: str) -> list[str]:
    """The layers that match a pattern and are not inside another match."""
    if pattern in outline.layers:
        return [pattern]
    test, found, pending = wildcard(pattern), [], list(outline.layers[ROOT].children[::-1])
    while pending:
        path = pending.pop()
        found += [path] if test(path) else []
        pending += [] if test(path) else outline.layers[path].children[::-1]
    return found


def feature_candidates(source: Source, patterns: Patterns | None) -> dict[str, str]:
    """A tensor for each candidate. A pattern gives one for each layer, or else each tensor."""
    outline, found = source.outline, {}
    if patterns is None:
        found = cut_points(source)
    for pattern in [] if patterns is None else as_patterns(patterns):
        layers = _layers_matching(outline, pattern)
        options = {path: outline.layers[path].outputs for path in layers}
        if not layers:
            options = {name: (name,) for name in tensor_index(outline, source.name).find(pattern)}
        usable = {
            label: pooled[-1]
            for label, names in options.items()
            if (pooled := [name for name in names if _is_feature(outline, name)])
        }
        if not usable:
            raise InputError(
                f"{pattern!r} gives no floating-point data outside a branch or loop, so it has no "
                "features. Name another layer."
            )
        found |= usable
    if not found:
        raise InputError(f"{source.name} has no layer to rank. Name some with `--candidate`.")
    return found


def _is_feature(outline: Outline, name: str) -> bool:
    value = outline.values[name][0]
    plain = facts.is_float(value) and facts.is_tensor(value) and value.graph is outline.graph
    return plain and outline.tensors[name].kind == "data"


class TrainableWeights:
    """The weights that the loss on the tensor `scores` can train, by path. None is any output."""

    def __init__(self, source: Source, scores: str | None) -> None:
        self._source, self._outline = source, source.outline
        self._index = parameter_index(source.outline, source.name)
        read = made_from([source.values[scores]] if scores else source.standard.graph.outputs)
        nested = (g for v in read if (n := v.producer()) for g in topology.subgraphs(n))
        self._read = read.union(*(topology.all_values(graph) for graph in nested))
        reasons = {path: self._why_frozen(p) for path, p in source.outline.parameters.items()}
        self._reasons = {path: why for path, why in reasons.items() if why}
        self.all = {p: w for p, w in source.outline.parameters.items() if p not in self._reasons}
        self.notes: list[str] = []

    def _why_frozen(self, weight: Parameter) -> str | None:
        """Why a weight cannot be trained, or None if it can."""
        value = self._source.values.get(weight.name)
        if value is None or value not in self._read:
            return "do not reach the output"
        if not facts.is_float(value):
            return _QUANTISED
        uses = [(use.node.op_type, use.idx) for use in value.uses()]
        roles = {operators.weight_role(use.node, use.idx) for use in value.uses()}
        if (
            _STATISTIC.search(weight.path)
            or not roles.isdisjoint(("running_mean", "running_var"))
            or all(use in (("Sub", 1), ("Div", 1)) for use in uses)
        ):
            return "are the statistics of a normalisation, which stay frozen"
        return "are masks" if all(op in ("Where", "Equal") for op, _ in uses) else None

    def without_embeddings(self) -> list[str]:
        """The paths of all weights but tables to look up, of which few samples reach few rows."""

        def is_table(weight: Parameter) -> bool:
            uses = self._source.values[weight.name].uses()
            return all(use.node.op_type in _LOOK_UPS and use.idx == 0 for use in uses)

        return [path for path, weight in self.all.items() if not is_table(weight)]

    def find(self, patterns: Patterns) -> list[str]:
        """The paths that match. `a..b` is every weight from the first of a to the last of b."""
        found: set[str] = set()
        for pattern in as_patterns(patterns):
            matched = self._matching(pattern)
            if self.all.keys().isdisjoint(matched):
                raise InputError(
                    f"{pattern!r} has no weights to train: {listing(matched, 3)} "
                    f"{self._reasons[matched[0]]}."
                )
            if fixed := [path for path in matched if self._reasons.get(path) == _QUANTISED]:
                self.notes.append(f"Warning: not trained: {listing(fixed, 2)}, which {_QUANTISED}.")
            found.update(matched)
        if not found:
            raise InputError("name the weights to train, with a pattern or `auto`.")
        return [path for path in self.all if path in found]

    def _matching(self, pattern: str) -> list[str]:
        first, dots, last = pattern.partition("..")
        try:
            return self._index.find(pattern)
        except NotFoundError:
            if first and dots and last:
                paths = list(self._outline.parameters)
                start, end = self._matching(first)[0], self._matching(last)[-1]
                if span := paths[paths.index(start) : paths.index(end) + 1]:
                    return span
                raise InputError(f"{last!r} comes before {first!r}. Swap them.") from None
            if layers := _layers_matching(self._outline, pattern):
                raise InputError(
                    f"{listing(layers, 3)} has no weights to train. These have: "
                    f"{listing(self.blocks(None), 8)}."
                ) from None
            raise

    def _paths_in(self, layer: str) -> list[str]:
        return [path for path in self._outline.layers[layer].parameters if path in self.all]

    def blocks(self, patterns: Patterns | None) -> dict[str, list[str]]:
        """The weights of each candidate. A pattern gives one for each layer, or else is one."""
        if not self.all:
            why = f": they {next(iter(self._reasons.values()))}" if self._reasons else ""
            raise InputError(f"{self._source.name} has no weights to train{why}.")
        names = self._default_blocks() if patterns is None else []
        for pattern in [] if patterns is None else as_patterns(patterns):
            layers = _layers_matching(self._outline, pattern)
            names += [layer for layer in layers if self._paths_in(layer)] or [pattern]
        if not names:
            raise InputError("there are no candidates. Name some, or leave them out.")
        return {name: self.find(name) for name in names}

    def onward(self, first: str, last: str) -> tuple[str, list[str]]:
        """The name and the weights of everything from the block `first` to the block `last`."""
        if first == last:
            return first, self.find(first)
        layers = self._outline.layers
        start = first if first in layers else first.partition("..")[0]
        name = f"{start}..{last if last in layers else last.rpartition('..')[2]}"
        return name, self.find(name)

    def _default_blocks(self) -> list[str]:
        """The outermost layers that each hold no more than half of the weights."""

        def opened(path: str) -> list[str]:
            inner = [
                child for child in self._outline.layers[path].children if self._paths_in(child)
            ]
            if not inner or 2 * len(self._paths_in(path)) <= len(self.all):
                return [path]
            return [block for child in inner for block in opened(child)]

        # A normalisation or activation on its own goes with the layer before it.
        units: list[list[str]] = []
        for path in opened(ROOT):
            light = not any(_is_matrix(self.all[weight]) for weight in self._paths_in(path))
            if light and units and not self._outline.layers[units[-1][0]].children:
                units[-1].append(path)
            else:
                units.append([path])
        if len(units) > _MOST_BLOCKS:
            units = [*_joined(units[:-1], _JOINED_BLOCKS - 1), units[-1]]
        return [unit[0] if len(unit) == 1 else f"{unit[0]}..{unit[-1]}" for unit in units]


def is_trained_whole(source: Source) -> bool:
    """Whether a model has too many weights for trials, and there is room to train them all."""
    weights = TrainableWeights(source, None)
    count = sum(weights.all[path].tensor.size for path in weights.without_embeddings())
    return count >= _LARGE_MODEL and count * BYTES_PER_WEIGHT < memory.available() / 2


def _joined(units: Sequence[list[str]], count: int) -> list[list[str]]:
    edges = [round(len(units) * part / count) for part in range(count + 1)]
    return [[path for unit in units[a:b] for path in unit] for a, b in itertools.pairwise(edges)]
