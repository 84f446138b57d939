"""Times every value and gradient of Gluon's ResNet-18 on both engines. It needs mxnet.

python -m tools.benchmarks.mxnet_engines [--batch 8] [--rounds 7]

The engines take turns, on seeded weights, and the medians are compared.
"""

import argparse
import statistics
import sys
import time

import numpy as np

import graphtap as gt
from harness.mxnet_networks import kinks, seeded, switched, vision, worst
from harness.mxnet_reference import ENGINES


def check(model: gt.Model, lowered: gt.Result, real: gt.Result) -> None:
    """Gradients are held to 1e-3 on the samples that meet no kink, and to 5e-2 on all."""
    met = [kinks(lowered.grads[n], real.grads[n]).any((1, 2, 3)) for n in switched(model)]
    clean = ~np.any(met, axis=0)
    values, grads = worst(lowered.values, real.values)[0], worst(lowered.grads, real.grads)[0]
    tight = worst(*({n: g[clean] for n, g in r.grads.items()} for r in (lowered, real)))[0]
    print(f"{len(real.values)} values, at most {values:.0e} apart")
    print(f"{len(real.grads)} gradients, at most {grads:.0e} apart")
    print(f"{clean.sum()} of {len(clean)} samples meet no kink, and are at most {tight:.0e} apart")
    if not (values < 1e-4 and tight < 1e-3 and grads < 5e-2):
        sys.exit("The engines did not compute the same.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    symbol, x, weights = seeded(vision.resnet18_v1(), (options.batch, 3, 224, 224))
    labels = np.arange(options.batch) % 1000
    model = gt.load(symbol, x, weights=weights)
    taps = {e: gt.load(model, engine=e).tap(grad=gt.CrossEntropy()) for e in ENGINES}
    check(model, *(tap(x, labels=labels) for tap in taps.values()))
    seconds = {engine: [] for engine in taps}
    for _ in range(options.rounds):
        for engine, tap in taps.items():
            start = time.perf_counter()
            tap(x, labels=labels)
            seconds[engine].append(time.perf_counter() - start)
    medians = {engine: statistics.median(times) for engine, times in seconds.items()}
    for engine, times in seconds.items():
        print(f"{engine:12}{medians[engine]:.3f} s ({min(times):.3f} to {max(times):.3f})")
    print(f"onnxruntime is {medians['mxnet'] / medians['onnxruntime']:.2f}× as fast")


if __name__ == "__main__":
    main()
