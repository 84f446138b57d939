"""Makes one model from another: a part of it, or the same with a new head or new weights."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

from graphtap.errors import InputError, listing
from graphtap.formats.description import KEY, Description
from graphtap.formats.mxnet import editing
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.graph.layers.selection import Patterns, as_patterns, tensor_index
from graphtap.graph.names import Namer
from graphtap.graph.rewrites.cut import cut as cut_graph
from graphtap.graph.rewrites.head import add_head, fresh_weights
from graphtap.graph.rewrites.weights import merged_weights, replace_weights, separate_weights
from graphtap.graph.subgraph import made_from, nodes_behind
from graphtap.graph.topology import name_of


def cut(
    source: Source, to: Patterns, start: Patterns | None = None, head: int | None = None
) -> Source:
    """The part that computes what leaves `to`, from the inputs or from what leaves `start`."""
    ends = _tensors(source, to)
    starts = [] if start is None else _tensors(source, start)
    _check_ends(source, ends, starts)
    if head is not None:
        if isinstance(head, bool) or not hasattr(head, "__index__") or head < 1:
            raise InputError(f"head is the number of the new layer's outputs, not {head!r}.")
        last = _last(source, ends, to)
        return with_head(cut(source, last, starts) if starts else source, last, head)
    if source.native is not None:
        editor = editing.SymbolEditor(source)
        editor.cut(ends, starts)
        return editor.read()
    model = source.standard.clone()
    cut_graph(model.graph, ends, starts)
    return source.with_graph(model)


def with_head(source: Source, tensor: str, outputs: int, seed: int = 0) -> Source:
    """The model up to `tensor`, then its mean over positions, then a fresh linear layer."""
    weights = fresh_weights(operator.index(outputs), _width(source, tensor), seed)
    behind = {name_of(node) for node in nodes_behind(source.outline.values[tensor])}
    taken = [p for p, layer in source.outline.layers.items() if not behind.isdisjoint(layer.nodes)]
    layer = Namer([*taken, *behind])("head").replace("_", "")
    if source.native is not None:
        editor = editing.SymbolEditor(source)
        editor.cut([tensor])
        editor.add_head(tensor, layer, *weights)
        return editor.read()
    model = source.standard.clone()
    # The attention mask is kept until the mean has had its chance to read it.
    inputs = list(model.graph.inputs)
    cut_graph(model.graph, [tensor])
    model.graph.inputs[:] = inputs
    add_head(model, tensor, layer, *weights, source.axes.padding.masks_of(source.values[tensor]))
    return source.with_graph(model)


def with_weights(source: Source, arrays: Mapping[str, Array]) -> Source:
    """The model with other contents, and perhaps other sizes, for weights given by tensor name."""
    if source.native is not None:
        editor = editing.SymbolEditor(source)
        editor.replace_weights(arrays)
        return editor.read()
    model = source.standard.clone()
    replace_weights(model.graph, arrays)
    return source.with_graph(model)


def with_description(source: Source, description: Description) -> Source:
    """The same model, which says this of its classes and preprocessing."""
    if source.native is not None:
        editor = editing.SymbolEditor(source)
        editor.description = description.to_json()
        return editor.read()
    model = source.standard.clone()
    model.metadata_props[KEY] = description.to_json()
    return source.with_graph(model)


def with_separate_weights(source: Source) -> Source:
    """The same model, in which training one layer cannot change another that was merely equal."""
    merged = [] if source.native is not None else merged_weights(source.outline)
    if not merged:
        return source
    model = source.standard.clone()
    separate_weights(model.graph, merged)
    return source.with_graph(model)


def _tensors(source: Source, patterns: Patterns) -> list[str]:
    outline = source.outline
    names = tensor_index(outline, source.name).find(patterns)
    outer = [name for name in names if outline.values[name][0].graph is outline.graph]
    if not outer:
        raise InputError(
            f"{listing(names, 3)} is inside a branch or loop, where a model cannot be cut. Name "
            "the If or Loop node around it."
            if names
            else "name a layer or tensor to cut at."
        )
    # A wildcard also matches the constants and sizes in a layer.
    return [name for name in outer if outline.tensors[name].kind == "data"] or outer


def _check_ends(source: Source, ends: Sequence[str], starts: Sequence[str]) -> None:
    values = source.outline.values
    inputs, given = set(source.outline.graph.inputs), {values[name][0] for name in starts}
    if same := [name for name in ends if values[name][0] in given | inputs]:
        raise InputError(
            f"{same[0]!r} would be both an input and an output, with nothing between. A cut "
            "starts at what leaves a layer, so start from the layer before."
        )
    read = made_from((values[name][0] for name in ends), given)
    if given and given.isdisjoint(read):
        raise InputError(
            f"{listing(ends, 3)} is not computed from {listing(starts, 3)}. Start from an earlier "
            "layer."
        )
    skipped = inputs & made_from(given - inputs)
    masks = {mask.name for mask in source.axes.padding.masks}
    if skipped and ({value for value in skipped if value.name not in masks} or skipped) <= read:
        raise InputError(
            f"a connection goes round {listing(starts, 3)}, so the part after it would still need "
            f"{listing(sorted(map(name_of, skipped)))}. Start from the end of a whole block, or "
            "from every tensor that crosses there."
        )


def _last(source: Source, ends: Sequence[str], to: Patterns) -> str:
    """The one tensor that a head can read."""
    floats = [source.outline.values[name][0] for name in ends]
    floats = [value for value in floats if facts.is_float(value) and facts.is_tensor(value)]
    if not floats or not made_from(floats[-1:]).issuperset(floats):
        raise InputError(
            f"a head reads one floating-point tensor, and {listing(as_patterns(to))} stands for "
            f"{listing(ends)}. Name one tensor."
        )
    return name_of(floats[-1])


def _width(source: Source, tensor: str) -> int:
    value = source.values[tensor]
    shape = facts.shape_of(value)
    if shape:
        width = 1 if len(shape) == 1 else shape[source.axes.channel_or_usual(value, len(shape))]
        if isinstance(width, int) and width:
            return width
    raise InputError(
        f"the number of channels of {tensor!r} is not known before a run, so a head cannot be "
        "fitted to it. Cut at a convolution or a linear layer near it."
    )
