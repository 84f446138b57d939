"""Holds the tensors of a pass, as they were when they entered or left a module.

Copying every tensor would slow training, and holding them as they are would give what an in-place
layer later wrote. So a tensor is copied the first time that its place is seen, and from then on
only if it was ever overwritten there.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from graphtap.errors import ModelError
from graphtap.formats.frameworks import containers
from graphtap.formats.frameworks.internals import internal
from graphtap.recording.probing.reducing import TensorReduction


def is_tensor(item: Any) -> bool:
    return isinstance(item, torch.Tensor)


# These run for every tensor of a pass. `internal` checks once that PyTorch still has them.
# The tensor that one is a view of, or None.
base_of = internal("torch.Tensor._base").__get__
_version = internal("torch.Tensor._version").__get__


class HeldTensor:
    """A tensor, and maybe a copy that is read in its place once it has been overwritten."""

    __slots__ = ("_copy", "_tensor", "_writes", "layer")

    def __init__(self, tensor: Any, layer: str) -> None:
        self._tensor, self.layer = tensor, layer
        self._writes = None if tensor.is_inference() else _version(tensor)
        self._copy: Any = None

    @property
    def overwritten(self) -> bool:
        # Under `inference_mode`, writes are not counted.
        return self._writes is None or _version(self._tensor) != self._writes

    @property
    def is_exposed(self) -> bool:
        """Whether a write could go unseen, or come from an optimiser, after only some passes."""
        owner = base_of(self._tensor)
        owner = self._tensor if owner is None else owner
        return self._writes is None or bool(owner.is_leaf and owner.requires_grad)

    def protect(self) -> None:
        if self._copy is None:
            self._copy = self._tensor.clone()

    def zeros(self) -> Any:
        return torch.zeros_like(self._tensor)

    def get(self) -> Any:
        if not self.overwritten:
            return self._tensor
        if self._copy is None:
            raise ModelError(
                f"a tensor of {self.layer!r} was overwritten in place, which no earlier pass had "
                "done, so its value is lost. From the next pass on, the probe copies it."
            )
        return self._copy


class TensorHolder:
    """Makes the `HeldTensor` of each tensor, and learns which need a copy."""

    def __init__(self) -> None:
        # Whether the tensor at each place has ever been overwritten.
        self._overwritten: dict[Hashable, bool] = {}
        # One layer's output is the next one's input, and is held once.
        self._recent: dict[Hashable, tuple[weakref.ref[Any], int | None, HeldTensor]] = {}

    def hold(
        self,
        tensor: Any,
        layer: str,
        place: Hashable,
        reduction: TensorReduction | None,
        copy: bool,
    ) -> HeldTensor:
        key, writes = (id(tensor), reduction), None if tensor.is_inference() else _version(tensor)
        known = self._recent.get(key)
        if known and known[0]() is tensor and writes is not None and known[1] == writes:
            held = known[2]
        else:
            held = HeldTensor(reduction(tensor) if reduction else tensor, layer)
            self._recent[key] = weakref.ref(tensor), writes, held
            if held.is_exposed:
                held.protect()
        if reduction is None and (copy or self._overwritten.get(place, True)):
            held.protect()
        return held

    def learn(self, held: Iterable[tuple[Hashable, HeldTensor]]) -> None:
        """Note which tensors of a pass were overwritten, before they are dropped."""
        for place, tensor in held:
            self._overwritten[place] = self._overwritten.get(place) or tensor.overwritten

    def end_pass(self) -> None:
        self._recent.clear()


def read(structure: Any) -> Any:
    """A structure with the value of each `HeldTensor` in its place."""
    return containers.replaced(structure, lambda x: isinstance(x, HeldTensor), HeldTensor.get)
