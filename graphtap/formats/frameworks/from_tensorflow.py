"""Exports a TensorFlow function with tf2onnx."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import tensorflow as tf
import tf2onnx

from graphtap.formats.frameworks.adapter import DOMAIN, Exported, Free, Function, input_names


def _mark(x: Any, number: int) -> Any:
    # An operator that copies its input, has a free attribute, and is unknown to tf2onnx.
    return tf.raw_ops.PreventGradient(input=x, message=str(number))


def export(function: Function, tensors: Sequence[Any], free: Free) -> Exported:
    specs = [
        tf.TensorSpec([None if i in axes else n for i, n in enumerate(t.shape)], t.dtype, name)
        for t, axes, name in zip(tensors, free, input_names(len(tensors)), strict=True)
    ]
    whole = tf.function(lambda *flat: function(flat, _mark), autograph=False)
    proto, _ = tf2onnx.convert.from_function(
        whole, specs, opset=18, custom_ops={"PreventGradient": DOMAIN}
    )
    return Exported(ir.from_proto(proto), False)
