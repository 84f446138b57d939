"""Exports a PyTorch function with `torch.export` and `torch.onnx`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from onnxscript.optimizer import fold_constants

from graphtap.errors import ModelError
from graphtap.formats.frameworks import containers
from graphtap.formats.frameworks.exporters import (
    BATCH,
    DOMAIN,
    DynamicAxes,
    Exported,
    MarkedFunction,
    input_names,
)
from graphtap.formats.frameworks.internals import internal

_DETACHING = (torch.detach, torch.Tensor.detach, torch.ops.aten.detach.default)
_forward_mode_enabled = internal("torch._C._is_fwd_grad_enabled")
_lstm_as_loop = internal("torch.export._patches.register_lstm_while_loop_decomposition")
_gru_as_loop = internal("torch.export._patches.register_gru_while_loop_decomposition")


def _copy_node(op: str, x: Any, **attributes: int) -> Any:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{op}", (x,), {**attributes}, dtype=x.dtype, shape=x.shape, version=1
    )


def _padding(func: Any, args: Any, kwargs: Any) -> Any:
    """The mask of an embedding's lookups of `padding_idx`, whose row gets no gradient, or None."""
    if func is torch.nn.functional.embedding and kwargs["padding_idx"] is not None:
        return args[0] == kwargs["padding_idx"] % len(args[1])
    if func is torch.ops.aten.embedding.default and len(args) > 2 and args[2] >= 0:
        return args[1] == args[2]
    return None


class _GradientStops(torch.overrides.TorchFunctionMode):
    """Inserts a `Stop` node wherever PyTorch passes no gradient, which an export would not show."""

    own_backward = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__get__:
            # `tensor.data` means the same as `detach`, but cannot be exported.
            func = torch.detach
        result = func(*args, **(kwargs or {}))
        if (padding := _padding(func, args, kwargs)) is not None:
            result = torch.where(padding.unsqueeze(-1), _copy_node("Stop", result), result)
        if torch.is_grad_enabled() and func not in _DETACHING:
            return result
        # Only inference mode and the `forward` of an `autograd.Function` turn this off.
        # PyTorch has no public query for it.
        if not _forward_mode_enabled() and not torch.is_inference_mode_enabled():
            self.own_backward = True
            return result

        def is_new(item: Any) -> bool:
            is_float = isinstance(item, torch.Tensor) and item.is_floating_point()
            return is_float and not any(item is given for given in args)

        if "onnx_symbolic" in str(func):
            return result
        return containers.replaced(result, is_new, lambda tensor: _copy_node("Stop", tensor))


def export(function: MarkedFunction, tensors: Sequence[Any], dynamic: DynamicAxes) -> Exported:
    stops = _GradientStops()

    class Whole(torch.nn.Module):
        def forward(self, flat: list[Any]) -> list[Any]:
            with stops:
                return function(flat, lambda x, number: _copy_node("Mark", x, number=number))

    sizes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic]
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        # As in `torch.onnx.export`. Without these, a recurrent layer fixes the sequence's length.
        _lstm_as_loop(),
        _gru_as_loop(),
    ):
        flat = [tensor.detach() for tensor in tensors]
        try:
            program = torch.export.export(Whole().eval(), (flat,), dynamic_shapes=(sizes,))
        # `torch.export` has no public name for the class of this error.
        except Exception as cause:
            if "specialized it to be a constant" not in str(cause):
                raise
            raise ModelError("the model's code takes that size for a constant.") from cause
    _refuse_narrow_batch(program, dynamic)
    exported = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False)
    assert exported is not None
    for value, name in zip(exported.model.graph.inputs, input_names(len(flat)), strict=True):
        value.name = name
    fold_constants(exported.model)
    return Exported(exported.model, stops.own_backward)


def _refuse_narrow_batch(program: Any, dynamic: DynamicAxes) -> None:
    """Raise if the program holds only up to some batch size.

    After `if len(x) < 8`, PyTorch keeps one branch and a bound, and ONNX only the branch.
    """
    nodes = {node.name: node for node in program.graph.nodes}
    for name, axes in zip(program.graph_signature.user_inputs, dynamic, strict=True):
        for axis in (axis for axis, label in axes.items() if label == BATCH):
            bounds = program.range_constraints.get(nodes[name].meta["val"].shape[axis].node.expr)
            if bounds is not None and bounds.upper < 2**15:
                raise ModelError(f"the model takes another path past {bounds.upper} samples.")
