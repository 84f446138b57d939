"""Exports a TensorFlow function with tf2onnx."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import tensorflow as tf
import tf2onnx

from graphtap.formats.frameworks.exporters import (
    DOMAIN,
    DynamicAxes,
    Exported,
    MarkedFunction,
    input_names,
)
from graphtap.graph import topology

_OWN = {"PreventGradient": "Mark", "StopGradient": "Stop"}


def _mark(x: Any, number: int) -> Any:
    # An operator that copies its input, has a free attribute, and is unknown to tf2onnx.
    return tf.raw_ops.PreventGradient(input=x, message=str(number))


def export(function: MarkedFunction, tensors: Sequence[Any], dynamic: DynamicAxes) -> Exported:
    specs = [
        tf.TensorSpec([None if i in axes else n for i, n in enumerate(t.shape)], t.dtype, name)
        for t, axes, name in zip(tensors, dynamic, input_names(len(tensors)), strict=True)
    ]

    def whole(*flat: Any) -> list[Any]:
        # This inlines the functions that are called, such as Keras's for a grouped convolution.
        eagerly = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        try:
            return function(flat, _mark)
        finally:
            tf.config.run_functions_eagerly(eagerly)

    proto, _ = tf2onnx.convert.from_function(
        tf.function(whole, autograph=False), specs, opset=18, custom_ops=dict.fromkeys(_OWN, DOMAIN)
    )
    model = ir.from_proto(proto)
    for node in list(topology.all_nodes(model.graph)):
        node.op_type = _OWN.get(node.op_type, node.op_type)
        if node.op_type == "Erfc":
            _lower_erfc(node)
    return Exported(model, False)


def _lower_erfc(node: ir.Node) -> None:
    """Replace an Erfc, which Keras's GELU uses and tf2onnx leaves in, by 1 - Erf."""
    one = ir.node("Constant", [], {"value_float": 1.0})
    erf = ir.node("Erf", node.inputs)
    cast = ir.node("CastLike", [*one.outputs, *erf.outputs])
    rest = ir.node("Sub", [*cast.outputs, *erf.outputs])
    ir.convenience.replace_nodes_and_values(
        topology.graph_of(node), node, [node], [one, erf, cast, rest], node.outputs, rest.outputs
    )
