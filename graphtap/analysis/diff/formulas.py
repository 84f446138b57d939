"""What the fused operators are made of, to find the wrong node in one that is spelled out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from graphtap.analysis.diff.running import Run
from graphtap.graph import facts

# For each operator, those that spell it out, with the numbers that each may hold.
Formula = dict[str, tuple[float, ...]]

_ROOT_2, _ANY = math.sqrt(2), (math.nan,)
_GELU: Formula = {"Div": (_ROOT_2, 2), "Mul": (1 / _ROOT_2, 0.5), "Erf": (), "Add": (1,)}
_TANH_GELU: Formula = {
    "Pow": (3,),
    "Mul": (0.044715, 0.5, math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi)),
    "Tanh": (),
    "Add": (1,),
}
_NORM: Formula = {"ReduceMean": (), "Sub": (), "Pow": (2, -0.5), "Add": _ANY, "Sqrt": ()}
_NORM |= {"Div": (1,), "Reciprocal": (), "Mul": ()}
_FORMULAS: dict[str, Formula] = {
    "Gelu": _GELU,
    "FastGelu": _TANH_GELU,
    "LayerNormalization": _NORM,
    "RMSNormalization": _NORM,
    "SimplifiedLayerNormalization": _NORM,
    "HardSwish": {"Add": (3,), "Clip": (0, 6), "Div": (6,), "Mul": (1 / 6,), "HardSigmoid": ()},
    "HardSigmoid": {"Add": (3, 0.5), "Clip": (0, 1, 6), "Div": (6,), "Mul": (1 / 6, 0.2)},
    "Swish": {"Sigmoid": (), "Mul": (1,)},
    "Mish": {"Softplus": (), "Tanh": (), "Mul": ()},
    "Softmax": {"ReduceMax": (), "Sub": (), "Exp": (), "ReduceSum": (), "Div": ()},
    "LogSoftmax": {"Softmax": (), "Log": ()},
}


def odd_one_out(fused: ir.Node, run: Run, nodes: Sequence[ir.Node]) -> tuple[str, ir.Node] | None:
    """The one of `nodes` that has no place in the formula of `fused`, and what is odd about it."""
    formula = _FORMULAS.get(fused.op_type)
    if formula is _GELU and facts.attribute(fused, "approximate") == "tanh":
        formula = _TANH_GELU
    if formula is None or len(nodes) < 2:
        return None
    found = [(text, node) for node in nodes for text in _oddities(formula, run, node)]
    if len(found) != 1:
        return None
    return f"{found[0][0]}, which has no place in A's {fused.op_type}", found[0][1]


def _oddities(formula: Formula, run: Run, node: ir.Node) -> Iterator[str]:
    allowed = formula.get(node.op_type)
    if allowed is None:
        yield f"is {node.op_type}"
    elif allowed is not _ANY:
        for value in filter(facts.is_float, run.subject.constants(node)):
            array = facts.constant_of(value)
            if array is not None and array.size == 1:
                number = float(array.item())
                if not any(math.isclose(number, x, rel_tol=1e-3) for x in allowed):
                    yield f"has the constant {number:.6g}"
                elif node.op_type in ("Div", "Pow") and value is node.inputs[0] and number != 1:
                    yield f"has the constant {number:.6g} as its first input"
