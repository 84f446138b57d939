"""What a model's input is for, by how the graph uses it: a mask, token ids or categories."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.formats.source import Source
from graphtap.graph import facts, operators
from graphtap.graph.facts import Array
from graphtap.graph.padding.mask import Mask, RealIf

_REARRANGING = operators.PASS_THROUGH | operators.named("Slice Expand Concat")
_LAYERS = operators.CONVOLUTIONS | operators.MATMULS | operators.GEMMS | operators.RECURRENT
# Added to a score, this hides it, and float16 can hold it.
_ADDED_AT_PADDING = -10_000


def mask_in(source: Source, value: ir.Value) -> Mask | None:
    """The mask that an input is, unless it is data in which a special value marks the padding."""
    mask = next((mask for mask in source.axes.padding.masks if mask.value is value), None)
    if mask is None or mask.real_if is RealIf.WITHIN_LENGTH:
        return mask
    is_data = table_rows(value) is not None or any(n.op_type in _LAYERS for n, _ in _uses(value))
    return None if is_data and "mask" not in mask.name.lower() else mask


def mask_entries(mask: Mask, real: Any) -> Array:
    """What a mask holds in its own convention, given which tokens of one sample are real."""
    if mask.real_if is RealIf.WITHIN_LENGTH:
        return np.asarray(np.count_nonzero(real) - int(mask.number))
    if mask.real_if is RealIf.GREATER:
        return np.where(real, 0, _ADDED_AT_PADDING)
    padding = int(mask.padding_entry)
    return np.where(real, int(padding != 1), padding)


def _uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Where an input's elements are used, after any rearranging."""
    pending, seen = [value], {value}
    while pending:
        for node, index in pending.pop().uses():
            yield node, index
            if node.op_type in _REARRANGING and index == 0 and node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                pending.append(node.outputs[0])


def categories(value: ir.Value, columns: Array) -> Iterator[tuple[Array, list[Any]]]:
    """The columns of a table that a one-hot encoder reads, with the only values that it takes."""
    for node in (node for node, index in value.uses() if index == 0):
        op = node.op_type
        if op == "OneHotEncoder":
            if known := facts.attribute(node, "cats_strings") or facts.attribute(
                node, "cats_int64s"
            ):
                yield columns, list(known)
        elif op == "ArrayFeatureExtractor" or (op == "Gather" and facts.attribute(node, "axis")):
            if picked := facts.int_argument(node, 1):
                yield from categories(node.outputs[0], columns.take(picked, mode="wrap"))
        elif op in operators.IDENTITIES | operators.CASTS | operators.RESHAPES:
            yield from categories(node.outputs[0], columns)


def table_rows(value: ir.Value) -> int | None:
    """The rows of the smallest table that an input indexes."""
    rows = []
    for node, index in _uses(value):
        table = None
        if node.op_type in ("Gather", "GatherBlockQuantized", "GatherElements") and index == 1:
            table = node.inputs[0]
        elif node.op_type in operators.FUSED_EMBEDDINGS and index == 0:
            table = node.inputs[2]
        if table is not None and (shape := facts.shape_of(table)):
            rows.append(shape[facts.attribute(node, "axis", 0) % len(shape)])
    return min((n for n in rows if isinstance(n, int) and n > 0), default=None)


def compared_with(value: ir.Value) -> list[int]:
    """The numbers that the model tests an input against, the largest first."""
    others = (node.inputs[1 - index] for node, index in _uses(value) if node.op_type == "Equal")
    constants: list[Array | None] = [facts.constant_of(v) for v in others if v is not None]
    return sorted((int(c.item()) for c in constants if c is not None and c.size == 1), reverse=True)
