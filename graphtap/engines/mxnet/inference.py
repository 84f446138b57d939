"""Makes nodes behave as in inference, although the executor must be told that it trains.

Without `is_train`, MXNet's backward pass gives wrong gradients. The few operators that it gets
wrong even so are replaced by equal ones.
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
_DEAD_ENDS = ("BlockGrad", "zeros_like", "ones_like")
_LOOKUPS = ("Embedding", "_contrib_SparseEmbedding")
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_CALM = {"BatchNorm": {"use_global_stats": "True"}, "Dropout": {"p": "0"}, "RNN": {"p": "0"}}


def needed_inputs(node: Node) -> tuple[str, ...]:
    """The inputs that a node's forward function reads. An output layer's label is not one."""
    return node.inputs[:1] if node.op in _COPIES else node.inputs


def sends_back(node: Node, index: int) -> bool:
    """Whether a gradient reaches that input. MXNet fails if it is asked for some that do not."""
    return node.op not in _DEAD_ENDS and not (index == 0 and node.op in _LOOKUPS)


def write_node(w: SymbolWriter, node: Node, inputs: Sequence[Entry], dtype: str) -> list[Entry]:
    """Add what computes the node's outputs. Output layers would inject gradients of their own."""
    if node.op in ("SoftmaxOutput", "SoftmaxActivation"):
        return [_softmax(w, node, inputs[0])]
    if node.op == "argmax_channel":
        # It has no backward pass, not even one of zeros.
        return [w.add("argmax", node.name, *inputs, axis=1)]
    if _trips_mkldnn(node):
        wide = [w.add("Cast", f"{node.name}/wide", x, dtype="float64") for x in inputs]
        return [w.add("Cast", f"{node.name}/narrow", *w.copy(node, wide), dtype=dtype)]
    if node.op == "Concat":
        # MKLDNN cannot split a blocked gradient at every channel. This hands it a plain one.
        (joined,) = w.copy(replace(node, name=f"{node.name}/joined"), inputs)
        return [w.add("_plus_scalar", node.name, joined, scalar=0)]
    if node.op in _COPIES:
        op = "sigmoid" if node.op == "LogisticRegressionOutput" else "_copy"
        return [w.add(op, node.name, inputs[0])]
    if node.op in BATCH_NORMS:
        y, *statistics = _batch_norm(w, node, inputs)
        return [w.add("relu", f"{node.name}/relu", y) if "ReLU" in node.op else y, *statistics]
    texts = node.texts | _CALM.get(node.op, {})
    if node.op == "LeakyReLU" and texts.get("act_type") == "rrelu":
        texts = {"act_type": "leaky", "slope": str(slope(node.attrs))}
    if node.op == "LeakyReLU" and texts.get("act_type") == "selu":
        # MXNet's own derivative is wrong below zero.
        y = w.add("LeakyReLU", f"{node.name}/elu", *inputs, act_type="elu", slope=_SELU_ALPHA)
        return [w.add("_mul_scalar", node.name, y, scalar=_SELU_SCALE)]
    is_prelu = node.op == "LeakyReLU" and texts.get("act_type") == "prelu"
    if is_prelu and not w.is_variable(inputs[1]):
        return [_prelu(w, node, *inputs)]
    if node.op == "sort":
        # Its backward pass has no default for this.
        texts = {"axis": "-1"} | texts
    return w.copy(replace(node, texts=texts, subgraphs=_calm_bodies(node.subgraphs)), inputs)


def _trips_mkldnn(node: Node) -> bool:
    """Whether MKLDNN refuses a pool, or gives its last window a wrong gradient.

    MKLDNN is not used for float64.
    """
    if node.op == "Deconvolution":
        return any(node.attrs.integers("target_shape"))
    if node.op != "Pooling" or node.attrs.flag("global_pool"):
        return False
    convention = node.texts.get("pooling_convention")
    return convention == "same" or (convention == "full" and node.texts.get("pool_type") == "avg")


def _calm_bodies(bodies: Any) -> Any:
    def calm(raw: dict[str, Any]) -> dict[str, Any]:
        attrs = raw.get("attrs", {}) | _CALM.get(ALIASES.get(raw["op"], raw["op"]), {})
        inner = {"subgraphs": _calm_bodies(raw["subgraphs"])} if "subgraphs" in raw else {}
        return raw | {"attrs": attrs} | inner

    return bodies and [body | {"nodes": list(map(calm, body["nodes"]))} for body in bodies]


def _prelu(w: SymbolWriter, node: Node, x: Entry, slopes: Entry) -> Entry:
    """A PReLU whose slopes get the right gradient.

    MXNet's own may first overwrite the output's gradient with the input's. Here it only lays the
    slopes out, from an input that needs no gradient.
    """

    def add(op: str, *inputs: Entry, **attrs: Any) -> Entry:
        return w.add(op, f"{node.name}/{op}", *inputs, **attrs)

    below = add("BlockGrad", add("_minus_scalar", add("zeros_like", x), scalar=1))
    laid_out = add("negative", add("LeakyReLU", below, slopes, act_type="prelu"))
    scaled = add("elemwise_mul", x, laid_out)
    return w.add("where", node.name, add("_greater_scalar", x, scalar=0), x, scaled)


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
