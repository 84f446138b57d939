"""Puts a new linear head on a tensor, in place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from graphtap.errors import InputError
from graphtap.graph import topology
from graphtap.graph.builder import Builder
from graphtap.graph.facts import Array, DataType
from graphtap.graph.layers import metadata
from graphtap.graph.padding import Mask
from graphtap.graph.rewrites.prune import prune
from graphtap.graph.rewrites.reduce import MASK_OPSET, Reducer, reduce_opset
from graphtap.graph.rewrites.upgrade import upgrade
from graphtap.graph.rewrites.weights import set_contents
from graphtap.graph.topology import name_of

_TORCH_SCOPES = "pkg.torch.onnx.name_scopes"


def add_head(
    model: ir.Model, tensor: str, layer: str, weight: Array, bias: Array, masks: Mapping[int, Mask]
) -> None:
    """Make the one output a linear layer on the mean of `tensor`. `weight` is outputs × width.

    `masks` are those of the tensor's token axes in the model that this one was cut from.
    """
    graph = model.graph
    traced = any(name_of(node).startswith("/") for node in graph)
    scoped = any(_TORCH_SCOPES in node.metadata_props for node in graph)
    stated = any(metadata.SCOPE in node.metadata_props for node in graph)
    # Gemm broadcasts its bias from opset 7 on.
    upgrade(model, MASK_OPSET if masks else reduce_opset(graph))
    b, before = Builder(graph), len(graph)
    values = topology.values_by_name(graph)
    own = {axis: replace(m, value=values[m.name]) for axis, m in masks.items() if m.name in values}
    pooled, _ = Reducer(b, "mean", None)(values[tensor], masks=own)
    x = b[pooled].cast(DataType.FLOAT)
    weights = [b.value(f"{layer}.{role}", None) for role in ("weight", "bias")]
    for held, array in zip(weights, (weight, bias), strict=True):
        set_contents(held.value, array)
        graph.register_initializer(held.value)
    scores = b.op("Gemm", x.unsqueeze([1]) if x.rank == 1 else x, *weights, transB=1).value
    # The new nodes are named in the model's own manner, or its layers would be read in another.
    for index, node in enumerate(list(graph)[before:]):
        node.name = f"{'/' * traced}{layer}/{node.op_type}_{index}"
        node.outputs[0].name = b.name(f"{node.name}_output")
        if scoped:
            node.metadata_props[_TORCH_SCOPES] = str(["", layer, node.op_type])
        if stated:
            metadata.store_scope(node, [(layer, "Linear")])
    graph.outputs[:] = [scores]
    scores.name = b.name("logits")
    prune(graph)


def fresh_weights(outputs: int, width: int, seed: int = 0) -> tuple[Array, Array]:
    """A linear layer's weight and bias, with the spread that PyTorch gives the weight."""
    if outputs * width >= 2**29:
        raise InputError(f"a head of {outputs:,} × {width:,} weights is too large. Ask for fewer.")
    weight = np.random.default_rng(seed).uniform(-1, 1, (outputs, width)) / np.sqrt(width)
    return weight.astype(np.float32), np.zeros(outputs, np.float32)
