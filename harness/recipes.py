"""The recipes of docs/examples/expression-recipes.md, each beside the same work in PyTorch.

The functions are read from that page. The tests run them on small models, and
`tools/benchmarks/recipes.py` on pretrained ones.
"""

import ast
import contextlib
import functools
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

import graphtap as gt
from harness.architectures import counterparts, export

PAGE = Path(__file__).resolve().parents[1] / "docs" / "examples" / "expression-recipes.md"
BLOCKS = re.findall(r"^```python\n(.*?)^```$", PAGE.read_text(encoding="utf-8"), re.M | re.S)


@functools.cache
def page():
    """The functions that the page defines."""
    names = {"np": np, "gt": gt}
    functions = [n for b in BLOCKS for n in ast.parse(b).body if isinstance(n, ast.FunctionDef)]
    exec(compile(ast.Module(functions, []), str(PAGE), "exec"), names)
    return SimpleNamespace(**names)


class Subject:
    """A Hugging Face ResNet or GPT-2 in PyTorch and in graphtap, with two batches and labels."""

    def __init__(self, network, x, other, path):
        self.network, self.x, self.other, self.path = network.requires_grad_(False), x, other, path
        if not path.exists():
            export(network, x, path, "tracer")
        self.model, self.is_text = gt.load(path), not x.is_floating_point()
        self.stored = counterparts(network, path)
        kinds = ("GPT2Block", "ResNetBottleNeckLayer")
        self.blocks = [n for n, m in network.named_modules() if type(m).__name__ in kinds]
        self.start = "net.transformer.wte" if self.is_text else "x"
        logits = network(x)
        self.labels = torch.randint(logits.shape[-1], logits.shape[:-1])

    def feeds(self, more=(), x=None):
        return {"x": (self.x if x is None else x).numpy(), **dict(more)}

    def last(self, logits):
        """The logits of each sample's answer."""
        return logits[:, -1] if self.is_text else logits

    def weight(self, name):
        """The expression for a parameter, laid out as PyTorch has it."""
        stored, transposed = self.stored[name][-1]
        return self.model[stored].T if transposed else self.model[stored]

    def forward(self, x, layers=(), patch=None, until=None, grad=False):
        """The logits, and the output of each layer. The pass stops after the layer `until`."""
        kept, handles = {}, []

        def hook(name, module, inputs, y):
            h = y[0] if isinstance(y, tuple) else y
            h = patch(h) if patch else h
            kept[name] = h.requires_grad_() if grad else h
            if name == until:
                raise StopIteration
            return (h, *y[1:]) if isinstance(y, tuple) else h

        for name in layers:
            if name == "x":
                x = kept["x"] = x.detach().requires_grad_()
            else:
                module = self.network.get_submodule(name)
                handles.append(module.register_forward_hook(functools.partial(hook, name)))
        logits = None
        with contextlib.suppress(StopIteration):
            logits = self.network(x)
        for handle in handles:
            handle.remove()
        return logits, kept


def _cross_entropy(logits, labels):
    return functional.cross_entropy(logits.movedim(-1, 1), labels, reduction="none")


# Each recipe compiles, and gives two functions that should return the same list of arrays.
def adversarial(s):
    tap = page().attack(s.model, s.model[s.start], s.model["y"], 2.0)

    def peer():
        logits, kept = s.forward(s.x, [s.start], grad=True)
        loss = _cross_entropy(logits, s.labels)
        [slope] = torch.autograd.grad(loss.sum(), kept[s.start])
        return [2 * functional.normalize(slope.flatten(1)).view_as(slope), loss.detach()]

    def ours():
        values = tap(s.feeds({"labels": s.labels.numpy()})).values
        return [values["step"], values["loss"]]

    return ours, peer


def style(s):
    layers, axis = s.blocks[:: max(len(s.blocks) // 3, 1)][:3], -1 if s.is_text else 1
    measure, distance = page().style(s.model, s.model[s.start], layers, axis)

    def grams(kept):
        rows = [kept[name].movedim(axis, 1).flatten(2) for name in layers]
        return [r @ r.mT / r.shape[2] for r in rows]

    def peer():
        wanted = grams(s.forward(s.other, layers, until=layers[-1])[1])
        kept = s.forward(s.x, [s.start, *layers], until=layers[-1], grad=True)[1]
        loss = sum(((a - b) ** 2).mean((1, 2)) for a, b in zip(grams(kept), wanted, strict=True))
        return [loss.detach(), *torch.autograd.grad(loss.sum(), kept[s.start])]

    def ours():
        values = distance(s.feeds(measure(s.other.numpy()).values)).values
        return [values["loss"], values["slope"]]

    return ours, peer


def steering(s):
    layer = s.blocks[(len(s.blocks) - 1) // 2]
    sizes = s.model[layer].shape
    shape = (sizes[-1],) if s.is_text else (sizes[1], 1, 1)
    tap = page().steering(s.model, layer, shape, s.last(s.model["y"]).log_softmax()[:, 1])
    vector = torch.randn(shape) / 10

    def peer():
        v = vector.clone().requires_grad_()
        score = s.last(s.forward(s.x, [layer], patch=lambda h: h + v)[0]).log_softmax(-1)[:, 1]
        return [score.detach(), *torch.autograd.grad(score.sum(), v)]

    def ours():
        values = tap(s.feeds({"vector": vector.numpy()})).values
        return [values["score"], values["slope"]]

    return ours, peer


def logit_lens(s):
    net = s.network.net
    if s.is_text:
        names = [f"net.transformer.{name}" for name in ("ln_f.weight", "ln_f.bias", "wte.weight")]
        scale, bias, table = map(s.weight, names)
        layers, head = s.blocks, page().language_head(scale, bias, table.T)
    else:
        weight, bias = s.weight("net.classifier.1.weight"), s.weight("net.classifier.1.bias")
        layers = [name for name in s.blocks if s.model[name].shape[1] == weight.shape[1]]

        def head(h):
            return h.mean((2, 3)) @ weight.T + bias

    tap = page().logit_lens(s.model, layers, head)

    def own_head(h):
        if s.is_text:
            return net.lm_head(net.transformer.ln_f(h[:, -1]))
        return net.classifier(h.mean((2, 3)))

    def peer():
        kept = s.forward(s.x, layers, until=layers[-1])[1]
        return [own_head(kept[name]).log_softmax(-1) for name in layers]

    return lambda: [*tap(s.feeds()).values.values()], peer


def attribution_patching(s):
    logits = s.last(s.model["y"])
    clean, effects = page().attribution(s.model, s.blocks, logits[:, 0] - logits[:, 1])

    def peer():
        donor = s.forward(s.other, s.blocks, until=s.blocks[-1])[1]
        y, kept = s.forward(s.x, s.blocks, grad=True)
        slopes = torch.autograd.grad((s.last(y)[:, 0] - s.last(y)[:, 1]).sum(), [*kept.values()])
        pairs = zip(s.blocks, slopes, strict=True)
        return [
            torch.stack([((donor[n] - kept[n].detach()) * g).flatten(1).sum(1) for n, g in pairs])
        ]

    def ours():
        return [np.stack([*effects(s.feeds(clean(s.other.numpy()).values)).values.values()])]

    return ours, peer


def per_sample_norms(s):
    # The exporter writes a tied weight twice, so those are left out on both sides.
    stored = {n: c[0][0] for n, c in s.stored.items() if len(c) == 1}
    norms = page().gradient_norms(s.model, [*stored.values()])
    weights = {name: s.network.get_parameter(name) for name in stored}

    def loss(weights, x, labels):
        logits = torch.func.functional_call(s.network, weights, x[None])
        return _cross_entropy(logits, labels[None]).sum()

    def peer():
        grads = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, s.x, s.labels)
        return [torch.stack([g.flatten(1).norm(dim=1) for g in grads.values()]).norm(dim=0)]

    return lambda: [norms(s.feeds(), s.labels.numpy())], peer


RECIPES = [adversarial, style, steering, logit_lens, attribution_patching, per_sample_norms]
