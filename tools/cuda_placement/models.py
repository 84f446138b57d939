"""The models that should have no floating-point node on the CPU."""

from __future__ import annotations

import warnings
from pathlib import Path

from tools.benchmarks.networks import minilm_file, resnet_file
from tools.cuda_placement.libraries import FOLDER


def usual() -> list[Path]:
    FOLDER.mkdir(parents=True, exist_ok=True)
    made = {FOLDER / "vit.onnx": _export_vit, FOLDER / "unet.onnx": _export_unet}
    for path, export in made.items():
        if not path.exists():
            export(path)
    return [resnet_file(), minilm_file(), *made]


def _export_vit(path: Path) -> None:
    """ViT-Base with two of its twelve equal layers."""
    import transformers

    from harness.architectures import ARCHITECTURES, export

    vit, config = ARCHITECTURES["ViT"], transformers.ViTConfig(num_hidden_layers=2)
    export(vit.network(config), vit.example(config), path, "dynamo")


def _export_unet(path: Path) -> None:
    """A U-Net for images of any size, with both usual ways down and both ways up."""
    import torch
    from torch import nn

    def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.top, self.pool = block(3, 8), nn.MaxPool2d(2)
            self.middle, self.bottom = block(8, 16), block(16, 32, stride=2)
            self.up, self.merge = nn.ConvTranspose2d(32, 16, 2, 2), block(32, 8)
            self.resize, self.head = (
                nn.Upsample(scale_factor=2, mode="bilinear"),
                nn.Conv2d(16, 2, 1),
            )

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            top = self.top(x)
            middle = self.middle(self.pool(top))
            merged = self.merge(torch.cat([self.up(self.bottom(middle)), middle], 1))
            return self.head(torch.cat([self.resize(merged), top], 1))

    sizes = {"x": {0: "batch", 2: "height", 3: "width"}}
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(2, 3, 32, 32),)
        torch.onnx.export(
            UNet().eval(), example, path, input_names=["x"], dynamic_axes=sizes, dynamo=False
        )
