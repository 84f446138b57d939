"""`finetune --train auto` and `rank`'s promise on pretrained models, against a PyTorch search.

    python -m tools.benchmarks.tune_pretrained build/tuning

The search trains each third of the blocks, the last two thirds, and all of them, at three rates.
A run has a new head, fused AdamW, a warm-up and a linear decay. The search's result is the best
test accuracy of those 15 runs, and its time leaves out the testing. Both sides have one thread and
the same batch size, and are timed in CPU seconds. Results are kept in the folder, so a run can be
continued. It needs transformers, scikit-learn, and Debian's `dataset-fashion-mnist` and `fortunes`.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import nn

import graphtap as gt
from graphtap.engines import Runtime
from tools.benchmarks.pretrained import passages
from tools.benchmarks.pretrained_classifiers import MINILM, Classifier
from tools.benchmarks.rank_features import prepared
from tools.benchmarks.shifted_tasks import images

# The side of each model's images, or the length of its texts.
SIZES = {"resnet18": 32, "vit": 48, "minilm": 12}
RATES = {"resnet18": (3e-4, 1e-3, 3e-3), "vit": (1e-4, 3e-4, 1e-3), "minilm": (1e-4, 3e-4, 1e-3)}
# The tasks to report, and those to work on the method with.
IMAGE_TASKS = ("fashion", "digits"), ("letters", "upside down")
TEXT_TASKS = ("fortunes", "word order"), ("other fortunes", "reversed")
BATCH, HEAD_RATE = 16, 3e-3
_FORTUNES = {
    "fortunes": ("computers", "politics", "science", "work", "definitions", "songs-poems"),
    "other fortunes": ("art", "linux", "men-women", "wisdom", "zippy"),
}


def _texts(task: str, count: int) -> tuple[list[str], np.ndarray]:
    random = np.random.default_rng(0)
    if task in _FORTUNES:
        files = (Path("/usr/share/games/fortunes", n).read_text("latin-1") for n in _FORTUNES[task])
        groups = [random.permutation(text.split("\n%\n")) for text in files]
        labels = np.arange(count) % len(groups)
        return [str(groups[y][n // len(groups)]) for n, y in enumerate(labels)], labels
    change = random.permutation if task == "word order" else lambda words: words[::-1]
    pairs = zip(passages(count, 0, 12), labels := np.arange(count) % 2, strict=True)
    return [" ".join(change(text.split())) if y else text for text, y in pairs], labels


def _images(task: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    if task == "upside down":
        x, y = (array[-count:] for array in images("fashion"))
        return 1 - x[:, :, ::-1], y
    if task != "letters":
        return tuple(array[:count] for array in images(task))
    random, pictures, labels = np.random.default_rng(0), [], np.arange(count) % 12
    for label in labels:
        picture, font = Image.new("L", (28, 28)), ImageFont.load_default(random.uniform(15, 26))
        letter = random.choice([chr(ord("a") + label), chr(ord("A") + label)])
        ImageDraw.Draw(picture).text(tuple(random.uniform(11, 17, 2)), letter, 255, font, "mm")
        turned = np.asarray(picture.rotate(random.uniform(-25, 25), Image.Resampling.BILINEAR))
        pictures.append(turned / 255 + 0.05 * random.standard_normal(turned.shape))
    return np.array(pictures, np.float32)[:, None], labels


def samples(name: str, task: str, count: int) -> tuple[dict, np.ndarray]:
    if name != "minilm":
        x, y = _images(task, count)
        return {"x": prepared(x, name, SIZES[name])}, y
    from transformers import AutoTokenizer

    texts, y = _texts(task, count)
    options = {"truncation": True, "max_length": SIZES[name], "padding": "max_length"}
    ids = AutoTokenizer.from_pretrained(MINILM)(texts, **options)
    return {key: np.array(ids[key]) for key in ("input_ids", "attention_mask")}, y


def exported(name: str, x: dict, folder: Path) -> gt.Model:
    """The model with a head of 1,000 outputs, which graphtap has to replace."""
    path = folder / f"{name}-{SIZES[name]}-classifier.onnx"
    if not path.exists():
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                Classifier(name, SIZES[name], 1000).eval(),
                tuple(torch.tensor(array[:2]) for array in x.values()),
                path,
                dynamo=False,
                input_names=list(x),
                output_names=["logits"],
                dynamic_axes={key: {0: "batch"} for key in x},
            )
    return gt.Model(gt.load(path).source, Runtime(threads=1))


def _train_in_pytorch(net: nn.Module, blocks: list, lr: float, train: tuple, epochs: int) -> None:
    x, y = [torch.tensor(array) for array in train[0].values()], torch.tensor(train[1])
    net.requires_grad_(False)
    own = [p for b in blocks for p in net.body.get_submodule(b).requires_grad_().parameters()]
    head = {"params": net.fc.requires_grad_().parameters(), "lr": HEAD_RATE}
    optimiser = torch.optim.AdamW([{"params": own}, head], lr, fused=True)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(y)).split(BATCH)]
    steps = len(batches)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps))
    )
    for rows in batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(*(array[rows] for array in x)), y[rows]).backward()
        optimiser.step()
        schedule.step()


def search(name: str, train: tuple, test: tuple, seed: int, epochs: int) -> dict:
    torch.manual_seed(seed)
    first = Classifier(name, SIZES[name], int(train[1].max()) + 1).eval()
    a, b, c = (part.tolist() for part in np.array_split(first.blocks, 3))
    seconds, reached = 0.0, {}
    for blocks, lr in itertools.product([a, b, c, b + c, a + b + c], RATES[name]):
        net, start = copy.deepcopy(first), time.process_time()
        _train_in_pytorch(net, blocks, lr, train, epochs)
        seconds += time.process_time() - start
        with torch.no_grad():
            parts = zip(*(torch.tensor(x).split(100) for x in test[0].values()), strict=True)
            top = torch.cat([net(*part).argmax(1) for part in parts]).numpy()
        reached[f"{blocks[0]}..{blocks[-1]} at {lr:g}"] = 100 * float((top == test[1]).mean())
    best = max(reached, key=reached.get)
    return {"choice": best, "accuracy": reached[best], "seconds": seconds, "runs": reached}


def _tested(tuned: gt.Model, test: tuple) -> float:
    return 100 * gt.evaluate(tuned, test).accuracy


def auto(model: gt.Model, train: tuple, test: tuple, seed: int, blocks: str = "auto") -> dict:
    start = time.process_time()
    tuned = gt.finetune(model, gt.dataset(train, batch_size=BATCH), train=blocks, seed=seed)
    seconds, record = time.process_time() - start, tuned.training
    choice = f"{record.trained[0]}.. at {record.lr:g}"
    return {"choice": choice, "accuracy": _tested(tuned, test), "seconds": seconds}


def promise(model: gt.Model, train: tuple, test: tuple, seed: int) -> dict:
    data = gt.dataset(train, batch_size=BATCH)
    ranking = gt.rank(model, data, purpose="finetune", seed=seed)
    best = ranking[0]
    tuned = gt.finetune(model, data, train=best.layer, lr=best.lr, seed=seed)
    found = {"expected": 100 * best.expected, "reached": _tested(tuned, test)}
    return {"choice": f"{best.layer} at {best.lr:g}", "decided": float(ranking.decided), **found}


def kept(path: Path, compute: Callable[..., dict], *arguments: object) -> dict:
    """A result's numbers. The whole of it is kept at `path`."""
    if not path.exists():
        path.write_text(json.dumps(compute(*arguments)))
    result = json.loads(path.read_text())
    numbers = {key: round(x, 2) for key, x in result.items() if isinstance(x, float)}
    print(path.stem, result["choice"], numbers, flush=True)
    return numbers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="A folder for the models and the results.")
    parser.add_argument("--model", choices=SIZES, action="append", help="By default, all.")
    parser.add_argument("--tuning", action="store_true", help="Run the tasks to tune on instead.")
    parser.add_argument("--part", choices=["auto", "search", "promise"], action="append")
    parser.add_argument("--train", default="auto", help="Blocks to name, in the part `auto`.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--samples", type=int, default=256, help="How many to train on.")
    parser.add_argument("--tested", type=int, default=800, help="How many to test on.")
    parser.add_argument("--epochs", type=int, default=5, help="Of each run of the search.")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    results: dict[str, list[dict]] = {part: [] for part in args.part or ("auto", "search")}
    for seed, name in itertools.product(range(args.seeds), args.model or SIZES):
        for task in (TEXT_TASKS if name == "minilm" else IMAGE_TASKS)[args.tuning]:
            x, y = samples(name, task, args.samples + args.tested)
            halves = np.split(np.random.default_rng(seed).permutation(len(y)), [args.samples])
            data = [({key: a[own] for key, a in x.items()}, y[own]) for own in halves]
            for part, rows in results.items():
                case = f"{name}-{task}-{args.samples}-{args.tested}-{seed}-{part}"
                if part == "search":
                    path = args.cache / f"{case}-{args.epochs}.json"
                    rows.append(kept(path, search, name, *data, seed, args.epochs))
                    continue
                given = exported(name, x, args.cache), *data, seed
                if part == "auto":
                    path = args.cache / f"{case.removesuffix(part)}{args.train}.json"
                    rows.append(kept(path, auto, *given, args.train))
                else:
                    rows.append(kept(args.cache / f"{case}.json", promise, *given))
    for part, rows in results.items():
        means = (f"{key} {np.mean([row[key] for row in rows]):.1f}" for key in rows[0])
        print(f"Means of {part}:", ", ".join(means))


if __name__ == "__main__":
    main()
