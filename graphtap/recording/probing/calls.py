"""The calls of a model's modules in the latest pass."""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from graphtap.formats.frameworks import containers
from graphtap.recording.probing import backward
from graphtap.recording.probing.backward import CallInGraph, GradientSum, GraphPosition
from graphtap.recording.probing.reducing import LayerReductions
from graphtap.recording.probing.values import HeldTensor, TensorHolder, is_tensor, read


@dataclass(eq=False, slots=True, repr=False)
class ModuleCall:
    """One call of a module. `arguments` and `result` have a `HeldTensor` for each tensor.

    `held` and `gradients` list the tensors of each side, the inputs and the outputs, in order.
    """

    layer: str
    entered: int
    differentiable: bool
    left: int = -1
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    held: tuple[list[HeldTensor], list[HeldTensor]] = field(default_factory=lambda: ([], []))
    gradients: tuple[list[GradientSum], list[GradientSum]] = field(default_factory=lambda: ([], []))
    places: list[tuple[Hashable, HeldTensor]] = field(default_factory=list)

    @property
    def forward_input(self) -> Any:
        return read(self.arguments)

    @property
    def forward_output(self) -> Any:
        return read(self.result)

    @property
    def has_gradients(self) -> bool:
        return any(gradient.get() is not None for gradient in self.gradients[1])

    @property
    def backward_input(self) -> Any:
        if not self.has_gradients:
            return None
        found = [gradient.get() for gradient in self.gradients[0]]
        if any(gradient is not None for gradient in found):
            # As from PyTorch's hooks, the other inputs then get zeros.
            pairs = zip(found, self.held[0], strict=True)
            found = [held.zeros() if g is None and held is not _NOTHING else g for g, held in pairs]
        remaining = iter(found)
        return tuple(_filled(argument, remaining) for argument in self.arguments)

    @property
    def backward_output(self) -> Any:
        if not self.has_gradients:
            return None
        found = _filled(self.result, (gradient.get() for gradient in self.gradients[1]))
        return found if isinstance(found, tuple | dict) else (found,)


def _filled(structure: Any, gradients: Iterator[Any]) -> Any:
    """The structure with the next gradient in the place of each tensor, and None for all else."""
    if _is_held(structure):
        return next(gradients)
    if not containers.leaves(structure, _is_held):
        return None
    parts = {key: _filled(item, gradients) for key, item in containers.items(structure)}
    if all(part is None for part in parts.values()):
        return None
    return tuple(parts.values()) if isinstance(structure, tuple | list) else parts


def _is_held(item: Any) -> bool:
    return isinstance(item, HeldTensor)


class _Running(threading.local):
    """What one thread knows of the pass that it is in."""

    def __init__(self) -> None:
        self.open: list[tuple[Any, ModuleCall, CallInGraph]] = []
        self.finished: list[CallInGraph] = []
        self.leaving: list[Any] = []
        self.positions: dict[Hashable, GraphPosition] = {}
        # The frame of the outermost call, and the number of its first node.
        self.frame: FrameType | None = None
        self.start = 0


class LatestPass:
    """Collects the calls that the hooks report. `calls` has those of each layer, in order.

    A pass is a call of the model, which is the first of `layers`. One of its parts, called alone,
    replaces only that part's calls.
    """

    def __init__(
        self,
        layers: Mapping[Any, str],
        reductions: LayerReductions,
        values: bool,
        gradients: bool,
        on_start: Callable[[], None],
    ) -> None:
        self._layers, self._reductions, self._on_start = layers, reductions, on_start
        self._values, self._gradients = values, gradients
        self._holder, self._running, self._clock = TensorHolder(), _Running(), itertools.count()
        self.calls: dict[str, list[ModuleCall]] = {}
        self.unsure: dict[str, backward.Ambiguity] = {}

    def enter(self, layer: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        running = self._running
        if running.open and running.open[0][0] is module and not _is_running(running.frame):
            # An interrupt ended the last pass, and no hook was told.
            self._end_pass()
        if not running.open:
            self._start_pass(module)
        call = ModuleCall(layer, next(self._clock), torch.is_grad_enabled())
        in_graph = CallInGraph(layer)
        call.arguments = self._kept(args, module, call, in_graph, 0)
        call.keywords = self._kept(kwargs, module, call, in_graph, 0) if kwargs else {}
        in_graph.start = backward.next_node_number()
        running.open.append((module, call, in_graph))

    def leave(self, module: Any, args: Any, result: Any) -> None:
        running = self._running
        if not running.open or running.open[-1][0] is not module:
            return
        _, call, in_graph = running.open.pop()
        in_graph.end, call.left = backward.next_node_number(), next(self._clock)
        call.result = self._kept(result, module, call, in_graph, 1)
        if backward.backward_pass_id() < 0:
            self.calls.setdefault(call.layer, []).append(call)
        else:
            self._add_recomputed(call)
        if self._gradients and call.differentiable:
            running.finished.append(in_graph)
            # A module may leave a tensor in an attribute, for a further term of the loss.
            running.leaving += [x for x in vars(module).values() if type(x) is torch.Tensor]
        if not running.open:
            leaving = [*containers.leaves(result, is_tensor), *running.leaving]
            if running.finished:
                self.unsure |= backward.listen(running.finished, running.start, leaving)
            self._end_pass()

    def _start_pass(self, module: Any) -> None:
        running = self._running
        running.frame, running.start = _calling_frame(), backward.next_node_number()
        if backward.backward_pass_id() >= 0:
            return
        self._on_start()
        inside = self._layers if module is next(iter(self._layers)) else module.modules()
        for layer in (self._layers[inner] for inner in inside if inner in self._layers):
            self.unsure.pop(layer, None)
            for call in self.calls.pop(layer, ()):
                self._holder.learn(call.places)

    def _end_pass(self) -> None:
        vars(self._running).update(open=[], finished=[], leaving=[], positions={}, frame=None)
        self._holder.end_pass()

    def _kept(
        self, structure: Any, module: Any, call: ModuleCall, in_graph: CallInGraph, side: int
    ) -> Any:
        """The inputs or outputs of a call, with a `HeldTensor` in the place of each tensor."""
        if type(structure) is torch.Tensor:
            return self._keep(module, call, in_graph, side, structure)
        if type(structure) is tuple and len(structure) == 1 and type(structure[0]) is torch.Tensor:
            return (self._keep(module, call, in_graph, side, structure[0]),)
        keep = functools.partial(self._keep, module, call, in_graph, side)
        return containers.replaced(structure, is_tensor, keep)

    def _keep(
        self, module: Any, call: ModuleCall, in_graph: CallInGraph, side: int, tensor: Any
    ) -> HeldTensor:
        held, gradient, layer = _NOTHING, _NO_GRADIENT, call.layer
        reduction = self._reductions.of(layer, module, tensor)
        if self._values:
            # The caller may write to what it gives the model, and to what it gets back.
            copy = not self._running.open or (not side and vars(module).get("inplace") is True)
            place = (layer, side, len(call.held[side]), module.training, call.differentiable)
            held = self._holder.hold(tensor, layer, place, reduction, copy)
            call.places.append((place, held))
        if self._gradients and call.differentiable and tensor.requires_grad:
            gradient = GradientSum(reduction)
            (in_graph.outputs if side else in_graph.inputs).append(
                (self._position(tensor), gradient)
            )
        call.held[side].append(held)
        call.gradients[side].append(gradient)
        return held

    def _position(self, tensor: Any) -> GraphPosition:
        """A tensor's position, which it has at the next layer too, unless it was written to."""
        positions, edge = self._running.positions, (tensor.grad_fn, tensor.output_nr)
        if edge[0] is None:
            return GraphPosition(tensor)
        if edge not in positions:
            positions[edge] = GraphPosition(tensor)
        return positions[edge]

    def _add_recomputed(self, again: ModuleCall) -> None:
        """Reentrant checkpointing builds a call's graph only when it repeats it, in `backward`."""
        calls = [call for call in self.calls.get(again.layer, ()) if not call.differentiable]
        if len(calls) > 1:
            calls = [call for call in calls if self._values and _same_outputs(call, again)]
        if calls and again.differentiable and again.held[1]:
            calls[-1].gradients = again.gradients


# These stand for a value that is not kept, and for the gradient of a tensor that has none.
_NOTHING, _NO_GRADIENT = HeldTensor(torch.empty(0), ""), GradientSum(None)


def _same_outputs(a: ModuleCall, b: ModuleCall) -> bool:
    pairs = zip(a.held[1], b.held[1], strict=False)
    return all(torch.equal(x.get(), y.get()) for x, y in pairs)


def _calling_frame() -> FrameType | None:
    """The frame in which PyTorch runs the current module and its hooks."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.nn.modules.module":
        frame = frame.f_back
    return frame


def _is_running(wanted: FrameType | None) -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None
