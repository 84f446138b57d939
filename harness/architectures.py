"""Exports Hugging Face architectures, and compares their gradients with PyTorch's.

`tools/coverage/pretrained_gradients.py` runs the pretrained models, and the tests small ones.
"""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from onnx import numpy_helper

import graphtap as gt

KINDS = ["input", "inner", "weights"]
EXPORTERS = ["tracer", "dynamo"]
GOAL = 1e-4


class Network(torch.nn.Module):
    """A Hugging Face model with one input and its first output."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        # Without a mask, a decoder looks for packed sequences, which the tracer cannot export.
        mask = (
            {} if x.is_floating_point() else {"attention_mask": torch.ones(x.shape, dtype=x.dtype)}
        )
        return self.net(x, **mask)[0]


def with_folded_batch_norms(net):
    """Both exporters fold them into the convolutions, whose weights would have no counterpart."""
    for block in net.modules():
        if isinstance(getattr(block, "normalization", None), torch.nn.BatchNorm2d):
            block.convolution = torch.nn.utils.fuse_conv_bn_eval(
                block.convolution, block.normalization
            )
            block.normalization = torch.nn.Identity()
    return net


@dataclass
class Architecture:
    repository: str
    auto_class: str
    # The class names of the modules whose outputs are compared.
    blocks: tuple[str, ...]
    example: Callable
    prepare: Callable = lambda net: net

    def network(self, config=None):
        """The pretrained model, or one with the sizes of `config`."""
        maker = getattr(transformers, self.auto_class)
        net = maker.from_config(config) if config else maker.from_pretrained(self.repository)
        net.config.use_cache = False
        return Network(self.prepare(net.eval())).eval()


def images(config):
    size = getattr(config, "image_size", 224)
    return torch.randn(2, 3, size, size)


def tokens(config):
    return torch.randint(config.vocab_size, (2, 24))


def spectrograms(config):
    return torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions) / 2


ARCHITECTURES = {
    "ResNet-50": Architecture(
        "microsoft/resnet-50",
        "AutoModelForImageClassification",
        ("ResNetEmbeddings", "ResNetBottleNeckLayer"),
        images,
        with_folded_batch_norms,
    ),
    "ViT": Architecture(
        "google/vit-base-patch16-224",
        "AutoModelForImageClassification",
        ("ViTEmbeddings", "ViTLayer"),
        images,
    ),
    "MiniLM": Architecture(
        "sentence-transformers/all-MiniLM-L6-v2",
        "AutoModel",
        ("BertEmbeddings", "BertIntermediate", "BertLayer"),
        tokens,
    ),
    "distilgpt2": Architecture(
        "distilbert/distilgpt2", "AutoModelForCausalLM", ("GPT2MLP", "GPT2Block"), tokens
    ),
    "Whisper": Architecture(
        "openai/whisper-tiny",
        "AutoModel",
        ("WhisperEncoderLayer",),
        spectrograms,
        lambda net: net.encoder,
    ),
}


def export(network, x, path, exporter):
    dynamo = exporter == "dynamo"
    batch = (
        {"dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},), "verbose": False}
        if dynamo
        else {"dynamic_axes": {"x": {0: "batch"}}}
    )
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(network, (x,), path, dynamo=dynamo, **names, **batch)


def by_pytorch(network, x, cotangent, layers, dtype):
    """Gradients by kind and name. For tokens, the input is their embedding."""
    network, kept = copy.deepcopy(network).to(dtype).requires_grad_(), {}
    for name in layers:

        def keep(module, inputs, y, name=name):
            kept[name] = y[0] if isinstance(y, tuple) else y

        network.get_submodule(name).register_forward_hook(keep)
    if x.is_floating_point():
        x = kept["x"] = x.detach().to(dtype).requires_grad_()
    y = network(x)
    kept |= dict(network.named_parameters())
    grads = torch.autograd.grad(y, [*kept.values()], cotangent.to(dtype), allow_unused=True)
    return {name: g.numpy() for name, g in zip(kept, grads, strict=True) if g is not None}


def counterparts(network, path):
    """For each parameter, the file's weights that hold it, and whether they are transposed.

    They are paired by content, since exporters rename them and copy the tied ones.
    """
    owners = {}
    for name, parameter in network.named_parameters():
        array = parameter.detach().numpy()
        for transposed in (True, False) if array.ndim == 2 else (False,):
            held = array.T if transposed else array
            owners[held.shape, hash(held.tobytes())] = name, transposed
    found = {}
    for weight in onnx.load(path).graph.initializer:
        array = numpy_helper.to_array(weight)
        if owner := owners.get((array.shape, hash(array.tobytes()))):
            found.setdefault(owner[0], []).append((weight.name, owner[1]))
    return found


def by_graphtap(path, x, cotangent, layers, weights):
    result = gt.extract(
        path,
        {"x": x.numpy()},
        select=[*layers, "x"],
        grad={"y": cotangent.numpy()},
        grad_parameters=[name for copies in weights.values() for name, _ in copies],
    )
    found = {name: result.backward_output[name].get_value() for name in layers}
    for name, copies in weights.items():
        found[name] = sum(result.grads[w].T if turn else result.grads[w] for w, turn in copies)
    return found | dict(result.grads.match("x") if x.is_floating_point() else {})


@dataclass
class Errors:
    """The largest relative errors against PyTorch in float64, over `count` tensors."""

    count: int
    graphtap: float
    pytorch: float

    @property
    def passes(self):
        return self.graphtap < max(GOAL, 2 * self.pytorch)


def largest_error(found, exact, names):
    norms = {name: np.linalg.norm(exact[name]) for name in names}
    usual = np.median([*norms.values()])
    errors = []
    for name, norm in norms.items():
        assert found[name].shape == exact[name].shape, name
        # An attention key's bias has no gradient but rounding, so a usual one gives the scale.
        errors.append(
            np.linalg.norm(found[name] - exact[name]) / (norm if norm > 1e-9 * usual else usual)
        )
    return float(np.max(errors))


def compare(architecture, network, exporter, folder):
    """The errors by kind, and the parameters with a gradient that the file does not hold."""
    torch.manual_seed(0)
    x, path = architecture.example(network.net.config), Path(folder, "model.onnx")
    with torch.no_grad():
        cotangent = torch.randn_like(network(x))
    export(network, x, path, exporter)
    modules = dict(network.named_modules())
    inner = [name for name, m in modules.items() if type(m).__name__ in architecture.blocks]
    first = ["x"]
    if not x.is_floating_point():
        first = [name for name, m in modules.items() if m is network.net.get_input_embeddings()]
    layers = [name for name in first + inner if name != "x"]
    weights = counterparts(network, path)
    ours = by_graphtap(path, x, cotangent, layers, weights)
    single, exact = (
        by_pytorch(network, x, cotangent, layers, dtype) for dtype in (torch.float32, torch.float64)
    )
    errors = {
        kind: Errors(len(names), *(largest_error(g, exact, names) for g in (ours, single)))
        for kind, names in zip(KINDS, (first, inner, list(weights)), strict=True)
    }
    return errors, sorted(exact.keys() - ours.keys())
