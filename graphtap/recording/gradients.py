"""Records the gradients at every layer's inputs and outputs, for PyTorch.

PyTorch's own backward hooks refuse layers that work in place. So each mark passes on a copy of its
tensor instead, and autograd is asked for the gradient at the place where the copy was made.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge

from graphtap.errors import GradientError, InputError, listing
from graphtap.formats.frameworks import containers
from graphtap.formats.frameworks.adapter import Adapter, ModelArguments
from graphtap.formats.frameworks.error_messages import one_line
from graphtap.formats.frameworks.internals import internal_attribute
from graphtap.formats.frameworks.pytorch import PyTorch
from graphtap.formats.frameworks.trace import Trace, write_count
from graphtap.graph.layers.selection import Patterns
from graphtap.recording.objective import SoftmaxProducer, cotangents
from graphtap.recording.recorder import Recorder
from graphtap.results import Result

# The places where a backward pass starts, and the cotangent at each.
_Start: TypeAlias = tuple[list[Any], list[Any]]


class _KeepingTrace(Trace):
    """A trace that keeps what the model returned, in the model's own containers."""

    returned: Any = None

    def leave(self, outputs: Any) -> Any:
        # The whole model is the last call to be left.
        self.returned = super().leave(outputs)
        return self.returned


class GradientRecorder(Recorder):
    """A recorder that can also run a backward pass from an objective."""

    def __init__(self, adapter: Adapter, given: ModelArguments) -> None:
        super().__init__(adapter, given)
        assert isinstance(adapter, PyTorch)
        adapter.differentiable = True
        self.trace = self._keeping = _KeepingTrace(adapter.is_tensor, self.mark, eager=True)
        # Edges of autograd's graph: after each mark, and before each mark of a newly seen argument.
        self._after: dict[int, Any] = {}
        self._before: dict[int, Any] = {}
        self._leaves: dict[int, Any] = {}
        self._softmaxes: dict[int, SoftmaxProducer] = {}
        self._copies: dict[int, Any] = {}
        # Results that shared memory with an argument, with the count of writes to their copies.
        self._aliases: list[tuple[str, Any, int | None]] = []

    @contextlib.contextmanager
    def tracking_gradients(self) -> Iterator[None]:
        """A context in which all float weights require gradients, frozen ones too, as in a tap."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            for weight in self.adapter.parameters().values():
                if weight.is_floating_point() and not weight.requires_grad:
                    stack.callback(weight.requires_grad_, False)
                    weight.requires_grad_(True)
            yield

    def passed_on(self, tensor: Any, number: int) -> Any:
        if not tensor.is_floating_point() or not torch.is_grad_enabled():
            return tensor
        call, source = self.trace.marks[number], tensor
        if not tensor.requires_grad:
            first = self.origins.get(number, number)
            if first not in self._leaves:
                self._leaves[first] = tensor.detach().clone().requires_grad_()
            source = self._leaves[first]
        copy = self._copies[number] = source.clone()
        self._after[number] = get_gradient_edge(copy)
        if number in call.inputs and number not in self.origins:
            self._before[number] = get_gradient_edge(source)
        if softmax := _softmax_producer(tensor) or self._softmaxes.get(
            self.origins.get(number, -1)
        ):
            self._softmaxes[number] = softmax
        arguments = [self._copies[mark] for mark in call.inputs if mark in self._copies]
        if number in call.outputs and any(_share_memory(tensor, other) for other in arguments):
            self._aliases.append((call.layer.path, copy, write_count(copy)))
        return copy

    def run(self) -> None:
        random_state = _random_state()
        super().run()
        written = [path for path, copy, writes in self._aliases if write_count(copy) != writes]
        self._copies.clear()
        if not written:
            return
        # Such a write did not reach the argument. That matters only if it is read again.
        _set_random_state(*random_state)
        plain = self.adapter.outputs(self.given)
        for tensor, mark in zip(plain.values(), self.trace.calls[0].outputs, strict=True):
            a, b = (x.astype(np.float64) for x in (self.adapter.numpy(tensor), self.arrays[mark]))
            if not np.allclose(a, b, 1e-4, 1e-6, equal_nan=True):
                raise GradientError(
                    f"{self.adapter.name} writes to the result of {listing(written)}, and counts "
                    "on that changing the input too, so its gradients by layer are not defined. "
                    "Write `y = y + z` for `y += z` there, or record without `grad`."
                )

    def backward(self, forward: Result, grad: Any, labels: Any, weights: Patterns | None) -> None:
        # The losses are classes, which can be called too.
        if callable(grad) and not isinstance(grad, type):
            ends, starts = self._start_at_function(grad, labels)
        else:
            ends, starts = self._start_at_tensors(forward, grad, labels)
        parameters = self.adapter.parameters()
        chosen = [] if weights is None else forward.parameters[weights].keys()
        places: dict[tuple[str, Any], Any] = {
            **{("after", mark): edge for mark, edge in self._after.items()},
            **{("before", mark): edge for mark, edge in self._before.items()},
            **{("weight", p): parameters[p] for p in chosen if parameters[p].requires_grad},
        }
        try:
            found = torch.autograd.grad(ends, list(places.values()), starts, allow_unused=True)
        except RuntimeError as cause:
            raise GradientError(
                f"PyTorch cannot differentiate this model: {one_line(cause)}"
            ) from cause
        for (kind, key), gradient in zip(places, found, strict=True):
            if gradient is not None:
                self.found[kind, key] = np.asarray(self.adapter.numpy(gradient), order="C")
            else:
                like = self.adapter.numpy(parameters[key]) if kind == "weight" else self.arrays[key]
                self.found[kind, key] = np.zeros_like(like)

    def _start_at_tensors(self, forward: Result, grad: Any, labels: Any) -> _Start:
        marks = {name: mark for mark, name in self.naming().names.items()}
        softmaxes = {name: self._softmaxes[m] for name, m in marks.items() if m in self._softmaxes}
        seeds = cotangents(forward, grad, labels, softmaxes)
        self.loss, self.notes = seeds.loss, seeds.notes
        ends = [self._before.get(marks[n]) or self._after.get(marks[n]) for n in seeds.grads]
        if None in ends:
            raise GradientError(
                f"{listing(seeds.grads)} is computed under `torch.no_grad`, so it has no gradient."
            )
        return ends, [self.adapter.tensor(seed) for seed in seeds.grads.values()]

    def _start_at_function(self, function: Callable[[Any], Any], labels: Any) -> _Start:
        """Call the objective with what the model returned, so that autograd follows it."""
        if labels is not None:
            raise InputError(
                "a function is given only the model's output, and no `labels`. Write them into "
                "it, as in `grad=lambda out: loss(out, labels)`."
            )
        # When the trace ended, it put the unmarked tensors back into lists and dicts.
        marked, swaps = iter(self.output_tensors.values()), list[containers.Swap]()
        returned = containers.replaced(
            self._keeping.returned, self.adapter.is_tensor, lambda _: next(marked), swaps
        )
        try:
            score = function(returned)
        finally:
            containers.undo(swaps)
        if not isinstance(score, torch.Tensor):
            raise GradientError(
                f"the function given as `grad` returned {type(score).__name__}, not a tensor. "
                "Compute the objective with PyTorch, and return it."
            )
        if not score.requires_grad or not score.is_floating_point():
            raise GradientError(
                "the result of the function given as `grad` has no gradient. Return a float "
                "tensor that is computed from the output, without `detach` or `argmax`."
            )
        return [score], [torch.ones_like(score)]


def _softmax_producer(tensor: Any) -> SoftmaxProducer | None:
    maker = tensor.grad_fn
    op = {"SoftmaxBackward0": "Softmax", "LogSoftmaxBackward0": "LogSoftmax"}.get(
        type(maker).__name__
    )
    if op is None:
        return None
    # Only this saved attribute has the axis. Autograd gives a negative one as an unsigned number.
    axis = internal_attribute("torch", maker, "_saved_dim")
    return SoftmaxProducer(op, (axis + 2**63) % 2**64 - 2**63)


def _random_state() -> tuple[Any, list[Any]]:
    """What a second run needs in order to drop the same units as the first."""
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return torch.get_rng_state(), on_gpus


def _set_random_state(on_cpu: Any, on_gpus: list[Any]) -> None:
    torch.set_rng_state(on_cpu)
    torch.cuda.set_rng_state_all(on_gpus)


def _share_memory(a: Any, b: Any) -> bool:
    dense = a.layout == b.layout == torch.strided
    return bool(dense and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr())
