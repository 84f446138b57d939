"""Checks gradients on all of ONNX's node test cases, and prints the tables for the docs.

python -m tools.coverage.gradients [OPERATOR...]
"""

import sys
import warnings
from collections import Counter, defaultdict

import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests

import graphtap as gt
from harness.finite_differences import NEWEST_OPSET, NoSlope, NotRunnable, agree
from harness.node_cases import BODIES, VARIANTS, as_case, check
from harness.onnx_models import run_plain

RIGHT, WRONG, REFUSED = "Right", "A wrong number", "Refused"
RIGHT_IF_OLDER = "Right at an older opset; the runtime has no kernel at its own"


def verdict(case):
    """The outcome of a case, and what it was compared with or else the error."""
    if case.exempt:
        return case.exempt, ""
    own = case.model.opset_import[0].version
    for opset in [own, *(older for older in (NEWEST_OPSET, 21) if older < own)]:
        case.model.opset_import[0].version = opset
        if opset != own and not _gives_what_is_published(case):
            continue
        try:
            coverage = check(case, VARIANTS[1:2] if case.operator == BODIES else VARIANTS)
            skipped = f" in {len(coverage.tolerances)} variants only" if coverage.skipped else ""
            return RIGHT if opset == own else RIGHT_IF_OLDER, coverage.evaluator + skipped
        except NoSlope as error:
            return "Its result jumps, or is no number, wherever differences were taken", str(error)
        except NotRunnable as error:
            reason = str(error)
        except gt.GraphtapError as error:
            return REFUSED, str(error)
        except AssertionError as error:
            return WRONG, str(error)
    if own > NEWEST_OPSET:
        return f"It needs opset {own}, which the runtime does not have", reason
    return "The runtime cannot run its forward pass", reason


def _gives_what_is_published(case):
    try:
        return agree(run_plain(case.model, case.feeds, optimise=False), case.expected)
    except Exception:
        return False


def _named(counts):
    return ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))


def main(operators):
    counts, evaluators, failures = defaultdict(Counter), Counter(), []
    with warnings.catch_warnings(action="ignore"):
        cases = [as_case(loaded) for loaded in load_model_tests(kind="node")]
    for case in sorted(cases, key=lambda case: case.operator == BODIES):
        if operators and case.operator not in operators:
            continue
        outcome, detail = verdict(case)
        detail = " ".join(detail.split())[:300]
        print(case.name, case.operator, outcome, detail, sep="\t", file=sys.stderr)
        counts[outcome][case.operator] += 1
        if outcome in (RIGHT, RIGHT_IF_OLDER):
            evaluators[detail] += 1
        elif outcome in (WRONG, REFUSED):
            failures.append(f"- {outcome}, `{case.name}`: {detail}")
    print(f"onnx {onnx.__version__}, onnxruntime {onnxruntime.__version__}.")
    print(f"Differences were taken by: {_named(evaluators)}.")
    print("\n| Outcome | Cases | By operator |\n| --- | ---: | --- |")
    for outcome in dict.fromkeys([RIGHT, RIGHT_IF_OLDER, WRONG, REFUSED, *sorted(counts)]):
        print(f"| {outcome} | {counts[outcome].total()} | {_named(counts[outcome])} |")
    print("", *failures, sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
