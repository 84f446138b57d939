"""Each back end's usual ONNX exporter, with a node for marks that it cannot see through."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from graphtap.errors import ModelError
from graphtap.formats.frameworks.adapter import BATCH, Exporter, Free, Function, missing
from graphtap.formats.frameworks.labelling import DOMAIN


def _names(count: int) -> list[str]:
    return [f"in{index}" for index in range(count)]


def for_torch() -> Exporter:
    import torch

    try:
        from onnxscript.optimizer import fold_constants
    except ImportError as cause:
        raise missing("exporting from PyTorch", "torch", cause) from cause

    def mark(x: Any, number: int) -> Any:
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::Mark", (x,), {"number": number}, dtype=x.dtype, shape=x.shape, version=1
        )

    def export(function: Function, tensors: Sequence[Any], free: Free) -> ir.Model:
        class Whole(torch.nn.Module):
            def forward(self, flat: list[Any]) -> list[Any]:
                return function(flat, mark)

        sizes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free]
        flat = [tensor.detach() for tensor in tensors]
        with torch.no_grad():
            program = torch.export.export(
                Whole().eval(), (flat,), dynamic_shapes=(sizes,), strict=False
            )
        _refuse_narrow_batch(program, free)
        exported = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False)
        assert exported is not None
        model: ir.Model = exported.model
        for value, name in zip(model.graph.inputs, _names(len(flat)), strict=True):
            value.name = name
        fold_constants(model)
        return model

    return export


def _refuse_narrow_batch(program: Any, free: Free) -> None:
    """After `if len(x) < 8`, PyTorch keeps one branch and a bound, and ONNX only the branch."""
    nodes = {node.name: node for node in program.graph.nodes}
    for name, axes in zip(program.graph_signature.user_inputs, free, strict=True):
        for axis in (axis for axis, label in axes.items() if label == BATCH):
            bounds = program.range_constraints.get(nodes[name].meta["val"].shape[axis].node.expr)
            if bounds is not None and bounds.upper < 2**15:
                raise ModelError(f"the model takes another path past {bounds.upper} samples.")


def for_jax(extra: str) -> Exporter:
    import jax

    try:
        import jax2onnx
    except ImportError as cause:
        raise missing("exporting from JAX", extra, cause) from cause

    def export(function: Function, tensors: Sequence[Any], free: Free) -> ir.Model:
        primitive = _jax_mark()

        def whole(*flat: Any) -> list[Any]:
            return function(flat, lambda x, number: primitive.bind(x, number=number))

        specs = [
            jax.ShapeDtypeStruct(tuple(axes.get(i, n) for i, n in enumerate(t.shape)), t.dtype)
            for t, axes in zip(tensors, free, strict=True)
        ]
        model: ir.Model = jax2onnx.to_onnx(
            whole,
            specs,
            opset=21,
            return_mode="ir",
            input_names=_names(len(specs)),
            enable_double_precision=any(tensor.dtype == "float64" for tensor in tensors),
        )
        return model

    return export


@functools.cache
def _jax_mark() -> Any:
    from jax.extend.core import Primitive
    from jax2onnx.plugins.plugin_system import PrimitiveLeafPlugin, register_primitive

    primitive: Any = Primitive("graphtap_mark")
    primitive.def_impl(lambda x, number: x)
    primitive.def_abstract_eval(lambda x, number: x)

    def lower(plugin: Any, context: Any, equation: Any) -> None:
        x, number = context.get_value_for_var(equation.invars[0]), equation.params["number"]
        y = ir.Value(name=context.fresh_name("mark"), type=x.type, shape=x.shape)
        context.add_node(ir.node("Mark", [x], {"number": number}, domain=DOMAIN, outputs=[y]))
        context.bind_value_for_var(equation.outvars[0], y)

    plugin = type("Mark", (PrimitiveLeafPlugin,), {"lower": lower})
    register_primitive(jaxpr_primitive=primitive.name)(plugin)
    return primitive


def for_tensorflow() -> Exporter:
    import tensorflow as tf

    try:
        import tf2onnx
    except ImportError as cause:
        raise missing("exporting from TensorFlow", "keras-tensorflow", cause) from cause

    def mark(x: Any, number: int) -> Any:
        # An operator that copies its input, has a free attribute, and is unknown to tf2onnx.
        return tf.raw_ops.PreventGradient(input=x, message=str(number))

    def export(function: Function, tensors: Sequence[Any], free: Free) -> ir.Model:
        specs = [
            tf.TensorSpec([None if i in axes else n for i, n in enumerate(t.shape)], t.dtype, name)
            for t, axes, name in zip(tensors, free, _names(len(tensors)), strict=True)
        ]
        whole = tf.function(lambda *flat: function(flat, mark))
        proto, _ = tf2onnx.convert.from_function(
            whole, specs, opset=18, custom_ops={"PreventGradient": DOMAIN}
        )
        return ir.from_proto(proto)

    return export
