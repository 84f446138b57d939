"""AdamW and SGD, with PyTorch's formulas and defaults, and a running average of weights.

They change the weights in place.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from graphtap.graph.facts import Array

# A learning rate, or one for each row of a weight, in an array with as many axes as the weight.
Rate = float | Array
# Every pass of a step over this many numbers finds them still in the processor's cache.
_PIECE = 2**15


def _pieces(weight: Array, *others: Rate) -> Iterator[list[Array]]:
    """Views of the same few rows of each array. A number is passed on as it is."""
    arrays: list[Array] = [weight, *others]  # type: ignore[list-item]
    if weight.size <= _PIECE:
        yield arrays
        return
    rows = max(_PIECE * len(weight) // weight.size, 1)
    for start in range(0, len(weight), rows):
        yield [a[start : start + rows] if isinstance(a, np.ndarray) else a for a in arrays]


class Optimiser:
    """`rates` has the weights with a learning rate of their own, and `factor` scales all rates."""

    def __init__(self, lr: float) -> None:
        self.lr, self.factor = lr, 1.0
        self.rates: Mapping[str, Rate] = {}
        self.reset()

    def reset(self) -> None:
        """Forget all steps so far."""
        self._steps, self._state = 0, dict[str, list[Array]]()

    def _state_of(self, name: str, weight: Array, count: int) -> list[Array]:
        if name not in self._state:
            self._state[name] = [np.zeros_like(weight) for _ in range(count)]
        return self._state[name]

    def rate(self, name: str) -> Rate:
        return self.factor * self.rates.get(name, self.lr)

    def step(self, weights: Mapping[str, Array], grads: Mapping[str, Array], count: float) -> None:
        """Take a step. `grads` are sums over `count` labels."""
        raise NotImplementedError


class AdamW(Optimiser):
    """Adam with decoupled weight decay. `momentum` is the first of Adam's two betas.

    If it `normalises`, each step's gradient is scaled to a norm of 1. Otherwise the large
    gradients of the first steps would make all later steps small.
    """

    def __init__(self, lr: float, weight_decay: float = 0.01, momentum: float = 0.9) -> None:
        super().__init__(lr)
        self.normalises = False
        self._decay, self._betas = weight_decay, (momentum, 0.999)

    def step(self, weights: Mapping[str, Array], grads: Mapping[str, Array], count: float) -> None:
        self._steps += 1
        first, second = self._betas
        correction = ((1 - second**self._steps) / (1 - second)) ** 0.5
        size = correction * (1 - first) / (1 - first**self._steps)
        scale = 1 / ((_norm(grads) if self.normalises else count) or 1)
        for name, whole in weights.items():
            # The two moments are each kept divided by one minus its beta, which saves a pass.
            lr, moments = self.rate(name), self._state_of(name, whole, 2)
            parts = grads[name], *moments, 1 - lr * self._decay, lr * size
            for weight, grad, total, squares, kept, length in _pieces(whole, *parts):
                move = np.multiply(grad, scale, out=np.empty_like(weight))
                total *= first
                total += move
                squares *= second
                squares += np.square(move, out=move)
                np.sqrt(squares, out=move)
                move += 1e-8 * correction
                np.divide(total, move, out=move)
                move *= length
                weight *= kept
                weight -= move


def _norm(grads: Mapping[str, Array]) -> float:
    return float(np.sqrt(sum(float(np.vdot(grad, grad)) for grad in grads.values())))


class SGD(Optimiser):
    def __init__(self, lr: float, weight_decay: float = 0, momentum: float = 0) -> None:
        super().__init__(lr)
        self._decay, self._momentum = weight_decay, momentum

    def step(self, weights: Mapping[str, Array], grads: Mapping[str, Array], count: float) -> None:
        for name, whole in weights.items():
            state = self._state_of(name, whole, 1)[0] if self._momentum else 0
            for weight, grad, velocity, lr in _pieces(whole, grads[name], state, self.rate(name)):
                move = grad / (count or 1)
                if self._decay:
                    move += self._decay * weight
                if self._momentum:
                    move += self._momentum * velocity
                    velocity[...] = move
                move *= lr
                weight -= move


OPTIMISERS: dict[str, type[AdamW | SGD]] = {"adamw": AdamW, "sgd": SGD}


def update_average(average: Mapping[str, Array], weights: Mapping[str, Array], steps: int) -> None:
    """Move the average of about the last eighth of the `steps` so far. It takes their noise out."""
    share = min(8 / (steps + 4), 1)
    for name, whole in average.items():
        for mean, weight in _pieces(whole, weights[name]):
            move = weight - mean
            move *= share
            mean += move
