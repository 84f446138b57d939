"""What each of the author's nodes does, in the words of papers: its family and its settings.

Both are read from the standard graph, so one set of rules serves ONNX and MXNet.
"""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from graphtap.formats.source import Source
from graphtap.graph import facts, operators, topology
from graphtap.graph.attention import attentions
from graphtap.graph.builder import origin_of
from graphtap.graph.facts import attribute
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.shapes import dims

Settings: TypeAlias = dict[str, int | float | str]


def dominant_family(families: Iterable[str]) -> str:
    """The family that describes a layer with these families in it."""
    return min(families, key=list(operators.FAMILIES).index, default="other")


class Operations:
    """The family and settings of each of the author's nodes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        graph = source.standard.graph
        self.kinds = source.outline.kinds if graph is source.model.graph else kinds(graph)
        # Tracing the axes takes time, and few attentions need them.
        self.attentions = attentions(graph, self.kinds, lambda value: source.axes.batch(value))
        self._parts: dict[str, list[ir.Node]] = defaultdict(list)
        for node in topology.all_nodes(graph):
            if any(self.kinds[value] is Kind.DATA for value in node.outputs):
                self._parts[origin_of(node)].append(node)

    def parts(self, node: ir.Node) -> list[ir.Node]:
        """The standard nodes that compute the data of one of the author's."""
        return self._parts.get(topology.name_of(node), [])

    def family(self, node: ir.Node) -> str:
        return dominant_family(map(self.family_of_part, self.parts(node)))

    def family_of_part(self, node: ir.Node) -> str:
        if node in self.attentions:
            return "attention"
        family, inputs = operators.family(node.op_type), topology.inputs_of(node)
        factors = operators.operands(node)[:2]
        if family == "dense" and sum(self.kinds[value] is Kind.DATA for value in factors) > 1:
            return "other"
        if node.op_type == "Gather" and self.kinds[inputs[0]] is Kind.CONSTANT:
            return "embedding" if facts.rank_of(inputs[0]) == 2 else family
        if node.op_type == "ReduceMean" and len(facts.int_argument(node, 1, "axes") or ()) > 1:
            return "pool"
        return family

    def settings(self, nodes: Iterable[ir.Node]) -> Settings:
        """The settings of some nodes. Where several have one of a name, the first counts."""
        found: Settings = {}
        for node in nodes:
            own: dict[str, Any] = {}
            for part in self.parts(node):
                # A node without its ranks or attributes has no settings to show.
                with contextlib.suppress(LookupError, TypeError):
                    own = own | self._settings(part)
            own |= _mxnet_settings(node) if node.domain == "mxnet" else {}
            found |= {k: v for k, v in own.items() if v is not None and k not in found}
        return found

    def _settings(self, node: ir.Node) -> dict[str, Any]:
        op, family = node.op_type, self.family_of_part(node)
        if family == "attention":
            heads = self.attentions[node].heads
            return {"heads": heads, "kv_heads": attribute(node, "kv_num_heads")}
        if family == "conv" or op == "ConvTranspose":
            return _convolution(node)
        if family == "pool":
            return _window(node, attribute(node, "kernel_shape"))
        if family == "dense":
            return {"in": _size(node.inputs[0], -1), "out": _size(node.outputs[0], -1)}
        if family == "embedding" and op == "Gather":
            return {"in": _size(node.inputs[0], 0), "out": _size(node.inputs[0], 1)}
        if family == "recurrent":
            sizes = {"in": _size(node.inputs[0], -1), "out": attribute(node, "hidden_size")}
            direction = attribute(node, "direction", "forward")
            return sizes | {"direction": None if direction == "forward" else direction}
        if family == "norm":
            return self._normalisation(node)
        return _elementwise(node)

    def _normalisation(self, node: ir.Node) -> dict[str, Any]:
        if node.op_type in ("LRN", "LpNormalization"):
            return {name: attribute(node, name) for name in ("size", "p")}
        scale = operators.operand(node, 1)
        size = dims.product(facts.shape_of(scale) or ()) if scale is not None else None
        return {
            "features": size if isinstance(size, int) else None,
            "groups": attribute(node, "num_groups"),
            "eps": rounded(attribute(node, "epsilon", 1e-5)),
        }


def rounded(number: Any) -> float:
    """A float32 as its author wrote it, such as 0.1 for the float32 nearest to 0.1."""
    return float(f"{float(number):.6g}")


def _size(value: ir.Value | None, axis: int) -> int | None:
    size = (value is not None and facts.shape_of(value)) or ()
    return dim if isinstance(dim := size[axis], int) else None


def _sizes(sizes: Sequence[Any] | None, usual: int) -> int | str | None:
    """Sizes as a setting: one number if all are alike, and None if that is the usual one."""
    if not sizes or set(sizes) == {usual}:
        return None
    return sizes[0] if len(set(sizes)) == 1 else "×".join(map(str, sizes))


def _window(node: ir.Node, kernel: Sequence[Any] | None) -> dict[str, Any]:
    pads = attribute(node, "pads", [])
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    uneven = "×".join(f"({a},{b})" for a, b in zip(before, after, strict=False))
    padding = _sizes(before, 0) if before == after else uneven
    return {
        "kernel": "×".join(map(str, kernel)) if kernel else None,
        "stride": _sizes(attribute(node, "strides"), 1),
        "padding": "same" if attribute(node, "auto_pad", "").startswith("SAME") else padding,
        "dilation": _sizes(attribute(node, "dilations"), 1),
        "rounding": "up" if attribute(node, "ceil_mode") else None,
    }


def _convolution(node: ir.Node) -> dict[str, Any]:
    weight = operators.operand(node, 1)
    shape = (weight is not None and facts.shape_of(weight)) or ()
    groups = attribute(node, "group", 1)
    ends = [dims.shown(shape[1] * groups), dims.shown(shape[0])]
    before, after = ends[::-1] if node.op_type == "ConvTranspose" else ends
    window = _window(node, [dims.shown(dim) or "?" for dim in shape[2:]])
    return {"in": before, "out": after, **window, "groups": groups if groups > 1 else None}


def scalar(node: ir.Node, index: int, name: str = "") -> float | None:
    """A number that is an attribute in old opsets, and an input in new ones."""
    if name in node.attributes:
        return rounded(attribute(node, name))
    value = facts.input_at(node, index)
    known = None if value is None else facts.constant_of(value)
    return rounded(known.item()) if known is not None and known.size == 1 else None


def _elementwise(node: ir.Node) -> dict[str, Any]:
    match node.op_type:
        case "Dropout":
            absent = "ratio" not in node.attributes and facts.input_at(node, 1) is None
            return {"dropout": 0.5 if absent else scalar(node, 1, "ratio")}
        case "LeakyRelu":
            return {"slope": rounded(attribute(node, "alpha", 0.01))}
        case "Clip":
            return {"min": scalar(node, 1, "min"), "max": scalar(node, 2, "max")}
        case "Resize" | "Upsample":
            return {"mode": attribute(node, "mode", "nearest")}
    return {}


def _mxnet_settings(node: ir.Node) -> dict[str, Any]:
    """The settings of an MXNet node that the standard graph has lost, or spells otherwise."""
    found: dict[str, Any] = {"type": attribute(node, "act_type") or attribute(node, "pool_type")}
    if node.op_type == "Dropout":
        with contextlib.suppress(ValueError):
            found["dropout"] = rounded(attribute(node, "p") or 0.5)
    if attribute(node, "pooling_convention") == "full":
        pads = [int(pad) for pad in re.findall("[0-9]{1,9}", attribute(node, "pad", ""))]
        found |= {"padding": _sizes(pads, 0), "rounding": "up"}
    return found
