"""`finetune --train auto` and `rank`'s promise on pretrained models, against a PyTorch search.

    python -m tools.benchmarks.tune_pretrained build/tuning

The search trains each block, and everything from each block on, with a new head, at each rate. Its
result is the best test accuracy of all those runs. Both sides have one thread, and are timed in CPU
seconds. Results are kept in the folder, so a run can be continued. It needs transformers,
scikit-learn, and Debian's `dataset-fashion-mnist` and `fortunes`.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import json
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

import graphtap as gt
from graphtap.engines import Runtime
from tools.benchmarks.pretrained import passages
from tools.benchmarks.rank_features import prepared, resized_vit
from tools.benchmarks.shifted_tasks import images

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# Each model's rates for the search, its reported tasks, and the task to tune the method on.
MODELS = {
    "resnet18": ((1e-4, 3e-4, 1e-3), ("fashion", "digits"), "inverted"),
    "vit": ((3e-5, 1e-4, 3e-4), ("fashion", "digits"), "inverted"),
    "minilm": ((3e-5, 1e-4, 1e-3), ("fortunes", "word order"), "reversed"),
}
BATCH = 32
_FORTUNES = ("computers", "politics", "science", "work", "definitions", "songs-poems")


class BasicBlock(nn.Module):
    def __init__(self, a: int, b: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(a, b, 3, b // a, 1, bias=False), nn.BatchNorm2d(b)
        self.conv2, self.bn2 = nn.Conv2d(b, b, 3, 1, 1, bias=False), nn.BatchNorm2d(b)
        shortcut = [] if a == b else [nn.Conv2d(a, b, 1, 2, bias=False), nn.BatchNorm2d(b)]
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18() -> nn.Module:
    """The body of timm's ResNet-18. timm itself needs torchvision."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    layers = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64))
    layers.update(relu=nn.ReLU(), maxpool=nn.MaxPool2d(3, 2, 1))
    for number, (a, b) in enumerate(itertools.pairwise((64, 64, 128, 256, 512)), 1):
        layers[f"layer{number}"] = nn.Sequential(BasicBlock(a, b), BasicBlock(b, b))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    net = nn.Sequential(layers)
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    net.load_state_dict({name: x for name, x in weights.items() if not name.startswith("fc.")})
    return net


class Classifier(nn.Module):
    """A pretrained body with a linear layer `fc` on its mean. `blocks` are the body's paths."""

    def __init__(self, name: str, size: int, classes: int) -> None:
        super().__init__()
        self.name = name
        if name == "resnet18":
            self.body = resnet18()
            self.blocks, width = [f"layer{n}" for n in range(1, 5)], 512
        else:
            import transformers

            kind = "AutoModel" if name == "minilm" else "AutoModelForImageClassification"
            net = getattr(transformers, kind).from_pretrained(
                MINILM if name == "minilm" else "google/vit-base-patch16-224",
                attn_implementation="eager",
            )
            self.body = net if name == "minilm" else resized_vit(net, size).vit
            lists = (n for n, m in self.body.named_modules() if isinstance(m, nn.ModuleList))
            path, width = next(lists), net.config.hidden_size
            self.blocks = [f"{path}.{n}" for n in range(net.config.num_hidden_layers)]
        self.fc = nn.Linear(width, classes)

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        if self.name == "resnet18":
            return self.fc(self.body(x))
        if mask is None:
            return self.fc(self.body(x).last_hidden_state[:, 0])
        tokens = self.body(input_ids=x, attention_mask=mask).last_hidden_state
        return self.fc((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def _texts(task: str, count: int) -> tuple[list[str], np.ndarray]:
    random = np.random.default_rng(0)
    if task == "fortunes":
        files = (Path("/usr/share/games/fortunes", name).read_text("latin-1") for name in _FORTUNES)
        groups = [random.permutation(text.split("\n%\n")) for text in files]
        labels = np.arange(count) % len(groups)
        return [str(groups[y][n // len(groups)]) for n, y in enumerate(labels)], labels
    change = random.permutation if task == "word order" else lambda words: words[::-1]
    pairs = zip(passages(count, 0, 12), labels := np.arange(count) % 2, strict=True)
    return [" ".join(change(text.split())) if y else text for text, y in pairs], labels


def samples(name: str, task: str, args: argparse.Namespace) -> tuple[dict, np.ndarray]:
    count = args.samples + args.tested
    if name == "minilm":
        from transformers import AutoTokenizer

        texts, y = _texts(task, count)
        options = {"truncation": True, "max_length": args.tokens, "padding": "max_length"}
        ids = AutoTokenizer.from_pretrained(MINILM)(texts, **options)
        return {key: np.array(ids[key]) for key in ("input_ids", "attention_mask")}, y
    x, y = (array[:count] for array in images("digits" if task == "digits" else "fashion"))
    return {"x": prepared(1 - x if task == "inverted" else x, name, args.size)}, y


def _extent(name: str, args: argparse.Namespace) -> int:
    return args.tokens if name == "minilm" else args.size


def exported(name: str, x: dict, args: argparse.Namespace) -> gt.Model:
    """The model with a head of 1,000 outputs, which graphtap has to replace."""
    path = args.cache / f"{name}-{_extent(name, args)}-classifier.onnx"
    if not path.exists():
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                Classifier(name, args.size, 1000).eval(),
                tuple(torch.tensor(array[:2]) for array in x.values()),
                path,
                dynamo=False,
                input_names=list(x),
                output_names=["logits"],
                dynamic_axes={key: {0: "batch"} for key in x},
            )
    return gt.Model(gt.load(path).source, Runtime(threads=1))


def search(name: str, train: tuple, test: tuple, seed: int, args: argparse.Namespace) -> dict:
    torch.manual_seed(seed)
    first, (x, y) = Classifier(name, args.size, int(train[1].max()) + 1).eval(), train
    x, y, blocks = [torch.tensor(a) for a in x.values()], torch.tensor(y), first.blocks
    choices = [[block] for block in blocks]
    choices += [] if args.single_blocks else [blocks[n:] for n in range(len(blocks) - 1)]
    seconds, reached = 0.0, {}
    for chosen, lr in itertools.product(choices, MODELS[name][0]):
        start, net = time.process_time(), copy.deepcopy(first).requires_grad_(False)
        own = [p for b in chosen for p in net.body.get_submodule(b).requires_grad_().parameters()]
        head = {"params": net.fc.requires_grad_().parameters(), "lr": 1e-3}
        optimiser = torch.optim.AdamW([{"params": own}, head], lr)
        epochs = (torch.randperm(len(y)).split(BATCH) for _ in itertools.count())
        for rows in itertools.islice(itertools.chain.from_iterable(epochs), args.steps):
            optimiser.zero_grad()
            nn.functional.cross_entropy(net(*(a[rows] for a in x)), y[rows]).backward()
            optimiser.step()
        seconds += time.process_time() - start
        with torch.no_grad():
            parts = zip(*(torch.tensor(a).split(100) for a in test[0].values()), strict=True)
            top = torch.cat([net(*part).argmax(1) for part in parts]).numpy()
        reached[f"{chosen[0]}..{chosen[-1]} at {lr:g}"] = 100 * float((top == test[1]).mean())
    best = max(reached, key=reached.get)
    return {"choice": best, "accuracy": reached[best], "seconds": seconds}


def _tested(tuned: gt.Model, test: tuple) -> float:
    return 100 * gt.evaluate(tuned, test).accuracy


def auto(model: gt.Model, train: tuple, test: tuple, seed: int) -> dict:
    start = time.process_time()
    tuned = gt.finetune(model, train, seed=seed)
    seconds, record = time.process_time() - start, tuned.training
    choice = next(note for note in record.notes if note.startswith("Trials chose"))
    return {
        "choice": f"{choice} {record.lr:g}",
        "accuracy": _tested(tuned, test),
        "seconds": seconds,
    }


def promise(model: gt.Model, train: tuple, test: tuple, seed: int) -> dict:
    ranking = gt.rank(model, train, purpose="finetune", seed=seed)
    best = ranking[0]
    tuned = gt.finetune(model, train, train=best.layer, lr=best.lr, seed=seed)
    found = {"expected": 100 * best.expected, "reached": _tested(tuned, test)}
    return {"choice": f"{best.layer} at {best.lr:g}", "decided": float(ranking.decided), **found}


def kept(path: Path, compute: Callable[..., dict], *arguments: object) -> dict:
    if not path.exists():
        path.write_text(json.dumps(compute(*arguments)))
    print(path.stem, path.read_text(), flush=True)
    return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="A folder for the models and the results.")
    parser.add_argument("--model", choices=MODELS, action="append", help="By default, all.")
    parser.add_argument("--task", action="append", help="By default, each model's reported two.")
    parser.add_argument("--tuning", action="store_true", help="Run the tasks to tune on instead.")
    parser.add_argument("--part", choices=["promise", "auto", "search"], action="append")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--size", type=int, default=112, help="The side of the images.")
    parser.add_argument("--tokens", type=int, default=32, help="The length of the texts.")
    parser.add_argument("--samples", type=int, default=500, help="How many to train on.")
    parser.add_argument("--tested", type=int, default=1000, help="How many to test on.")
    parser.add_argument("--steps", type=int, default=300, help="Of each run of the search.")
    parser.add_argument("--single-blocks", action="store_true", help="Search no ranges of blocks.")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    results: dict[str, list[dict]] = {
        part: [] for part in args.part or ("promise", "auto", "search")
    }
    for name in args.model or MODELS:
        for task in args.task or ([MODELS[name][2]] if args.tuning else MODELS[name][1]):
            x, y = samples(name, task, args)
            model = exported(name, x, args)
            for seed, (part, rows) in itertools.product(range(args.seeds), results.items()):
                halves = np.split(np.random.default_rng(seed).permutation(len(y)), [args.samples])
                data = [({key: a[own] for key, a in x.items()}, y[own]) for own in halves]
                case = f"{name}-{_extent(name, args)}-{task}-{args.samples}-{args.tested}"
                case += f"-{seed}-{part}"
                if part == "search":
                    path = args.cache / f"{case}-{args.steps}-{int(args.single_blocks)}.json"
                    rows.append(kept(path, search, name, *data, seed, args))
                else:
                    work = auto if part == "auto" else promise
                    rows.append(kept(args.cache / f"{case}.json", work, model, *data, seed))
    for part, rows in results.items():
        means = (f"{key} {np.mean([row[key] for row in rows]):.1f}" for key in list(rows[0])[1:])
        print(f"Means of {part}:", ", ".join(means))


if __name__ == "__main__":
    main()
