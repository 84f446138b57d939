"""Exports a live model with as many dynamic axes as it allows, and checks what comes out."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from graphtap.errors import GraphtapError, InputError, ModelError, listing
from graphtap.formats.frameworks import containers
from graphtap.formats.frameworks.adapter import Adapter, ModelArguments
from graphtap.formats.frameworks.error_messages import one_line
from graphtap.formats.frameworks.exporters import BATCH, SEQUENCE, DynamicAxes
from graphtap.formats.frameworks.marked_graph import ExportSignature, finish_export
from graphtap.formats.frameworks.trace import MarkFunction, Trace
from graphtap.formats.onnx import reading
from graphtap.formats.source import Source
from graphtap.graph.facts import Array
from graphtap.graph.shapes.inference import Oracle

Outputs: TypeAlias = dict[str, Array]
# Opens a graph, given its name, as a function from inputs to outputs.
Opener: TypeAlias = Callable[[ir.Model, str], Callable[[Mapping[str, Any]], Outputs]]
# The largest error that is rounding, as a share of an output's largest value.
_TOLERANCE = {"float16": 2e-2, "bfloat16": 1e-1}
_USUAL_TOLERANCE = 1e-3


class CheckedExport:
    """Exports one model, and checks the graph against the framework on several input sizes."""

    def __init__(
        self, adapter: Adapter, given: ModelArguments, oracle: Oracle | None, opener: Opener
    ) -> None:
        self._adapter, self._given, self._oracle, self._opener = adapter, given, oracle, opener
        tensors = containers.leaves((given.args, given.kwargs), adapter.is_tensor)
        self._arrays = [np.array(adapter.numpy(tensor)) for tensor in tensors]
        if not tensors:
            raise InputError(
                f"the example for {adapter.name} holds no array. Give an array, a tuple of "
                "arguments, or a dict of keyword arguments."
            )

    def source(self) -> Source:
        """The graph with the most dynamic axes that exports and passes the check."""
        adapter = self._adapter
        expected = self._reference(self._arrays)
        failure: Exception | None = None
        for dynamic in self._dynamic_axis_choices(expected):
            try:
                variants = list(self._runs_at_other_sizes(dynamic))
                with _quiet():
                    source = self._exported(dynamic, list(expected))
                self._check(source, [(self._arrays, expected), *variants])
            except MemoryError:
                raise
            except Exception as error:
                failure = error
                continue
            if failure is not None:
                any_batch = any(BATCH in axes.values() for axes in dynamic)
                fixed = "Every size but the batch" if any_batch else "The batch size"
                source.notes.append(
                    f"{fixed} is fixed, since another did not work: {_reason(failure)}"
                )
            return source
        assert failure is not None
        raise ModelError(
            f"{adapter.name} cannot be exported from {adapter.framework}: {_reason(failure)}\n"
            "`gt.record(model, x)` gives every layer's inputs and outputs without an export."
        ) from failure

    def _arguments_with(self, tensors: Sequence[Any]) -> ModelArguments:
        given, remaining = self._given, iter(tensors)
        args, kwargs = containers.replaced(
            (given.args, given.kwargs), self._adapter.is_tensor, lambda _: next(remaining)
        )
        return replace(given, args=args, kwargs=kwargs)

    def _reference(self, arrays: Sequence[Array]) -> Outputs:
        """The framework's own outputs for some inputs."""
        adapter = self._adapter
        given = self._arguments_with([adapter.tensor(array) for array in arrays])
        with adapter.translating_errors(given), adapter.unchanged():
            outputs = adapter.outputs(given)
        return {name: np.array(adapter.numpy(tensor)) for name, tensor in outputs.items()}

    def _dynamic_axis_choices(self, expected: Outputs) -> list[DynamicAxes]:
        """The sets of dynamic axes to try, the largest first."""
        arrays, others = self._arrays, self._adapter.dynamic_axes(self._arrays)
        if self._adapter.declares_batch:
            return [others]
        batch = self._batch_on(0)
        if self._adapter.time_first and not self._batch_is_first(expected):
            with contextlib.suppress(ModelError):
                self._reference(self._resized(self._batch_on(1), lambda _, size: size + 1))
                batch = self._batch_on(1)
        both = [more | own for more, own in zip(others, batch, strict=True)]
        choices: list[DynamicAxes] = [both, batch, [{} for _ in arrays]]
        return [dynamic for index, dynamic in enumerate(choices) if dynamic not in choices[:index]]

    def _batch_on(self, axis: int) -> DynamicAxes:
        sizes = [array.shape[axis] if array.ndim > axis else None for array in self._arrays]
        first = next((size for size in sizes if size), -1)
        return [{axis: BATCH} if size == first else {} for size in sizes]

    def _batch_is_first(self, expected: Outputs) -> bool:
        """Whether the last row of the inputs alone gives the last row of the first output."""
        if self._arrays[0].ndim < 2 or len(self._arrays[0]) < 2:
            return True
        rows = self._arrays[0].shape[:1]
        try:
            alone = self._reference([a[-1:] if a.shape[:1] == rows else a for a in self._arrays])
        except GraphtapError:
            return False
        part, whole = next(iter(alone.values())), next(iter(expected.values()))
        tails = [whole.take([-1], axis) for axis, n in enumerate(whole.shape) if (n,) == rows]
        return any(_mismatch(part, tail) is None for tail in tails)

    def _resized(self, dynamic: DynamicAxes, size: Callable[[str, int], int]) -> list[Array]:
        arrays = []
        for array, axes in zip(self._arrays, dynamic, strict=True):
            for axis, name in axes.items():
                array = array.take(range(size(name, array.shape[axis])), axis, mode="wrap")
            arrays.append(array)
        return arrays

    def _runs_at_other_sizes(self, dynamic: DynamicAxes) -> Iterator[tuple[list[Array], Outputs]]:
        """Inputs of other sizes with their outputs, to catch a size exported as a constant."""

        def other(name: str, size: int) -> int:
            if name == BATCH:
                return 4 if size == 3 else 3
            if name.startswith(SEQUENCE):
                return size - 1 if size > 2 else size + 1
            return 2 * size

        def single(name: str, size: int) -> int:
            return 1 if name == BATCH else size

        def uneven(name: str, size: int) -> int:
            return 1 if name == BATCH else size + 1

        for size in (other, single) if any(dynamic) else ():
            arrays = self._resized(dynamic, size)
            if any(a.shape != b.shape for a, b in zip(arrays, self._arrays, strict=True)):
                yield arrays, self._reference(arrays)
        if any(
            not name.startswith((BATCH, SEQUENCE)) for axes in dynamic for name in axes.values()
        ):
            # Strides round differently here, if the model takes such a size at all.
            with contextlib.suppress(ModelError):
                arrays = self._resized(dynamic, uneven)
                yield arrays, self._reference(arrays)

    def _exported(self, dynamic: DynamicAxes, outputs: list[str]) -> Source:
        adapter, count = self._adapter, len(self._arrays)
        parameters, buffers = adapter.parameters(), adapter.buffers()
        state = {**parameters, **buffers}
        traces = []

        def function(tensors: Sequence[Any], mark: MarkFunction) -> list[Any]:
            marked = []

            def kept(tensor: Any, number: int) -> Any:
                marked.append(mark(tensor, number))
                return marked[-1]

            traces.append(Trace(adapter.is_tensor, kept))
            weights = dict(zip(state, tensors[count:], strict=True))
            with adapter.unchanged():
                adapter.call(self._arguments_with(tensors[:count]), traces[-1], weights)
            return marked

        # Exporters take a size of 1 for a constant.
        traced = self._resized(dynamic, lambda name, size: 2 if name == BATCH else max(size, 2))
        tensors = [*map(adapter.tensor, traced), *state.values()]
        exported = adapter.exporter()(function, tensors, [*dynamic, *({} for _ in state)])
        model = exported.model
        signature = ExportSignature(
            dict(zip(self._given.names, self._arrays, strict=True)),
            dynamic,
            outputs,
            {path: adapter.numpy(tensor) for path, tensor in parameters.items()},
            {path: adapter.numpy(tensor) for path, tensor in buffers.items()},
        )
        notes = finish_export(model, traces[-1], signature)
        if exported.own_backward:
            notes.append(
                f"Part of {adapter.name} has a backward rule of its own, which ONNX cannot hold. "
                "Gradients through it are those of its forward code."
            )
        if unused := [path for path in parameters if path not in model.graph.initializers]:
            notes.append(f"These weights are never read, and are left out: {listing(unused)}.")
        model.producer_name, model.producer_version = "graphtap", None
        source = reading.read_proto(ir.to_proto(model), adapter.name, None, self._oracle)
        source.notes += [*adapter.mode_notes(self._given, traces[-1]), *notes]
        for array, axes in zip(self._arrays, dynamic, strict=True):
            source.sizes |= {n: array.shape[axis] for axis, n in axes.items() if n != BATCH}
        return source

    def _check(self, source: Source, cases: Sequence[tuple[Sequence[Array], Outputs]]) -> None:
        run = self._opener(source.model, source.name)
        names = [str(value.name) for value in source.model.graph.inputs]
        random: dict[str, None] = {}
        for arrays, expected in cases:
            found = run(dict(zip(names, arrays, strict=True)))
            for (name, wanted), got in zip(expected.items(), found.values(), strict=True):
                if (fault := _mismatch(got, wanted)) is None:
                    continue
                if got.shape != wanted.shape or not _mismatch(
                    self._reference(arrays)[name], wanted
                ):
                    shapes = listing(list(array.shape) for array in arrays)
                    raise ModelError(f"on inputs of shape {shapes}, the export's {name!r} {fault}.")
                random[name] = None
        if random:
            source.notes.append(
                f"{self._adapter.framework} gives another {listing(random)} on each run, so the "
                "export could not be checked against it."
            )


def _mismatch(found: Array, wanted: Array) -> str | None:
    """How an exported output differs from the framework's, or None if only by rounding."""
    if found.shape != wanted.shape:
        return f"has shape {list(found.shape)}, and the model's {list(wanted.shape)}"
    whole = wanted.dtype.kind in "biu"
    share = 0 if whole else _TOLERANCE.get(wanted.dtype.name, _USUAL_TOLERANCE)
    a, b = found.astype(np.complex128), wanted.astype(np.complex128)
    # Masked scores are huge, and would excuse any error in the others.
    scale = np.abs(b[np.abs(b) < 1e30]).max(initial=0)
    with np.errstate(all="ignore"):
        wrong = ~np.isclose(a, b, rtol=share, atol=share * max(scale, 1e-4), equal_nan=True)
        worst = np.abs(a - b)[wrong].max(initial=0)
    if wrong.any():
        return f"differs from the model's by up to {worst:.3g}, where values reach {scale:.3g}"
    return None


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, GraphtapError) else one_line(error)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A context that silences exporters, which warn of their internals and print whole graphs."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
