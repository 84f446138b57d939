"""Names the queries and keys of attention maps by the first sample's tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.formats.source import Source
from graphtap.graph import operators
from graphtap.graph.attention import Attention
from graphtap.inputs import text
from graphtap.inputs.decoders import NOT_TOKENS, decoder_of
from graphtap.inputs.input_uses import table_rows
from graphtap.inputs.sample_axis import input_axis

_DECODER_SIDE = re.compile("dec|tgt|target", re.IGNORECASE)
_Labels = tuple[str, ...]


class TokenLabels:
    """The tokens of each input that takes token ids. Without a tokenizer, they are `id 7`."""

    def __init__(self, source: Source, inputs: Mapping[str, Any], tokenizer: Any = None) -> None:
        self._decoder = decoder_of(source)
        self._tokens: dict[str, _Labels] = {}
        self._reached: dict[str, set[ir.Value]] = {}
        for name, ids in inputs.items():
            value = source.values[name]
            is_ids = isinstance(ids, np.ndarray) and ids.dtype.kind in "iu" and ids.ndim in (1, 2)
            is_data = self._decoder is not None and name == self._decoder.data
            if (
                is_ids
                and ids.size
                and not NOT_TOKENS.search(name)
                and (is_data or table_rows(value))
            ):
                first = (ids.take(0, input_axis(source, name)) if ids.ndim == 2 else ids).tolist()
                known = text.tokenizer_beside(source, tokenizer)
                words = text.token_labels(known, first) if known else [f"id {n}" for n in first]
                self._tokens[name], self._reached[name] = tuple(words), _computed_from(value)

    def of(self, attention: Attention, queries: int, keys: int) -> tuple[_Labels, _Labels]:
        """The tokens of the queries and of the keys. An axis that is not along tokens has none."""
        rows = self._along(attention.node.outputs[0], queries)
        columns = self._along(attention.values, keys)
        decoder = self._decoder
        if rows and not columns and keys > queries and decoder is not None and decoder.caches:
            continues = attention.values in self._reached.get(decoder.data, ())
            # A fused operator may write into a cache of fixed length, at any position.
            if continues and attention.node.op_type == "Softmax" and _is_appended(attention.values):
                columns = ("(cached)",) * (keys - queries) + rows
        return rows, columns

    def _along(self, value: ir.Value, length: int) -> _Labels:
        names = [n for n, own in self._tokens.items() if len(own) == length]
        names = [name for name in names if value in self._reached[name]]
        # What has read both texts is in the decoder.
        names = list(filter(_DECODER_SIDE.search, names)) if len(names) > 1 else names
        return self._tokens[names[0]] if len(names) == 1 else ()


def _computed_from(start: ir.Value) -> set[ir.Value]:
    """The tensors that depend on the elements of `start`, and not just on its shape."""
    found, pending = {start}, [start]
    while pending:
        nodes = (n for n in pending.pop().consumers() if n.op_type not in operators.SHAPE_READERS)
        fresh = {value for node in nodes for value in node.outputs} - found
        found |= fresh
        pending += fresh
    return found


def _is_appended(values: ir.Value) -> bool:
    """Whether an attention's values are a cache with the new tokens joined to its end."""
    node = values.producer()
    while node is not None and node.op_type in operators.PASS_THROUGH | {"Expand", "Tile"}:
        node = node.inputs[0].producer() if node.inputs[0] is not None else None
    return node is not None and node.op_type == "Concat"
