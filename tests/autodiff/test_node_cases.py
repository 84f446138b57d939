"""One of ONNX's own node cases for each operator. tools/coverage/gradients.py checks them all."""

import functools

import pytest

from graphtap.graph.operators import named
from harness.finite_differences import FLOAT32_EVALUATOR, NEWEST_OPSET, NotRunnable
from harness.node_cases import as_case, check
from tests.test_node_cases import all_cases

PARTS = 4
# The runtime has no kernel for these at the opset of their case.
NOT_RUNNABLE = named("GlobalLpPool OptionalGetElement RoiAlign SwiGLU")
# Nothing evaluates these cases in float64, so they are compared at a looser tolerance.
IN_FLOAT32 = named("Acosh DFT Erf GroupNormalization LayerNormalization LinearAttention")


@functools.cache
def one_of_each():
    found = {}
    for loaded in all_cases():
        plain = len(loaded.model.graph.node) == 1 and "_expanded" not in loaded.name
        fresh = loaded.model.graph.node[-1].op_type not in found
        if plain and fresh and loaded.model.opset_import[0].version <= NEWEST_OPSET:
            case = as_case(loaded)
            found |= {} if case.exempt else {case.operator: case}
    return [found[operator] for operator in sorted(found)]


@pytest.mark.parametrize("part", range(PARTS))
def test_gradients_match_differences(part):
    cases, evaluators = one_of_each()[part::PARTS], {}
    for case in cases:
        try:
            evaluators[case.operator] = check(case, [("static", True)]).evaluator
        except NotRunnable:
            evaluators[case.operator] = None
        except Exception as error:
            error.add_note(case.name)
            raise
    assert len(cases) > 25
    assert {op for op, used in evaluators.items() if used is None} <= NOT_RUNNABLE
    assert {op for op, used in evaluators.items() if used == FLOAT32_EVALUATOR} <= IN_FLOAT32
