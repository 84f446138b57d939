"""The calls of a model's layers in one run, and the tensors that enter and leave each.

A *mark* is one event of a tensor entering or leaving a call. Marks are numbered in the order in
which they happen, and the rest of this package refers to a mark by that number. So a tensor that
leaves one layer and enters the next has two marks. At each mark, a recording copies the tensor, and
an export inserts a `Mark` node, which no exporter can remove or fuse across.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from graphtap.formats.frameworks import containers
from graphtap.formats.frameworks.internals import internal

# Takes a tensor and the mark's number, and gives the tensor that the model goes on with.
MarkFunction: TypeAlias = Callable[[Any, int], Any]


@dataclass(frozen=True)
class LayerInfo:
    """A layer's path, type and settings. The path of the whole model is empty."""

    path: str
    type: str
    settings: Mapping[str, int | float | str] = field(default_factory=dict)


@dataclass(eq=False)
class Call:
    """One call of a layer.

    `inputs` and `outputs` are the numbers of its marks, and `start` is that of the first mark after
    its inputs.
    """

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
class _OpenCall:
    """A call that has been entered and not yet left."""

    call: Call
    swaps: list[containers.Swap] = field(default_factory=list)
    # Each argument that a mark replaced, its replacement, and how often that had been written to.
    replaced: list[tuple[Any, Any, int | None]] = field(default_factory=list)


class Trace:
    """Collects the calls and marks of one run, and passes the tensor at each mark to `mark`.

    An `eager` trace needs the values of tensors, so the adapter must turn compilation off.
    """

    def __init__(
        self, is_tensor: containers.IsTensor, mark: MarkFunction | None = None, eager: bool = False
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
        self._open: list[_OpenCall] = []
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
        opened = _OpenCall(Call(layer, self._open[-1].call if self._open else None))
        self._open.append(opened)
        self.calls.append(opened.call)

        def mark(tensor: Any) -> Any:
            marked = self._marked(tensor, opened.call, opened.call.inputs)
            if marked is not tensor:
                opened.replaced.append((tensor, marked, write_count(marked)))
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
            if write_count(marked) != writes:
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


def require_write_counts() -> None:
    """Refuse a PyTorch for which `write_count` would miss every write."""
    internal("torch.Tensor._version")


def write_count(tensor: Any) -> int | None:
    """The number of in-place writes to a PyTorch tensor. Other frameworks' tensors give None."""
    return getattr(tensor, "_version", None)
