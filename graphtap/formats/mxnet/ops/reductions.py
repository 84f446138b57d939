"""Sums, extremes and norms over axes."""

from __future__ import annotations

from graphtap.formats.mxnet.ops.registry import SymbolOp, Unsupported, axis_in, lowers, rank
from graphtap.graph import facts
from graphtap.graph.builder import Tensor


def _axes(op: SymbolOp, name: str = "axis") -> list[int]:
    every = range(rank(op[0]))
    named = {axis_in(axis, len(every)) for axis in op.attrs.integers(name)}
    if named and op.attrs.flag("exclude"):
        return [axis for axis in every if axis not in named]
    return sorted(named or every)


def _reduced(op: SymbolOp, x: Tensor, op_type: str, axes: list[int]) -> Tensor:
    y = x.reduce(op_type, axes, op.attrs.flag("keepdims"))
    # MXNet has no scalars.
    return y.unsqueeze([0]) if y.rank == 0 else y


@lowers("sum", "mean", "prod", "max", "min")
def _reduce(op: SymbolOp) -> Tensor:
    return _reduced(op, op[0], f"Reduce{op.node.op.capitalize()}", _axes(op))


@lowers("nansum", "nanprod")
def _skipping_nan(op: SymbolOp) -> Tensor:
    x, adds = op[0], op.node.op == "nansum"
    if facts.is_float(x.value):
        x = op.b.where(x.op("IsNaN"), 0 if adds else 1, x)
    return _reduced(op, x, "ReduceSum" if adds else "ReduceProd", _axes(op))


@lowers("norm")
def _norm(op: SymbolOp) -> Tensor:
    order = op.attrs.integer("ord", 2)
    if order not in (1, 2):
        raise Unsupported(f"ord={order}")
    x = op[0].cast(op.attrs.dtype("out_dtype", op[0].dtype))
    return _reduced(op, x, f"ReduceL{order}", _axes(op))


@lowers("moments")
def _moments(op: SymbolOp) -> list[Tensor]:
    x, axes = op[0], _axes(op, "axes")
    centred = x - x.mean(axes, keepdims=True)
    return [_reduced(op, y, "ReduceMean", axes) for y in (x, centred * centred)]


@lowers("argmax", "argmin", "argmax_channel")
def _place_of_extreme(op: SymbolOp) -> Tensor:
    x, keep = op[0], op.attrs.flag("keepdims")
    op_type = "ArgMin" if op.node.op == "argmin" else "ArgMax"
    if op.node.op == "argmax_channel" or "axis" in op.attrs:
        places = x.op(op_type, axis=op.axis("axis", 1), keepdims=keep or rank(x) == 1)
    else:
        places = x.reshape([-1]).op(op_type).reshape([1] * (rank(x) if keep else 1))
    return places.cast(x.dtype)
