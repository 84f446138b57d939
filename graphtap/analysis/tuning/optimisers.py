"""AdamW and SGD, with PyTorch's formulas and defaults, and a running average of weights.

They change the weights in place.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from graphtap.graph.facts import Array

# Every pass of a step over this many numbers finds them still in the processor's cache.
_PIECE = 2**15


def _pieces(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """Views of arrays of one shape. Those that are written to must be contiguous."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, _PIECE):
        yield tuple(array[start : start + _PIECE] for array in flat)


class Optimiser:
    """`rates` has the weights with a learning rate of their own, and `factor` scales all rates."""

    def __init__(self, lr: float) -> None:
        self.lr, self.factor = lr, 1.0
        self.rates: Mapping[str, float] = {}

    def rate(self, name: str) -> float:
        return self.factor * self.rates.get(name, self.lr)

    def step(self, weights: Mapping[str, Array], grads: Mapping[str, Array]) -> None:
        raise NotImplementedError


class AdamW(Optimiser):
    """Adam with decoupled weight decay. `momentum` is the first of Adam's two betas."""

    def __init__(self, lr: float, weight_decay: float = 0.01, momentum: float = 0.9) -> None:
        super().__init__(lr)
        self._decay, self._betas = weight_decay, (momentum, 0.999)
        self._moments: dict[str, tuple[Array, Array]] = {}
        self._steps = 0

    def step(self, weights: Mapping[str, Array], grads: Mapping[str, Array]) -> None:
        self._steps += 1
        first, second = self._betas
        correction = (1 - second**self._steps) ** 0.5
        for name, whole in weights.items():
            if name not in self._moments:
                self._moments[name] = np.zeros_like(whole), np.zeros_like(whole)
            lr = self.rate(name)
            size = lr * correction / (1 - first**self._steps)
            for weight, grad, mean, square in _pieces(whole, grads[name], *self._moments[name]):
                mean += (1 - first) * (grad - mean)
                square += (1 - second) * (grad * grad - square)
                weight *= 1 - lr * self._decay
                weight -= size * mean / (np.sqrt(square) + 1e-8 * correction)


class SGD(Optimiser):
    def __init__(self, lr: float, weight_decay: float = 0, momentum: float = 0) -> None:
        super().__init__(lr)
        self._decay, self._momentum = weight_decay, momentum
        self._velocities: dict[str, Array] = {}

    def step(self, weights: Mapping[str, Array], grads: Mapping[str, Array]) -> None:
        for name, weight in weights.items():
            velocity = grads[name] + self._decay * weight
            if self._momentum:
                velocity = velocity + self._momentum * self._velocities.get(name, 0)
                self._velocities[name] = velocity
            weight -= self.rate(name) * velocity


OPTIMISERS: dict[str, type[AdamW | SGD]] = {"adamw": AdamW, "sgd": SGD}


def update_average(average: Mapping[str, Array], weights: Mapping[str, Array], steps: int) -> None:
    """Move the average of about the last eighth of the `steps` so far. It takes their noise out."""
    share = min(8 / (steps + 4), 1)
    for name, whole in average.items():
        for mean, weight in _pieces(whole, weights[name]):
            mean += share * (weight - mean)
