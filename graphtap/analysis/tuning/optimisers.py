"""AdamW and SGD, with PyTorch's formulas and defaults. They change the weights in place."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphtap.graph.facts import Array


class AdamW:
    """Adam with decoupled weight decay.

    `momentum` is the first of Adam's two betas. `caps` limit the rate of some weights.
    """

    def __init__(self, lr: float, weight_decay: float = 0.01, momentum: float = 0.9) -> None:
        self.lr, self._decay, self._betas = lr, weight_decay, (momentum, 0.999)
        self._moments: dict[str, tuple[Array, Array]] = {}
        self._steps = 0
        self.caps: Mapping[str, float] = {}

    def step(self, weights: Mapping[str, Array], grads: Mapping[str, Array]) -> None:
        self._steps += 1
        first, second = self._betas
        for name, weight in weights.items():
            if name not in self._moments:
                self._moments[name] = np.zeros_like(weight), np.zeros_like(weight)
            grad, (mean, square) = grads[name], self._moments[name]
            mean += (1 - first) * (grad - mean)
            square += (1 - second) * (grad * grad - square)
            spread = np.sqrt(square / (1 - second**self._steps)) + 1e-8
            lr = min(self.lr, self.caps.get(name, self.lr))
            weight *= 1 - lr * self._decay
            weight -= lr / (1 - first**self._steps) * mean / spread


class SGD:
    def __init__(self, lr: float, weight_decay: float = 0, momentum: float = 0) -> None:
        self.lr, self._decay, self._momentum = lr, weight_decay, momentum
        self._velocities: dict[str, Array] = {}

    def step(self, weights: Mapping[str, Array], grads: Mapping[str, Array]) -> None:
        for name, weight in weights.items():
            velocity = grads[name] + self._decay * weight
            if self._momentum:
                velocity = velocity + self._momentum * self._velocities.get(name, 0)
                self._velocities[name] = velocity
            weight -= self.lr * velocity


OPTIMISERS: dict[str, type[AdamW | SGD]] = {"adamw": AdamW, "sgd": SGD}
