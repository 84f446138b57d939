"""Takes out of a training symbol what only labels can compute."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from graphtap.errors import listing
from graphtap.formats.mxnet.attributes import Attributes
from graphtap.formats.mxnet.catalogue import LOSSES, OUTPUT_LAYERS
from graphtap.formats.mxnet.symbol import Node, Symbol
from graphtap.graph.facts import Array

_LABEL = re.compile(r"(^|_)labels?(\d*$|_)", re.IGNORECASE)
_SCORING = (*LOSSES, "CTCLoss", "softmax_cross_entropy")


def without_labels(symbol: Symbol, inputs: Collection[str], given: Collection[str]) -> Symbol:
    """The symbol without its label inputs and what they feed. Labels that are `given` stay.

    `inputs` are the variables that are not weights.
    """
    nodes = [
        _unlabelled(symbol, node)
        if node.op in OUTPUT_LAYERS and not set(node.inputs[1:]) <= set(given)
        else node
        for node in symbol.nodes
    ]
    needed = symbol.only(nodes, symbol.heads).upstream(symbol.heads)
    symbol = symbol.only((n for n in nodes if not needed.isdisjoint(n.outputs)), symbol.heads)
    inputs = [name for name in symbol.variables if name in inputs]
    labels = [name for name in _labels(symbol, inputs) if name not in given]
    lost = symbol.downstream(labels)
    data = symbol.downstream(name for name in inputs if name not in labels) - lost
    kept = [head for head in symbol.heads if head not in lost]
    # What a loss was to score takes its place, unless another head shows it already.
    shown = symbol.upstream(kept).union(inputs)
    scored = [
        name
        for node in symbol.nodes
        if not lost.isdisjoint(node.outputs)
        for name in node.inputs
        if name in data and name not in shown
    ]
    if not labels or not kept + scored:
        return symbol
    note = (
        f"Left out, since no value was given for {listing(labels, 3)}: "
        f"{listing([head for head in symbol.heads if head in lost], 3)}."
    )
    symbol = symbol.only((n for n in symbol.nodes if lost.isdisjoint(n.outputs)), kept + scored)
    return replace(symbol, notes=(*symbol.notes, note))


def without_saved_batch(symbol: Symbol, arrays: Mapping[str, Array]) -> tuple[Symbol, set[str]]:
    """The symbol, and the names of any inputs that a training script saved among the weights.

    Such a saved batch serves only as a hint at the input's shape.
    """
    saved = {
        name
        for name in symbol.variables
        if name in arrays and (name == "data" or re.search(r"(^|_)label$", name))
    }
    if "data" not in saved:
        return symbol, saved
    hint = Attributes(symbol.variables["data"].texts | {"__shape__": str(arrays["data"].shape)})
    return replace(symbol, variables=symbol.variables | {"data": hint}), saved


def _unlabelled(symbol: Symbol, node: Node) -> Node:
    label = node.inputs[1] if node.inputs[1] in symbol.variables else None
    return replace(node, inputs=node.inputs[:1], label=label)


def _labels(symbol: Symbol, inputs: list[str]) -> list[str]:
    """The inputs that are called labels, or that reach the heads only through losses."""
    predicting = symbol.only((n for n in symbol.nodes if n.op not in _SCORING), symbol.heads)
    visible = predicting.upstream(symbol.heads)
    main = [name for name in inputs if "data" in name.lower() and not _LABEL.search(name)]
    main = main or [name for name in inputs if not _LABEL.search(name)][:1] or inputs[:1]
    return [n for n in inputs if n not in main and (_LABEL.search(n) or n not in visible)]
