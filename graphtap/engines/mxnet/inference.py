"""Makes nodes behave as in inference, although the executor must be told that it trains.

Without `is_train`, MXNet's backward pass gives wrong gradients.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graphtap.formats.mxnet.catalogue import ALIASES, BATCH_NORMS, LOSSES, OUTPUT_LAYERS
from graphtap.formats.mxnet.ops.elementwise import slope, softmax_span
from graphtap.formats.mxnet.ops.normalisation import BATCH_NORM_EPSILON
from graphtap.formats.mxnet.symbol import Node
from graphtap.formats.mxnet.writing import Entry, SymbolWriter

_COPIES = ("Dropout", "IdentityAttachKLSparseReg", *LOSSES, *OUTPUT_LAYERS)
_CALM = {"BatchNorm": {"use_global_stats": "True"}, "Dropout": {"p": "0"}, "RNN": {"p": "0"}}


def needed_inputs(node: Node) -> tuple[str, ...]:
    """An output layer's forward function has no use for the label."""
    return node.inputs[:1] if node.op in _COPIES else node.inputs


def write_node(w: SymbolWriter, node: Node, inputs: Sequence[Entry]) -> list[Entry]:
    """Add what computes the node's outputs. Output layers would inject gradients of their own."""
    if node.op == "SoftmaxOutput":
        return [_softmax(w, node, inputs[0])]
    if node.op in _COPIES:
        op = "sigmoid" if node.op == "LogisticRegressionOutput" else "_copy"
        return [w.add(op, node.name, inputs[0])]
    if node.op in BATCH_NORMS:
        y, *statistics = _batch_norm(w, node, inputs)
        return [w.add("relu", f"{node.name}/relu", y) if "ReLU" in node.op else y, *statistics]
    texts = node.texts | _CALM.get(node.op, {})
    if node.op == "LeakyReLU" and texts.get("act_type") == "rrelu":
        texts = {"act_type": "leaky", "slope": str(slope(node.attrs))}
    return w.copy(replace(node, texts=texts, subgraphs=_calm_bodies(node.subgraphs)), inputs)


def _calm_bodies(bodies: Any) -> Any:
    def calm(raw: dict[str, Any]) -> dict[str, Any]:
        attrs = raw.get("attrs", {}) | _CALM.get(ALIASES.get(raw["op"], raw["op"]), {})
        inner = {"subgraphs": _calm_bodies(raw["subgraphs"])} if "subgraphs" in raw else {}
        return raw | {"attrs": attrs} | inner

    return bodies and [body | {"nodes": list(map(calm, body["nodes"]))} for body in bodies]


def _softmax(w: SymbolWriter, node: Node, x: Entry) -> Entry:
    span = softmax_span(node)
    if span != "instance":
        return w.add("softmax", node.name, x, axis=1 if span == "channel" else -1)
    rows = w.add("softmax", f"{node.name}/softmax", w.add("Flatten", f"{node.name}/rows", x))
    return w.add("reshape_like", node.name, rows, x)


def _batch_norm(w: SymbolWriter, node: Node, inputs: Sequence[Entry]) -> list[Entry]:
    x, gamma, beta, mean, variance = inputs
    name, axis = node.name, node.attrs.integer("axis", 1)
    epsilon = node.attrs.number("eps", BATCH_NORM_EPSILON)
    if node.attrs.flag("fix_gamma", True):
        # Left to itself, MXNet overwrites the weight with ones.
        gamma = w.add("ones_like", f"{name}/gamma", gamma)
    if w.is_variable(mean) and w.is_variable(variance):
        texts = {"eps": str(epsilon), "axis": str(axis), "fix_gamma": "False", **_CALM["BatchNorm"]}
        texts["output_mean_var"] = str(len(node.outputs) > 1)
        return w.copy(replace(node, op="BatchNorm", texts=texts), [x, gamma, beta, mean, variance])
    # The operator takes statistics neither with a patch nor with a gradient.
    padded = w.add("_plus_scalar", f"{name}/padded", variance, scalar=epsilon)
    scale = w.add("elemwise_mul", f"{name}/scale", gamma, w.add("rsqrt", f"{name}/rsqrt", padded))
    y = w.add("SwapAxis", f"{name}/last", x, dim1=axis, dim2=-1)
    for op, operand in (("sub", mean), ("mul", scale), ("add", beta)):
        y = w.add(f"broadcast_{op}", f"{name}/{op}", y, operand)
    return [w.add("SwapAxis", name, y, dim1=axis, dim2=-1), mean, variance][: len(node.outputs)]
