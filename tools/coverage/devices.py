"""Holds gradients on a device to the CPU's, on ONNX's node cases, and prints the counts.

python -m tools.coverage.devices webgpu|openvino|cuda [--each N] [CASE_OR_OPERATOR...]
"""

import argparse
import multiprocessing
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from harness.device_cases import (
    FAILED,
    NO_REFERENCE,
    RIGHT,
    WITH_CPU,
    WRONG,
    Verdict,
    compare,
    rule_cases,
    sample,
)

CRASHED = "The process crashed"
DEVICES = {
    "webgpu": {"device": "webgpu"},
    "openvino": {"provider": "openvino"},
    "cuda": {"device": "cuda"},
}


def verdicts(cases, device):
    """Each case with its verdict. They run in another process, since a provider may crash."""
    cases = iter(cases)
    while True:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            for case in cases:
                try:
                    yield case, worker.submit(compare, case, device).result()
                except BrokenProcessPool:
                    yield case, Verdict(CRASHED)
                    break
            else:
                return


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", choices=DEVICES)
    parser.add_argument("only", nargs="*", help="names of cases or of operators")
    parser.add_argument("--each", type=int, help="at most this many cases of each operator")
    args = parser.parse_intermixed_args()
    cases = sample(args.each) if args.each else rule_cases()
    chosen = [c for name, c in cases.items() if not args.only or {name, c.operator} & {*args.only}]
    counts = defaultdict(Counter)
    for case, verdict in verdicts(chosen, DEVICES[args.device]):
        ran = " ".join(sorted(verdict.operators))
        print(case.name, verdict.outcome, verdict.detail, ran, sep="\t", file=sys.stderr)
        counts[verdict.outcome][case.operator] += 1
    print("| Outcome | Cases | By operator |\n| --- | ---: | --- |")
    for outcome in (RIGHT, WITH_CPU, WRONG, FAILED, CRASHED, NO_REFERENCE):
        named = ", ".join(f"{name} {count}" for name, count in sorted(counts[outcome].items()))
        print(f"| {outcome} | {counts[outcome].total()} | {named} |")
    return any(counts[outcome] for outcome in (WRONG, FAILED, CRASHED))


if __name__ == "__main__":
    sys.exit(main())
