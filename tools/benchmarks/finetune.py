"""How closely twenty steps of `gt.finetune` follow PyTorch's, and how long a step takes in each.

Both start from the same weights, see the same batches of inverted images, and run on one thread.

    python -m tools.benchmarks.finetune build/tuning
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import numpy as np
import torch

import graphtap as gt
from graphtap.engines import Runtime
from tools.benchmarks.shifted_tasks import pretrained, task

OPTIMISERS = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


def compare(network: str, optimiser: str, folder: Path) -> None:
    net, (x, y, *_) = pretrained(network, folder), task(network, "inverted", 320)
    model = gt.Model(gt.load(folder / f"{network}.onnx").source, Runtime(threads=1))
    # The export folded each batch normalisation into its convolution, so the same is done here.
    for block in net.modules():
        if isinstance(block, torch.nn.Sequential) and len(block) > 1:
            conv, norm = list(block)[:2]
            if isinstance(norm, torch.nn.BatchNorm2d):
                block[0] = torch.nn.utils.fuse_conv_bn_eval(conv, norm)
                block[1] = torch.nn.Identity()
    batches, ours, theirs, losses = [], [], [], []
    gt.finetune(
        model,
        gt.dataset(x, labels=y),
        train="block2",
        optimizer=optimiser,
        lr=1e-3,
        epochs=2,
        validation=0,
        callbacks=[batches.append, lambda _: ours.append(time.process_time())],
    )
    trained = net.requires_grad_(False).block2.requires_grad_(True).parameters()
    steps = OPTIMISERS[optimiser](trained, lr=1e-3)
    for batch in batches:
        steps.zero_grad()
        scores = net(torch.tensor(x[batch.ids]))
        loss = torch.nn.functional.cross_entropy(scores, torch.tensor(y[batch.ids]))
        loss.backward()
        steps.step()
        losses.append(loss.item())
        theirs.append(time.process_time())
    gap = np.abs(np.array([batch.loss.mean() for batch in batches]) - losses).max()
    mine, peer = (1000 * np.median(np.diff(times)) for times in (ours, theirs))
    print(f"{network}, {optimiser}: losses within {gap:.0e}; {mine:.1f} ms against {peer:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="A folder for the networks.")
    folder = parser.parse_args().cache
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for network in ("plain", "residual", "transformer"):
        for optimiser in OPTIMISERS:
            compare(network, optimiser, folder)


if __name__ == "__main__":
    main()
