"""Trains a small detector with a YOLOv8 head on drawn shapes, and exports it.

    python -m tools.benchmarks.detector

Its one output is batch × (4 + classes) × anchors: a Concat of boxes in pixels and of scores.
"""

from __future__ import annotations

import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.nn import functional

from graphtap.graph.detections import box_iou
from tools.benchmarks.measuring import ROOT

CLASSES = ("ellipse", "rectangle", "triangle")
# It is trained on small pictures, and exported for large ones.
SIZE, TRAINING_SIZE = 320, 128
STRIDES, BINS = (8, 16, 32), 8
STEPS, BATCH = 700, 12


def picture(random: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A 3 × size × size image from 0 to 1, and a row of x1, y1, x2, y2 and class for each shape."""
    blotches = random.integers(60, 200, (size // 32, size // 32, 3), np.uint8)
    image = Image.fromarray(blotches).resize((size, size), Image.Resampling.BICUBIC)
    draw, shapes = ImageDraw.Draw(image), []
    for _ in range(size // 28):
        side = np.exp(random.uniform(np.log(16), np.log(90)))
        width, height = side * random.uniform(0.8, 1.25, 2)
        x, y = random.uniform(0, size - width), random.uniform(0, size - height)
        box = x, y, x + width, y + height
        if shapes and box_iou(np.array([box]), np.array(shapes)).any():
            continue
        colour = tuple((random.integers(0, 2, 3) * 215 + random.integers(0, 40, 3)).tolist())
        kind = int(random.integers(len(CLASSES)))
        if CLASSES[kind] == "triangle":
            draw.polygon([(x, box[3]), (x + width / 2, y), box[2:]], colour)
        else:
            getattr(draw, CLASSES[kind])(box, colour)
        shapes.append([*box, kind])
    pixels = np.asarray(image, np.float32) / 255 + random.normal(0, 0.02, (size, size, 3))
    return pixels.clip(0, 1).transpose(2, 0, 1).astype(np.float32), np.array(shapes, np.float32)


def pictures(count: int, seed: int, size: int = SIZE) -> tuple[np.ndarray, list[np.ndarray]]:
    random = np.random.default_rng(seed)
    images, shapes = zip(*(picture(random, size) for _ in range(count)), strict=True)
    return np.stack(images), list(shapes)


def found(output: np.ndarray, shapes: list[np.ndarray], confidence: float = 0.25) -> int:
    """How many shapes have a box of their class with that confidence, and an IoU of a half."""
    count = 0
    for rows, truth in zip(output, shapes, strict=True):
        boxes = np.concatenate([rows[:2] - rows[2:4] / 2, rows[:2] + rows[2:4] / 2]).T
        for *box, kind in truth:
            sure = rows[4 + int(kind)] >= confidence
            count += bool((box_iou(np.array([box]), boxes[sure]) >= 0.5).any())
    return count


class Conv(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs)

    def forward(self, x):
        return functional.silu(self.bn(self.conv(x)))


class C2f(nn.Module):
    """Splits the channels, runs a residual block on one half, and joins all three parts."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.cv1, self.cv2 = Conv(inputs, outputs, 1), Conv(3 * half, outputs, 1)
        self.m = nn.Sequential(Conv(half, half), Conv(half, half))
        self.half_width = half

    def forward(self, x):
        a, b = self.cv1(x).split(self.half_width, 1)
        return self.cv2(torch.cat([a, b, b + self.m(b)], 1))


class Head(nn.Module):
    """For each scale, a branch for the distributions of a box's sides and one for the classes."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()

        def branches(outputs: int) -> nn.ModuleList:
            return nn.ModuleList(
                nn.Sequential(Conv(width, 32), Conv(32, 32), nn.Conv2d(32, outputs, 1))
                for width in widths
            )

        self.cv2, self.cv3 = branches(4 * BINS), branches(len(CLASSES))
        for branch in self.cv3:
            nn.init.constant_(branch[-1].bias, -5)
        self.dfl = nn.Conv2d(BINS, 1, 1, bias=False).requires_grad_(False)
        self.dfl.weight.copy_(torch.arange(BINS).view(1, BINS, 1, 1))

    def forward(self, features):
        scales = zip(features, self.cv2, self.cv3, strict=True)
        joined = [torch.cat([box(x), kind(x)], 1).flatten(2) for x, box, kind in scales]
        sides, logits = torch.cat(joined, 2).split([4 * BINS, len(CLASSES)], 1)
        centres, strides = anchors(TRAINING_SIZE if self.training else SIZE)
        bins = sides.view(-1, 4, BINS, len(strides)).transpose(1, 2)
        before, after = self.dfl(bins.softmax(1)).view(-1, 4, len(strides)).split(2, 1)
        if self.training:
            return bins, torch.cat([before, after], 1), logits
        low, high = centres - before, centres + after
        boxes = torch.cat([(low + high) / 2, high - low], 1) * strides
        return torch.cat([boxes, logits.sigmoid()], 1)


def anchors(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The centre of each cell of each scale, in cells, and its stride."""
    grids = [np.indices((size // stride,) * 2)[::-1].reshape(2, -1) + 0.5 for stride in STRIDES]
    strides = np.repeat(STRIDES, [grid.shape[1] for grid in grids])
    return torch.tensor(np.concatenate(grids, 1)).float(), torch.tensor(strides).float()


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.p3 = nn.Sequential(
            Conv(3, 8, 3, 2), Conv(8, 16, 3, 2), Conv(16, 32, 3, 2), C2f(32, 32)
        )
        self.p4 = nn.Sequential(Conv(32, 64, 3, 2), C2f(64, 64))
        self.p5 = nn.Sequential(Conv(64, 96, 3, 2), C2f(96, 96))
        self.up4, self.up3 = C2f(96 + 64, 64), C2f(64 + 32, 32)
        self.head = Head((32, 64, 96))

    def forward(self, images):
        p3 = self.p3(images)
        p4 = self.p4(p3)
        p5 = self.p5(p4)
        p4 = self.up4(torch.cat([functional.interpolate(p5, scale_factor=2.0), p4], 1))
        p3 = self.up3(torch.cat([functional.interpolate(p4, scale_factor=2.0), p3], 1))
        return self.head([p3, p4, p5])


def _targets(shapes: list[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each anchor's classes, and its distances to the sides of the shape that it lies on."""
    centres, strides = (x.numpy() for x in anchors(TRAINING_SIZE))
    classes = np.zeros((len(shapes), len(CLASSES), len(strides)), np.float32)
    sides = np.zeros((len(shapes), 4, len(strides)), np.float32)
    for sample, rows in enumerate(shapes):
        for *box, kind in rows:
            low, high = np.reshape(box, (2, 2, 1)) / strides
            distances = np.concatenate([centres - low, high - centres])
            cells = (high - low).max(0)
            near = (np.abs(centres - (low + high) / 2) <= 0.75).all(0)
            own = near & (cells >= 1.8) & (cells <= 5) & (distances.min(0) > 0)
            classes[sample, int(kind), own], sides[sample][:, own] = 1, distances[:, own]
    return torch.from_numpy(classes), torch.from_numpy(sides)


def _loss(outputs: tuple, shapes: list[np.ndarray]) -> torch.Tensor:
    (bins, distances, logits), (classes, sides) = outputs, _targets(shapes)
    own = classes.amax(1, keepdim=True)
    nearest_bins = (1 - (sides[:, None] - torch.arange(BINS).view(BINS, 1, 1)).abs()).clamp(0)
    box = (distances - sides).abs() - (nearest_bins * bins.log_softmax(1)).sum(1) / 2
    kind = functional.binary_cross_entropy_with_logits(logits, classes, reduction="sum")
    return (kind + (box * own).sum() / 2) / own.sum().clamp(1)


def train() -> Detector:
    torch.manual_seed(0)
    net = Detector()
    optimiser = torch.optim.AdamW(net.parameters(), weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=STEPS)
    for step in range(STEPS):
        images, shapes = pictures(BATCH, 1000 + step, TRAINING_SIZE)
        optimiser.zero_grad()
        _loss(net(torch.from_numpy(images)), shapes).backward()
        optimiser.step()
        schedule.step()
    return net.eval()


def detector_file() -> Path:
    path = ROOT / "build" / "detector.onnx"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        net = train()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                net,
                (torch.zeros(2, 3, SIZE, SIZE),),
                path,
                input_names=["images"],
                output_names=["output0"],
                dynamic_axes={"images": {0: "batch"}, "output0": {0: "batch"}},
                dynamo=False,
            )
    return path


if __name__ == "__main__":
    import onnxruntime

    images, shapes = pictures(32, seed=1)
    [output] = onnxruntime.InferenceSession(detector_file()).run(None, {"images": images})
    print(f"{detector_file()} finds {found(output, shapes)} of {sum(map(len, shapes))} shapes.")
