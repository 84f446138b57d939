"""Copies a probe's latest pass into a `Result`, by playing its calls to a recorder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphtap.formats.frameworks.adapter import ModelArguments
from graphtap.formats.frameworks.pytorch import PyTorch
from graphtap.formats.frameworks.trace import LayerInfo
from graphtap.graph.facts import Array
from graphtap.recording.probing.calls import ModuleCall
from graphtap.recording.probing.values import HeldTensor, read
from graphtap.recording.recorder import Recorder


class ReplayRecorder(Recorder):
    """A recorder whose run is over already. `calls` are its calls, and `root` that of the model."""

    def __init__(
        self,
        adapter: PyTorch,
        root: ModuleCall | None,
        calls: Sequence[ModuleCall],
        infos: Mapping[str, LayerInfo],
        weights: Sequence[str],
    ) -> None:
        arguments, keywords = (read(root.arguments), read(root.keywords)) if root else ((), {})
        super().__init__(adapter, ModelArguments((), {}, adapter.input_names(arguments, keywords)))
        self._root, self._calls, self._infos, self._weights = root, calls, infos, set(weights)
        self._copies: dict[int, tuple[Any, Array]] = {}

    def run(self) -> None:
        root, inner = self._root, [call for call in self._calls if call is not self._root]
        events = [(call.entered, call, 0) for call in inner] + [(c.left, c, 1) for c in inner]
        self._play(root, 0)
        for _, call, side in sorted(events, key=lambda event: event[0]):
            self._play(call, side)
        self._play(root, 1)
        if root is not None:
            names = self.adapter.output_names(root.forward_output)
            self.output_tensors = dict(zip(names, map(HeldTensor.get, root.held[1]), strict=True))
        for path, weight in self.adapter.parameters().items():
            if weight.grad is not None and path in self._weights:
                self.found["weight", path] = self._copy(weight.grad)

    def _play(self, call: ModuleCall | None, side: int) -> None:
        """Enter or leave a call. Without a call of the model, its parts get one with no tensors."""
        tensors = tuple(held.get() for held in call.held[side]) if call else ()
        first, is_root = len(self.trace.marks), call is self._root
        if side:
            self.trace.leave(tensors)
        else:
            whole = LayerInfo("", self.adapter.type)
            self.trace.enter(whole if is_root or not call else self._infos[call.layer], tensors, {})
        for mark, gradient in enumerate(call.gradients[side] if call else (), first):
            if (tensor := gradient.get()) is not None:
                self.found["after", mark] = self._copy(tensor)

    def mode_notes(self) -> list[str]:
        """The probe has them, since the model's mode may have changed after the pass."""
        return []

    def _copy(self, tensor: Any) -> Array:
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, np.array(self.adapter.numpy(tensor), order="C")
        return self._copies[id(tensor)][1]

    def total_gradient(self, mark: int) -> Array | None:
        call = self.trace.marks[mark]
        # Of a tensor that a function made, only what each module sent back is known.
        known = mark in call.outputs or call.parent is None
        return self.found.get(("after", mark)) if known else None
