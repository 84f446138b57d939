"""Small networks in PyTorch, and their exports."""

import io
import warnings

import onnx
import torch
from torch import nn
from torch.nn import functional


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.conv1 = nn.BatchNorm2d(width), nn.Conv2d(width, width, 3, padding=1)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(width)

    def forward(self, x):
        y = self.conv1(self.norm1(x).relu()).relu()
        return (x + self.norm2(self.conv2(y))).relu()


class Cnn(nn.Module):
    """A CNN with residual blocks, squeeze and excitation, downsampling and upsampling."""

    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.high, self.low = Residual(width), Residual(width)
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.gate = nn.Linear(width, width)
        self.merge, self.norm = (
            nn.Conv2d(2 * width, width, 1),
            nn.InstanceNorm2d(width, affine=True),
        )
        self.head = nn.Linear(4 * width, 10)

    def forward(self, x):
        high = self.high(functional.relu6(4 * self.stem(x)))
        low = self.depthwise(self.low(functional.max_pool2d(high, 2)))
        low = low * self.gate(low.mean((2, 3))).sigmoid()[:, :, None, None]
        up = functional.interpolate(low, scale_factor=2, mode="bilinear")
        y = self.norm(self.merge(torch.cat([high, up], 1))).tanh()
        return self.head(functional.avg_pool2d(y, 8, 8, 1).flatten(1)).softmax(-1)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x, mask):
        q, k, v = (
            layer(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        weights = (q @ k.transpose(2, 3) / q.shape[-1] ** 0.5 + mask).softmax(-1)
        x = self.norm1(x + self.out((weights @ v).transpose(1, 2).flatten(2)))
        return self.norm2(x + self.down(functional.gelu(self.up(x))))


class Transformer(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.words, self.places = nn.Embedding(50, width), nn.Parameter(torch.randn(8, width))
        self.blocks = nn.ModuleList(Block(width, 2) for _ in range(2))
        self.head = nn.Linear(width, 5)

    def forward(self, ids, mask):
        x = self.words(ids) + self.places
        for block in self.blocks:
            x = block(x, (1 - mask[:, None, None].float()) * -1e4)
        return self.head(x[:, 0].tanh())


def tokens(count=8, vocabulary=50):
    mask = torch.ones(2, count, dtype=torch.int64)
    mask[1, -2:] = 0
    return {"ids": torch.randint(3, vocabulary, (2, count)), "mask": mask}


def unsettle(module):
    """Randomise normalisations and biases, whose initial ones and zeros would hide a bug."""
    with torch.no_grad():
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if tensor.is_floating_point() and tensor.numel() > 1 and tensor.std() == 0:
                tensor += (
                    torch.rand_like(tensor) if "var" in name else 0.2 * torch.randn_like(tensor)
                )
    return module.eval()


def network(name, seed=0):
    """A module and its inputs."""
    torch.manual_seed(seed)
    if name == "cnn":
        return unsettle(Cnn()), {"x": torch.randn(2, 3, 16, 16)}
    return unsettle(Transformer()), tokens()


def export(module, inputs, dynamo=False, opset=None):
    options = {"input_names": list(inputs), "output_names": ["y"], "dynamo": dynamo}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            program = torch.onnx.export(
                module, (*inputs.values(),), verbose=False, opset_version=opset, **options
            )
            return program.model_proto
        file = io.BytesIO()
        torch.onnx.export(module, (*inputs.values(),), file, opset_version=opset or 17, **options)
    return onnx.load_from_string(file.getvalue())


def arrays(inputs):
    return {name: tensor.numpy() for name, tensor in inputs.items()}
