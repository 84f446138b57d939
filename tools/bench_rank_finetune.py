"""How much `gt.rank(purpose="finetune")` loses against brute force, and how long each takes.

Brute force trains every block in PyTorch, for 300 steps at each of two learning rates, and tests
on up to 2,000 other samples. It too computes the frozen part only once. Both sides run on one
thread, and are timed in CPU seconds. It needs scikit-learn and Debian's `dataset-fashion-mnist`.

    python tools/bench_rank_finetune.py CACHE
"""

from __future__ import annotations

import argparse
import copy
import json
import time
from pathlib import Path

import numpy as np
import torch
from shifted_tasks import REPORTED_SHIFTS, pretrained, task

RATES, STEPS, BATCH = (1e-3, 1e-2), 300, 32
METHODS = ("trials", "rgn", "snr", "fisher")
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


def main() -> None:
    import graphtap as gt
    from graphtap.engines import Runtime

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="A folder for the networks and brute force.")
    folder = parser.parse_args().cache
    folder.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    print(
        "network, shift: best block, its accuracy | chosen | points lost by", *METHODS, "| seconds"
    )
    rows = []
    for network, shift in CASES:
        truth, (x, y, *_) = brute_force(network, shift, folder), task(network, shift)
        best = {block: max(scores) for block, scores in truth["accuracy"].items()}
        data, chosen, seconds = gt.dataset(x, labels=y), [], []
        for by in METHODS:
            start = time.process_time()
            model = gt.Model(gt.load(folder / f"{network}.onnx")._source, Runtime(threads=1))
            chosen.append(gt.rank(model, data, purpose="finetune", by=by)[0].layer)
            seconds.append(time.process_time() - start)
        top = max(best, key=best.get)
        lost = [best[top] - best[block] for block in chosen]
        rows.append([*lost, seconds[0], truth["seconds"]])
        print(
            f"{network}, {shift}: {top} {best[top]:.1f} | {chosen[0]} |",
            *(f"{points:.1f}" for points in lost),
            f"| {seconds[0]:.1f} against {truth['seconds']:.1f}",
            flush=True,
        )
    *lost, ours, theirs = np.mean(rows, 0)
    print(
        "mean points lost:",
        *(f"{by} {points:.2f}" for by, points in zip(METHODS, lost, strict=True)),
    )
    print(f"trials take {ours / theirs:.0%} of brute force's time")


if __name__ == "__main__":
    main()
