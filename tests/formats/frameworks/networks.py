"""PyTorch modules that several tests use."""

import torch
from torch import nn


class Block(nn.Module):
    """As torchvision writes it: one ReLU, in place, called twice."""

    def __init__(self, before, after, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(before, after, 1, stride, bias=False))

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.relu(out + self.downsample(x))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv1 = nn.Conv2d(3, 4, 3, 1, 1)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = nn.Sequential(Block(4, 4, 1), Block(4, 8, 2))
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.dropout = nn.Dropout(0.25)
        self.fc = nn.Linear(8, 5)
        # Gives the normalisations statistics of their own.
        self(torch.randn(4, 3, 12, 12))

    def forward(self, x):
        x = self.avgpool(self.layer1(self.maxpool(self.conv1(x))))
        return self.fc(self.dropout(torch.flatten(x, 1)))


class Calling(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.calls = function, []
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        self.calls.append(x)
        return self.function(self, x)
