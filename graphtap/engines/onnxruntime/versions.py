"""What old versions of ONNX Runtime lack or get wrong, and the version that is known to mend it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from graphtap.engines.onnxruntime.adapting.forms import empty_feeds, is_reduction_over_no_axes
from graphtap.engines.onnxruntime.library import import_runtime, too_old
from graphtap.errors import ModelError, listing
from graphtap.graph import facts, topology
from graphtap.support.notes import Note, NoteKind

# For the words of each error: the feature, and the version that has it.
_MISSING = {
    r"implementation for Cast\(2[1-3]\)": ("a cast to or from int4", "1.23"),
    r"in LayerNormalization node .* scale and bias": ("a scale of this shape", "1.24"),
    r"in Einsum node .* candidate output": ("an Einsum that sums and transposes", "1.25"),
    r"implementation for Cos\(": ("a cosine in float64, which is also a sine's gradient,", "1.29"),
}
# From these versions, Einsum does not crash on an empty tensor, and sums over one are right.
_EMPTY_EINSUM, _EMPTY_SUMS = "1.25", "1.30"
# From this version, every form in `_miscomputed` is known to be right.
_MENDED = "1.32"


def _is_before(version: str) -> bool:
    installed, wanted = (
        tuple(map(int, text.split(".")[:2])) for text in (import_runtime().__version__, version)
    )
    return installed < wanted


def remedy(message: str, feeds: Mapping[str, Any]) -> str | None:
    """The version that a failed feature needs, as a sentence. None if this one is new enough."""
    for words, (feature, version) in _MISSING.items():
        if _is_before(version) and re.search(words, message):
            return too_old(feature, version)
    if _is_before(_EMPTY_SUMS) and empty_feeds(feeds) and "in Reshape node 'grad/" in message:
        return too_old("the gradient of an empty tensor", _EMPTY_SUMS)
    return None


def check_feeds(graph: ir.Graph, feeds: Mapping[str, Any]) -> list[str]:
    """Raise if empty inputs could crash the process. Returns a note if they may spoil a product."""
    if not (empty := empty_feeds(feeds)) or not _is_before(_EMPTY_SUMS):
        return []
    operators = {node.op_type for node in topology.all_nodes(graph)}
    if "Einsum" in operators and _is_before(_EMPTY_EINSUM):
        raise ModelError(too_old(f"Einsum with an empty input ({listing(empty)})", _EMPTY_EINSUM))
    note = (
        f"onnxruntime {import_runtime().__version__} may give wrong values for a product with an "
        f"empty tensor, such as {listing(empty, 2)}. Upgrade to {_EMPTY_SUMS} or later."
    )
    return [Note(note, NoteKind.ONE_BATCH)] if "MatMul" in operators else []


def notes(graph: ir.Graph) -> list[str]:
    """A note on the nodes that an old runtime may compute wrongly, with no error."""
    if not _is_before(_MENDED):
        return []
    opset = graph.opset_imports[""]
    nodes = [
        f"{node.op_type} node {node.name!r}"
        for node in topology.all_nodes(graph)
        if node.domain == "" and _miscomputed(node, opset)
    ]
    note = (
        f"onnxruntime {import_runtime().__version__} may give wrong values for {listing(nodes)}. "
        f"Upgrade to {_MENDED} or later."
    )
    return [note] if nodes else []


def _miscomputed(node: ir.Node, opset: int) -> bool:
    if node.op_type == "AveragePool" and opset < 19:
        # A last window that passes the padding is divided by the whole kernel's size.
        return all(facts.attribute(node, name) for name in ("ceil_mode", "count_include_pad"))
    if node.op_type == "STFT":
        # The frames of a complex signal are read from the wrong places, also past its end.
        shape = facts.shape_of(topology.inputs_of(node)[0]) or ()
        return len(shape) == 3 and shape[2] == 2
    return is_reduction_over_no_axes(node)
