"""Checks gradients on ONNX's own node test cases, and prints the table for the docs.

python -m tools.gradient_coverage [OPERATOR...]
"""

import sys
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import graphtap as gt
from tests.autodiff.checking import NotRunnable, check_model, is_float

COLUMNS = ["Right", "Needs ranks", "Left", "Not runnable"]
# What the model declares of its inputs' shapes, and whether those without a gradient are constants.
VARIANTS = [("static", True), ("dynamic", False), ("unknown", False)]
# These cases write out the body of another's function. They are long, so take one variant.
BODIES = "(function bodies)"
# Float inputs that are settings or indices, by position. The standard gives them no gradient.
SETTINGS = {
    "Dropout": {1},
    "MelWeightMatrix": {3, 4},
    "OneHot": {0, 1},
    "Range": {1},
    "Resize": {1, 2},
    "Upsample": {1},
    "CastLike": {1},
    "RoiAlign": {1},
}
# Their outputs are random or constant almost everywhere, or use the straight-through estimator.
NOT_DIFFERENTIABLE = {
    *("Bernoulli", "RandomNormalLike", "RandomUniformLike", "EyeLike"),
    *("Ceil", "Floor", "Round", "Sign", "Hardmax", "BitCast"),
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
}


@dataclass
class Case:
    name: str
    operator: str
    model: onnx.ModelProto
    feeds: dict
    wrt: list


def cases():
    """The cases that have a float input and a float output, in the default domain."""
    with warnings.catch_warnings(action="ignore"):
        loaded = load_model_tests(kind="node")
    for case in loaded:
        graph = case.model.graph
        inputs, outputs = ([_array(x) for x in arrays] for arrays in case.data_sets[0])
        feeds = {value.name: x for value, x in zip(graph.input, inputs, strict=False)}
        node = graph.node[-1]
        # An expanded case is another's function body, written out.
        operator = BODIES if "_expanded" in case.name else node.op_type
        settings = {x for n in graph.node for x in _settings(n)}
        wrt = [name for name, x in feeds.items() if is_float(x) and name not in settings]
        plain = not any(n.domain or n.op_type in NOT_DIFFERENTIABLE for n in graph.node)
        if plain and wrt and any(map(is_float, outputs)):
            yield Case(case.name, operator, case.model, feeds, wrt)


def _settings(node):
    return [x for i, x in enumerate(node.input) if i in SETTINGS.get(node.op_type, ())]


def _array(x):
    if isinstance(x, onnx.TensorProto):
        return numpy_helper.to_array(x)
    return np.asarray(x) if isinstance(x, np.generic) else x


def check(case, variants=VARIANTS):
    """Check a case in its own type. Returns the name of the evaluator that it was checked by."""
    dtype = case.feeds[case.wrt[0]].dtype.type
    return check_model(case.model, case.feeds, case.wrt, [(dtype, *v) for v in variants])


def verdict(case):
    """The case's column in the table, and its evaluator or else its error."""
    try:
        return "Right", check(case, VARIANTS[1:2] if case.operator == BODIES else VARIANTS)
    except NotRunnable:
        return "Not runnable", ""
    except gt.GraphtapError as error:
        reason = str(error)
    except AssertionError as error:
        return "Left", f"a wrong number: {error}"
    try:
        check(case, VARIANTS[:-1])
    except (gt.GraphtapError, AssertionError) as error:
        return "Left", str(error)
    return "Needs ranks", reason


def main(operators):
    counts, evaluators, remarks = defaultdict(Counter), Counter(), []
    for case in sorted(cases(), key=lambda case: case.operator == BODIES):
        if operators and case.operator not in operators:
            continue
        column, detail = verdict(case)
        print(case.name, case.operator, column, repr(detail[:300]), sep="\t", file=sys.stderr)
        counts[case.operator][column] += 1
        if column == "Right":
            evaluators[detail] += 1
        elif detail:
            remarks.append(f"- {column}, `{case.name}`: {' '.join(detail.split())[:240]}")
    total = sum(counts.values(), Counter())
    print(f"onnx {onnx.__version__}, onnxruntime {onnxruntime.__version__}.", end=" ")
    print("Evaluators:", "; ".join(f"{name}: {n}" for name, n in evaluators.most_common()))
    print(f"\n| Operator | {' | '.join(COLUMNS)} |\n| --- |{' ---: |' * len(COLUMNS)}")
    for name, row in [*sorted(counts.items()), ("**All**", total)]:
        print(f"| {name} | {' | '.join(str(row[column] or '') for column in COLUMNS)} |")
    print("", *remarks, sep="\n")
    return bool(total["Left"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
