"""Holds gradients on a device to the CPU's, and prints the counts.

python -m tools.coverage.devices webgpu|openvino|cuda [--drawn] [--each N] [CASE_OR_OPERATOR...]

It takes ONNX's node cases, or with `--drawn` the cases of the rules' tests in tests/autodiff. Those
are recorded in build/ by the first run, which needs the `test` extra.
"""

import argparse
import multiprocessing
import pickle
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from harness.device_cases import (
    DEVICES,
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
ROOT = Path(__file__).resolve().parents[2]
RECORDED = ROOT / "build" / "drawn_cases.pickle"
RULE_TESTS = (
    "attention chains control convolution elementwise fourier fused linear movement "
    "normalisation_spatial padding pooling recurrent reductions resize sampling shape_workarounds "
    "shortcuts"
)


def drawn_cases():
    if not RECORDED.exists():
        RECORDED.parent.mkdir(exist_ok=True)
        files = [f"tests/autodiff/test_{name}.py" for name in RULE_TESTS.split()]
        plugin = ["-p", "harness.drawn_cases", f"--record-cases={RECORDED}"]
        # The tests whose models have no float32 form fail, and give no case.
        command = [sys.executable, "-m", "pytest", "-q", "--tb=no", *plugin, *files]
        subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=False)
    return {case.name: case for case in pickle.loads(RECORDED.read_bytes())}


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
    parser.add_argument("--drawn", action="store_true", help="the cases of the rules' tests")
    args = parser.parse_intermixed_args()
    cases = drawn_cases() if args.drawn else rule_cases()
    cases = sample(args.each, cases) if args.each else cases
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
