"""The calls of a model's layers in one run, and the tensors that enter and leave each.

Every such tensor passes through a mark, which has a number. A recording copies the tensor there.
An export puts a node there that no exporter can fuse across or remove.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from graphtap.formats.frameworks import containers

# Takes a tensor and the mark's number, and gives the tensor that the model goes on with.
Mark: TypeAlias = Callable[[Any, int], Any]


@dataclass(frozen=True)
class LayerInfo:
    """The root's path is empty."""

    path: str
    type: str
    settings: Mapping[str, int | float | str] = field(default_factory=dict)


@dataclass(eq=False)
class Call:
    """`inputs` and `outputs` are numbers of marks, and `start` that of the first one inside."""

    layer: LayerInfo
    parent: Call | None
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    start: int = 0

    @property
    def lineage(self) -> list[Call]:
        """The calls around this one and itself, outermost first, without the root."""
        return [] if self.parent is None else [*self.parent.lineage, self]


@dataclass
class _Open:
    call: Call
    swaps: list[containers.Swap] = field(default_factory=list)
    # Each argument that a mark replaced, its replacement, and how often that had been written to.
    replaced: list[tuple[Any, Any, int | None]] = field(default_factory=list)


class Trace:
    """An `eager` one needs the values of tensors, so nothing may be compiled."""

    def __init__(
        self, is_tensor: containers.IsTensor, mark: Mark | None = None, eager: bool = False
    ) -> None:
        self._is_tensor, self._mark, self.eager = is_tensor, mark, eager
        self.calls: list[Call] = []
        # The call of each mark.
        self.marks: list[Call] = []
        # Layers that ran where their tensors cannot be reached, as inside `jax.vmap`.
        self.hidden: dict[str, None] = {}
        # An adapter sets these. One tells whether tensors can be reached now, and the other
        # carries what the framework attaches to a tensor over to its replacement.
        self.reachable: Callable[[], bool] = lambda: True
        self.carry: Callable[[Any, Any], None] = lambda old, new: None
        self._open: list[_Open] = []
        self._swaps: list[containers.Swap] = []
        self._thread = threading.get_ident()

    def __enter__(self) -> None:
        self._thread = threading.get_ident()

    def __exit__(self, *error: object) -> None:
        containers.undo(self._swaps)

    def in_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def call(
        self,
        layer: LayerInfo,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if not self.reachable():
            self.hidden[layer.path] = None
            return function(*args, **kwargs)
        args, kwargs = self.enter(layer, args, kwargs)
        outputs = None
        try:
            outputs = function(*args, **kwargs)
        finally:
            outputs = self.leave(outputs)
        return outputs

    def enter(
        self, layer: LayerInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        opened = _Open(Call(layer, self._open[-1].call if self._open else None))
        self._open.append(opened)
        self.calls.append(opened.call)

        def mark(tensor: Any) -> Any:
            marked = self._marked(tensor, opened.call, opened.call.inputs)
            if marked is not tensor:
                opened.replaced.append((tensor, marked, _writes(marked)))
            return marked

        args, kwargs = containers.replaced(
            (args, dict(kwargs)), self._is_tensor, mark, opened.swaps
        )
        opened.call.start = len(self.marks)
        return args, kwargs

    def leave(self, outputs: Any) -> Any:
        opened = self._open.pop()
        results = {}

        def mark(tensor: Any) -> Any:
            marked = self._marked(tensor, opened.call, opened.call.outputs)
            results[id(tensor)] = marked
            return marked

        outputs = containers.replaced(outputs, self._is_tensor, mark, self._swaps)
        containers.undo(opened.swaps)
        for original, marked, writes in opened.replaced:
            if _writes(marked) != writes:
                # The layer works in place, and its caller may count on that.
                original.copy_(results.get(id(marked), marked))
        return outputs

    def _marked(self, tensor: Any, call: Call, numbers: list[int]) -> Any:
        numbers.append(len(self.marks))
        self.marks.append(call)
        marked = tensor if self._mark is None else self._mark(tensor, numbers[-1])
        if marked is not tensor:
            self.carry(tensor, marked)
        return marked


def _writes(tensor: Any) -> int | None:
    """PyTorch counts the writes to a tensor. The other frameworks' tensors take none."""
    return getattr(tensor, "_version", None)
