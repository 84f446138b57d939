"""Leaves to the CPU the nodes that WebGPU accepts, and then fails on or gets wrong."""

from __future__ import annotations

import collections
from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from graphtap.engines.onnxruntime.adapting import forms
from graphtap.engines.onnxruntime.providers import Provider
from graphtap.graph import facts, topology
from graphtap.graph.topology import name_of

_OPTION = "forceCpuNodeNames"


def adapted(provider: Provider, graph: ir.Graph, on_cpu: Collection[str]) -> Provider:
    """The provider, told to leave the faulty nodes and `on_cpu` to the CPU, besides the user's."""
    names = [name_of(n) for n in topology.all_nodes(graph) if n.name in on_cpu or _is_faulty(n)]
    joined = "\n".join(filter(None, [provider.options.get(_OPTION), *names]))
    return replace(provider, options=provider.options | {_OPTION: joined}) if names else provider


def _is_faulty(node: ir.Node) -> bool:
    match node.op_type:
        case "MaxPool":
            # It has no indices.
            return len(topology.outputs_of(node)) > 1
        case "ConvTranspose":
            return _is_faulty_conv_transpose(node)
        case "Slice":
            return _is_faulty_slice(node)
        case "Resize" if facts.attribute(node, "mode", "nearest") != "nearest":
            # It interpolates wrongly along a channel axis, and so in a channels-last image.
            before, after = map(facts.shape_of, (topology.inputs_of(node)[0], node.outputs[0]))
            if before is None or after is None or (len(before) > 2 and before[1] != after[1]):
                return True
        case "Clip":
            # With a bound that is computed, it is wrong in some processes and right in others.
            return any(facts.constant_of(x) is None for x in topology.inputs_of(node)[1:])
        case "Einsum":
            return _may_broadcast(node)
        case "DFT":
            # It is wrong where a real inverse has too few or too many bins.
            return all(facts.attribute(node, name) for name in ("inverse", "onesided"))
        case "BatchNormalization":
            return facts.rank_of(topology.inputs_of(node)[0]) == 1
        case "SimplifiedLayerNormalization":
            # Its inverse deviation is wrong.
            return len(topology.outputs_of(node)) > 1
        case "RotaryEmbedding" if node.domain:
            return bool(facts.attribute(node, "rotary_embedding_dim"))
        case "GroupQueryAttention":
            # It ignores a cap, a window and given positions, and refuses a mask that is not causal.
            settings = {"softcap": 0, "local_window_size": -1, "causal": 1}
            is_set = (facts.attribute(node, name, x) != x for name, x in settings.items())
            return any(is_set) or facts.input_at(node, 9) is not None
    return forms.is_faulty(node)


def _is_faulty_slice(node: ir.Node) -> bool:
    """Going backwards, it starts from the last element, whatever the start."""
    steps, starts = facts.int_argument(node, 4, default=[]), facts.argument(node, 1, "starts")
    if steps is None or all(step > 0 for step in steps):
        return steps is None
    pairs = zip(starts or [None] * len(steps), steps, strict=True)
    return any(step < 0 and (start, step) != (-1, -1) for start, step in pairs)


def _may_broadcast(einsum: ir.Node) -> bool:
    """Whether one letter of an Einsum may stand for two sizes, of which WebGPU takes the last."""
    terms = facts.attribute(einsum, "equation").replace(" ", "").partition("->")[0].split(",")
    sizes = collections.defaultdict(set)
    for term, value in zip(terms, topology.inputs_of(einsum), strict=True):
        if (shape := facts.shape_of(value)) is None:
            return True
        first, _, last = term.partition("...")
        ends = [*shape[: len(first)], *shape[len(shape) - len(last) :]]
        for letter, size in zip(first + last, ends, strict=True):
            sizes[letter].add(size)
    return any(len(own) > 1 for own in sizes.values())


def _is_faulty_conv_transpose(node: ir.Node) -> bool:
    shape, groups = facts.shape_of(topology.inputs_of(node)[1]), facts.attribute(node, "group", 1)
    # It fails on three spatial axes, and refuses a graph with `output_shape`.
    if shape is None or len(shape) > 4 or "output_shape" in node.attributes:
        return True
    # It is wrong, without an error, where a group makes one channel of several.
    inputs, outputs = shape[:2]
    return groups > 1 and inputs != groups and not (isinstance(outputs, int) and outputs > 1)
