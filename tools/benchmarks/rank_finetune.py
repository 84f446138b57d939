"""How much `gt.rank(purpose="finetune")` loses against brute force, and how long each takes.

Brute force trains every block in PyTorch, for 300 steps at each of two learning rates, and tests
on up to 2,000 other samples. It too computes the frozen part only once. Both sides run on one
thread, and are timed in CPU seconds. It needs scikit-learn and Debian's `dataset-fashion-mnist`.

    python -m tools.benchmarks.rank_finetune build/tuning
"""

from __future__ import annotations

import argparse
import copy
import json
import time
from pathlib import Path

import numpy as np
import torch

import graphtap as gt
from graphtap.engines import Runtime
from tools.benchmarks.shifted_tasks import REPORTED_SHIFTS, TUNING_SHIFTS, pretrained, task

RATES, STEPS, BATCH = (1e-3, 1e-2), 300, 32
TUNING_CASES = [(net, shift) for net in ("mlp", "lenet", "plain") for shift in TUNING_SHIFTS]
# The digits network meets every shift, and the two costlier ones take turns.
CASES = [("digits", shift) for shift in REPORTED_SHIFTS] + [
    (("residual", "transformer")[turn % 2], shift) for turn, shift in enumerate(REPORTED_SHIFTS)
]


def trained(tail: torch.nn.Sequential, x: torch.Tensor, y: torch.Tensor, lr: float):
    """A copy of `tail` with its first block fine-tuned."""
    tail = copy.deepcopy(tail).requires_grad_(False)
    optimiser = torch.optim.AdamW(tail[0].requires_grad_(True).parameters(), lr)
    rng, batches = np.random.default_rng(0), []
    while len(batches) < STEPS:
        batches += torch.tensor(rng.permutation(len(x))).split(BATCH)
    for rows in batches[:STEPS]:
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(tail(x[rows]), y[rows]).backward()
        optimiser.step()
    return tail


def brute_force(network: str, shift: str, folder: Path) -> dict:
    """The test accuracy of each block at each rate, and the seconds of training alone."""
    path = folder / f"brute-{network}-{shift}.json"
    if not path.exists():
        net, found = pretrained(network, folder), {"seconds": 0, "accuracy": {}}
        x, y, test_x, test_y = map(torch.tensor, task(network, shift))
        for index, (name, _) in enumerate(net.named_children()):
            start = time.process_time()
            tails = [trained(net[index:], x, y, lr) for lr in RATES]
            found["seconds"] += time.process_time() - start
            with torch.no_grad():
                right = [tail(test_x).argmax(1) == test_y for tail in tails]
                x, test_x = net[index](x), net[index](test_x)
            found["accuracy"][name] = [100 * r.float().mean().item() for r in right]
        path.write_text(json.dumps(found))
    return json.loads(path.read_text())


def compared(network: str, shift: str, folder: Path) -> dict[str, float]:
    """The points that each method loses, and more on the trials. Prints a line."""
    truth, (x, y, *_) = brute_force(network, shift, folder), task(network, shift)
    accuracy = {block: max(scores) for block, scores in truth["accuracy"].items()}
    best, data, row = max(accuracy, key=accuracy.get), gt.dataset(x, labels=y), {}
    for by in ("rgn", "snr", "fisher", "trials"):
        start = time.process_time()
        model = gt.Model(gt.load(folder / f"{network}.onnx").source, Runtime(threads=1))
        first = gt.rank(model, data, purpose="finetune", by=by, candidates=list(accuracy))[0]
        row[f"points lost by {by}"] = accuracy[best] - accuracy[first.layer]
    row |= {"seconds of trials": time.process_time() - start, "of brute force": truth["seconds"]}
    print(f"{network}, {shift}: {first.layer} for {best} |", *(f"{n:.1f}" for n in row.values()))
    return row


def promised(network: str, shift: str, folder: Path) -> dict[str, float]:
    """What the ranking expects, and what the command that it prints reaches. Prints a line."""
    pretrained(network, folder)
    x, y, test_x, test_y = task(network, shift)
    model = gt.Model(gt.load(folder / f"{network}.onnx").source, Runtime(threads=1))
    first = gt.rank(model, (x, y), purpose="finetune")[0]
    tuned = gt.finetune(model, (x, y), train=first.layer, lr=first.lr)
    expected, reached = 100 * first.expected, 100 * gt.evaluate(tuned, (test_x, test_y)).accuracy
    print(f"{network}, {shift}: {first.layer} | {expected:.1f} {reached:.1f}", flush=True)
    within = abs(expected - reached) <= 200 * first.error
    return {"expected": expected, "finetune reaches": reached, "share within two errors": within}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="A folder for the networks and brute force.")
    parser.add_argument("--tuning", action="store_true", help="Run the cases it was tuned on.")
    parser.add_argument("--promise", action="store_true", help="Check `expected` instead.")
    parser.add_argument("--network", help="Run only the cases of this one.")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    cases = [c for c in (TUNING_CASES if args.tuning else CASES) if args.network in (None, c[0])]
    rows = [(promised if args.promise else compared)(*case, args.cache) for case in cases]
    print("The means of those columns:")
    for title in rows[0]:
        print(f"  {title}: {np.mean([row[title] for row in rows]):.2f}")


if __name__ == "__main__":
    main()
