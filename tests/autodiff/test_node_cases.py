"""One of ONNX's own node cases for each operator. tools/gradient_coverage.py checks them all."""

import functools

import pytest

from harness.finite_differences import NEWEST_OPSET, NotRunnable
from harness.node_cases import as_case, check
from tests.test_node_cases import all_cases

PARTS = 4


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
    cases, checked = one_of_each()[part::PARTS], 0
    for case in cases:
        try:
            check(case, [("static", True)])
        except NotRunnable:
            continue
        except Exception as error:
            error.add_note(case.name)
            raise
        checked += 1
    assert checked > max(25, 0.85 * len(cases))
