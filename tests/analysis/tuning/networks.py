"""Small networks and tasks whose right answers are known."""

import io
import warnings
from collections import OrderedDict

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import nn

from harness.onnx_models import randn


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def exported(net, x, batch=True, **options):
    """As PyTorch's tracer writes it. Without folding, each weight keeps its name."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            net.eval(),
            (torch.tensor(x),),
            file,
            dynamo=False,
            do_constant_folding=False,
            input_names=["x"],
            output_names=["y"],
            dynamic_axes={"x": {0: "batch"}} if batch else None,
            **options,
        )
    return onnx.load_from_string(file.getvalue())


def cnn(outputs=3, *after, used=True):
    """For 2×6×6 images. Unless it is `used`, its normalisations hold ones and zeros."""
    torch.manual_seed(0)
    net = named(
        block1=named(conv=nn.Conv2d(2, 6, 3, padding=1), norm=nn.BatchNorm2d(6), act=nn.ReLU()),
        block2=named(conv=nn.Conv2d(6, 6, 3, 2), norm=nn.BatchNorm2d(6), act=nn.Tanh()),
        pool=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        fc=nn.Linear(6, outputs),
        **{f"after{index}": layer for index, layer in enumerate(after)},
    )
    for name, tensor in net.state_dict().items():
        if used and "norm" in name and tensor.is_floating_point():
            tensor += 0.3 * torch.rand(tensor.shape)
    return net.eval()


def transformer():
    """For 5 tokens of 8 features. Its two layers are copies of one, as PyTorch makes them."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return named(encoder=encoder, flat=nn.Flatten(), fc=nn.Linear(40, 3)).eval()


def pictures(count=48, classes=3, shape=(2, 6, 6)):
    """Noise around a pattern for each class."""
    labels = np.arange(count) % classes
    patterns = randn(classes, shape[0], *[1] * len(shape[1:]), seed=1)
    return randn(count, *shape) + 2 * patterns[labels], labels


def stored(model):
    """The initializers of a file or a model, by name."""
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def changed(before, after):
    before, after = stored(before), stored(after)
    return {name for name, array in before.items() if after[name].tobytes() != array.tobytes()}
