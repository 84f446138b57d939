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
from graphtap.formats.frameworks.internals import internal_attribute
from graphtap.formats.frameworks.trace import write_count
from graphtap.recording.probing.reducing import TensorReduction


def is_tensor(item: Any) -> bool:
    return isinstance(item, torch.Tensor)


def base_of(tensor: Any) -> Any:
    """The tensor that this one is a view of, or None."""
    return internal_attribute("torch", tensor, "_base")


def _writes(tensor: Any) -> int | None:
    return None if tensor.is_inference() else write_count(tensor)


class HeldTensor:
    """A tensor, and maybe a copy that is read in its place once it has been overwritten."""

    __slots__ = ("_copy", "_tensor", "_writes", "layer")

    def __init__(self, tensor: Any, layer: str) -> None:
        self._tensor, self._writes, self.layer = tensor, _writes(tensor), layer
        self._copy: Any = None

    @property
    def overwritten(self) -> bool:
        # Under `inference_mode`, writes are not counted.
        return self._writes is None or write_count(self._tensor) != self._writes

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
        key, writes = (id(tensor), reduction), _writes(tensor)
        known = self._recent.get(key)
        if known and known[0]() is tensor and writes is not None and known[1] == writes:
            held = known[2]
        else:
            held = HeldTensor(reduction(tensor) if reduction else tensor, layer)
            self._recent[key] = weakref.ref(tensor), writes, held
        if writes is None or (
            reduction is None and (copy or self._overwritten.get(place, True) or _is_weight(tensor))
        ):
            held.protect()
        return held

    def learn(self, held: Iterable[tuple[Hashable, HeldTensor]]) -> None:
        """Note which tensors of a pass were overwritten, before they are dropped."""
        for place, tensor in held:
            self._overwritten[place] = self._overwritten.get(place) or tensor.overwritten

    def end_pass(self) -> None:
        self._recent.clear()


def _is_weight(tensor: Any) -> bool:
    """Whether an optimiser may write to the tensor, which it need not do after every pass."""
    base = base_of(tensor)
    owner = tensor if base is None else base
    return bool(owner.is_leaf and owner.requires_grad)


def read(structure: Any, kind: type = HeldTensor) -> Any:
    """A structure with the value of each `kind` of holder in its place."""
    return containers.replaced(structure, lambda x: isinstance(x, kind), lambda x: x.get())
