"""Recovers the attention maps of a fused operator, which does not output them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphtap.graph import facts, operators, topology
from graphtap.graph.attention import Attention
from graphtap.graph.facts import Array
from graphtap.graph.subgraph import GIVEN, excerpt
from graphtap.model import Model

_MOST_KEYS = 2048
_PAST_VALUES = {"Attention": 5, "MultiHeadAttention": 7, "GroupQueryAttention": 4}


def attention_weights(
    model: Model, attention: Attention, inputs: Mapping[str, Any], known: Mapping[str, Any]
) -> Array | None:
    """The maps as samples × heads × queries × keys, if the operator takes values as an input.

    The output is the map times the values, so values that are rows of the identity give the map
    itself, with whatever masks, scales and rotations the operator applies.
    """
    node, heads = attention.node, attention.heads
    names = [topology.name_of(value) if value else "" for value in node.inputs]
    if node.op_type not in _PAST_VALUES or operators.projects_input(node):
        return None
    past = facts.input_at(node, _PAST_VALUES[node.op_type])
    # GroupQueryAttention can take queries, keys and values side by side in its first input.
    is_packed = node.op_type == "GroupQueryAttention" and not names[2]
    holder = names[0] if is_packed else names[2] if len(names) > 2 else ""
    if names.count(holder) > 1 or holder not in known or not heads:
        return None
    values, out = known[holder], topology.name_of(node.outputs[0])
    if past is not None and np.size(known.get(past.name or "", 1)):
        return None
    if values.ndim == 4:
        batch, groups, keys, width = values.shape
    else:
        groups = facts.attribute(node, "kv_num_heads") or heads
        batch, keys = values.shape[:2]
        width = values.shape[2] // (heads + 2 * groups if is_packed else groups)
    if not 0 < keys <= _MOST_KEYS:
        return None
    # The node is compiled alone, which spares a deep model a compilation for each layer.
    source, arrays = model.source, {**known, **inputs}
    given = {source.values[name] for name in arrays if name in source.values}
    alone = source.with_graph(excerpt(source.standard, node.outputs[:1], given))
    tap = Model(alone, model.runtime).tap([])
    feeds = {name: arrays[name.removeprefix(GIVEN)] for name in tap.inputs}

    def weighed(rows: Array) -> Array:
        x = np.broadcast_to(rows.astype(values.dtype), (batch, groups, keys, width))
        if values.ndim == 3:
            x = x.transpose(0, 2, 1, 3).reshape(batch, keys, -1)
            x = np.concatenate([values[..., : -x.shape[2]], x], -1)
        run = tap(feeds | {GIVEN + holder: np.ascontiguousarray(x)})
        y: Array = run.outputs[out].astype(np.float32)
        return y if y.ndim == 4 else y.reshape(batch, -1, heads, width).transpose(0, 2, 1, 3)

    # A bias may be added to the values.
    bias = weighed(np.zeros((keys, width)))
    parts = [weighed(np.eye(keys, width, -start)) - bias for start in range(0, keys, width)]
    return np.concatenate(parts, -1)[..., :keys]
