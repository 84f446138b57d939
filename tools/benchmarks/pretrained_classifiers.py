"""Pretrained ResNet-18, ViT-Ti/16 and MiniLM in PyTorch, each with a new linear head `fc`.

The first two have timm's weights. timm itself needs torchvision, so their modules are written here.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class BasicBlock(nn.Module):
    def __init__(self, a: int, b: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(a, b, 3, b // a, 1, bias=False), nn.BatchNorm2d(b)
        self.conv2, self.bn2 = nn.Conv2d(b, b, 3, 1, 1, bias=False), nn.BatchNorm2d(b)
        shortcut = [] if a == b else [nn.Conv2d(a, b, 1, 2, bias=False), nn.BatchNorm2d(b)]
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class EncoderBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm1 = heads, nn.LayerNorm(width, 1e-6)
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)}
        )
        self.norm2 = nn.LayerNorm(width, 1e-6)
        self.mlp = nn.Sequential(
            OrderedDict(
                fc1=nn.Linear(width, 4 * width), act=nn.GELU(), fc2=nn.Linear(4 * width, width)
            )
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens, width = (int(size) for size in x.shape[1:])
        qkv = self.attn.qkv(self.norm1(x)).reshape(-1, tokens, 3, self.heads, width // self.heads)
        mixed = nn.functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        x = x + self.attn.proj(mixed.transpose(1, 2).reshape(-1, tokens, width))
        return x + self.mlp(self.norm2(x))


class TinyViT(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, 192))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + side**2, 192))
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, 192, 16, 16)))
        self.blocks = nn.Sequential(*(EncoderBlock(192, 3) for _ in range(12)))
        self.norm = nn.LayerNorm(192, 1e-6)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.patch_embed(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], 1) + self.pos_embed
        return self.norm(self.blocks(x))[:, 0]


def _timm_weights(name: str) -> dict[str, torch.Tensor]:
    weights = load_file(hf_hub_download(f"timm/{name}", "model.safetensors"))
    return {path: x for path, x in weights.items() if not path.startswith(("fc.", "head."))}


def _resnet18() -> nn.Module:
    layers = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64))
    layers.update(relu=nn.ReLU(), maxpool=nn.MaxPool2d(3, 2, 1))
    for number, (a, b) in enumerate(itertools.pairwise((64, 64, 128, 256, 512)), 1):
        layers[f"layer{number}"] = nn.Sequential(BasicBlock(a, b), BasicBlock(b, b))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    net = nn.Sequential(layers)
    net.load_state_dict(_timm_weights("resnet18.a1_in1k"))
    return net


def _vit(size: int) -> nn.Module:
    """Its position embeddings are interpolated, as the ViT paper does for another resolution."""
    net, weights = TinyViT(size // 16), _timm_weights("vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    first, grid = weights["pos_embed"].split([1, 14 * 14], 1)
    grid = nn.functional.interpolate(
        grid.mT.unflatten(2, (14, 14)), size // 16, mode="bicubic", antialias=True
    )
    net.load_state_dict({**weights, "pos_embed": torch.cat([first, grid.flatten(2).mT], 1)})
    return net


class Classifier(nn.Module):
    """`blocks` are the paths of the body's blocks. `size` is the side of an image."""

    def __init__(self, name: str, size: int, classes: int) -> None:
        super().__init__()
        if name == "resnet18":
            self.body, width = _resnet18(), 512
            self.blocks = [f"layer{n}" for n in range(1, 5)]
        elif name == "vit":
            self.body, width = _vit(size), 192
            self.blocks = [f"blocks.{n}" for n in range(12)]
        else:
            from transformers import AutoModel

            self.body, width = AutoModel.from_pretrained(MINILM, attn_implementation="eager"), 384
            self.blocks = [f"encoder.layer.{n}" for n in range(6)]
        self.fc = nn.Linear(width, classes)

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        if mask is None:
            return self.fc(self.body(x))
        tokens = self.body(input_ids=x, attention_mask=mask).last_hidden_state
        return self.fc((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
