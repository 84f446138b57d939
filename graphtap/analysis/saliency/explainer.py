"""Runs a model for the saliency methods, and finds the samples and channels in what it gives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphtap.analysis.saliency import targets
from graphtap.analysis.saliency.patches import Patches
from graphtap.analysis.saliency.score_graph import ScoreGraph, inputs_before
from graphtap.analysis.structure.compute import size_at
from graphtap.compiler.expressions import calls
from graphtap.errors import InputError
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.inputs import examples, feeds
from graphtap.inputs.decoder_inputs import last_real
from graphtap.inputs.decoders import decoder_of
from graphtap.inputs.sample_axis import traced_layout
from graphtap.inputs.text import token_labels, token_texts
from graphtap.model import Model
from graphtap.plan import TopClass
from graphtap.results import Result
from graphtap.runs.sample_probe import measured_layout
from graphtap.tap import Tap

# For more, ONNX Runtime's optimiser repays its time.
_FEW_SAMPLES = 8


class Explainer:
    """A model with the inputs and the target to explain.

    `input` is the name of the input that is explained. `start` is the first tensor after it that
    has a gradient: the input itself, or its embeddings.
    """

    def __init__(self, model: Model, example: examples.Example, target: Any) -> None:
        source, self.target = targets.resolve(model.source, target, example.tokenizer)
        self.source = source
        self.model, self.example = model, example
        self._measured_axes: dict[str, int | None] = {}
        needed = inputs_before(source, self.target.tensor)
        fitted = feeds.fit_inputs(source, example.inputs, needed, any_batch=True)
        self.inputs, self.notes = example.inputs | fitted.arrays, list(example.notes)
        self._sizes = fitted.sizes
        self.graph = ScoreGraph(source, self.target.tensor, fitted.sizes)
        self.input, self.start = self.graph.explained(fitted.arrays)
        given = self.inputs[self.input]
        if not given.size:
            raise InputError(f"input {self.input!r} is empty, so there is nothing to explain.")
        axis = source.axes.batch(source.values[self.input]) if given.ndim > 1 else None
        self.count = 1 if axis is None else given.shape[axis]
        self.samples = self.by_sample(self.input, given)
        # The axis of colours in one sample, if the input is an image.
        self.colour_axis = examples.image_axis(source, self.input, self.samples[0])
        self.is_text = self.start != self.input and self.samples.ndim == 2
        self._weights = self.target.fixed
        self._taps: dict[tuple[str, ...], Tap] = {}
        self._is_decoder = decoder_of(source) is not None
        if self.target.positions is not None:
            self.target.positions = last_real(self._real_tokens())

    def aim(self, target: targets.Target) -> Explainer:
        """Explain other elements of the same tensor, with the taps that are compiled."""
        self.target, self._weights = target, target.fixed
        return self

    def of_sample(self, index: int, target: targets.Target) -> Explainer:
        """An explainer of one sample alone."""
        inputs = self._take([index]) if self.count > 1 else self.inputs
        alone = Explainer(self.model, replace(self.example, inputs=inputs), target)
        alone._taps = self._taps
        return alone

    def outputs(self) -> dict[str, Any]:
        if () not in self._taps:
            self._taps[()] = self.model.tap([])
        return dict(self.run(self._taps[()]).outputs)

    @property
    def spatial_sizes(self) -> tuple[int, ...]:
        """The sizes of one sample, without its channels."""
        if self.colour_axis is not None:
            return tuple(np.delete(self.samples.shape[1:], self.colour_axis).tolist())
        if self.is_text or self.samples.ndim < 3:
            return tuple(self.samples.shape[1:])
        channel = self.channel_axis(self.input, self.inputs[self.input])
        return tuple(np.delete(self.samples.shape, [0, channel]).tolist())

    def size_of(self, dim: Any) -> int | None:
        """A dimension's size for these inputs, if the graph shows it."""
        return size_at(dim, self._sizes)

    def patches(self, layer: str, tokens: int | None) -> Patches:
        """Where the image's patches are among a layer's tokens."""
        found = self.graph.patches(tokens, self.spatial_sizes) if tokens else None
        if found is None:
            raise InputError(
                f"the {tokens or 'dynamic'} tokens of {layer!r} make no grid over the image. "
                "Choose another layer with `--layer`, or use `--method integrated`."
            )
        return found

    def set_region(self, given: Any) -> None:
        """Explain only the scores at a pixel (x, y), or in a box (x1, y1, x2, y2)."""
        if self.colour_axis is None or self.target.index is not None:
            raise InputError("a region is for an image's scores of a class, not for an expression.")
        try:
            box = np.array(given, np.float64).ravel()
        except (TypeError, ValueError):
            box = np.zeros(0)
        box = np.concatenate([box, box + 1]) if box.size == 2 else box
        size = np.array(self.spatial_sizes[::-1])
        if box.size != 4 or not ((box[:2] >= 0) & (box[:2] < box[2:]) & (box[2:] <= size)).all():
            raise InputError(
                f"a region is x, y or x1, y1, x2, y2, within the {size[0]}×{size[1]} pixels that "
                f"the model sees, not {given!r:.60}."
            )
        self.target.box, self.target.region = box, box / np.tile(size, 2)

    def _real_tokens(self) -> Array:
        """Samples × tokens, which is False at padding."""
        shape, real = self.samples.shape[:2], None
        if (decoder := decoder_of(self.source)) is not None:
            shape = np.shape(self.inputs[decoder.data])[:2]
            if decoder.mask is not None and decoder.mask.name in self.inputs:
                real = decoder.mask.real(self.inputs[decoder.mask.name], shape[1])
        else:
            masks = self.source.axes.padding.real_tokens(
                self.source.values[self.input], self.inputs
            )
            real = next((mask for mask in reversed(masks.values()) if mask.shape == shape), None)
        return np.ones(shape, bool) if real is None else real

    def layer_graph(self) -> ScoreGraph | None:
        """The graph in which to look for a class activation map's layers."""
        if self.target.expression is None:
            return self.graph
        # The last tensor that it reads holds the scores, and is no feature map itself.
        source, tree = self.model.source, self.target.expression.tree
        read = {call.name for call in calls.in_order(tree) if call.function == calls.TENSOR}
        data = [n for n, x in source.outline.tensors.items() if n in read and x.kind == "data"]
        return ScoreGraph(source, data[-1], self._sizes) if data else None

    def batch_axis(self, name: str, array: Array) -> int | None:
        """The axis of samples in a tensor's value. None if a single sample has no such axis."""
        axis = self.source.axes.batch(self.source.values[name])
        if axis is None and self.count > 1:
            axis = self._measured_axis(name)
        elif axis is None and array.shape[:1] == (1,):
            axis = 0
        if axis is not None and array.shape[axis : axis + 1] == (self.count,):
            return axis
        if self.count > 1:
            raise InputError(f"{name!r} has no axis of samples. Explain one sample at a time.")
        return None

    def _measured_axis(self, name: str) -> int | None:
        """The axis of samples that the graph does not show, from runs of two and three samples."""
        if name not in self._measured_axes:
            tap = self.model.tap(self._selection(name), outputs=False)
            two, three = (
                tap.runner.run(self._take(rows), any_batch=True).values[name]
                for rows in ([0, 1], [0, 0, 1])
            )
            layout = measured_layout(two, three)
            self._measured_axes[name] = None if layout is None or layout.merged else layout.axis
        return self._measured_axes[name]

    def _take(self, rows: list[int]) -> dict[str, Any]:
        """The inputs of some of the samples."""
        taken = dict(self.inputs)
        for name, array in self.inputs.items():
            layout = traced_layout(self.source, name, array)
            if layout is not None and layout.split(array, self.count) is not None:
                taken[name] = layout.take(array, self.count, np.array(rows))
        return taken

    def by_sample(self, name: str, array: Array) -> Array:
        """A tensor's value with the samples first."""
        axis = self.batch_axis(name, array)
        return array[None] if axis is None else np.moveaxis(array, axis, 0)

    def channel_axis(self, name: str, array: Array) -> int:
        """The axis of channels in `by_sample(name, array)`."""
        axis = self.source.axes.channel_or_usual(self.source.values[name], array.ndim)
        batch = self.batch_axis(name, array)
        return axis + (batch is None or axis < batch)

    def tap(self, tensor: str, **options: Any) -> Tap:
        select = [self._selection(tensor), self._selection(self.target.tensor)]
        return self.model.tap(select, outputs=False, **options)

    def _selection(self, name: str) -> Any:
        computed = name == self.target.tensor and self.target.expression is not None
        return {name: self.target.expression} if computed else name

    def run(self, tap: Tap, inputs: dict[str, Any] | None = None, **options: Any) -> Result:
        result = tap.runner.run(self.inputs | (inputs or {}), any_batch=True, **options)
        self.notes += [note for note in result.notes if note not in self.notes]
        return result

    def gradients(self, tensors: Sequence[str]) -> Result:
        """A run with the target's gradient at some tensors."""
        scores, select = self.target.key, [*map(self._selection, (*tensors, self.target.tensor))]
        # A detector's tap runs once for each detection.
        is_brief = self.count <= _FEW_SAMPLES and self.target.box is None
        model = self.model.with_runtime(runs_briefly=is_brief)
        if self._weights is None and (objective := self._top_class()) is not None:
            return self.run(model.tap(select, outputs=False, grad=objective))
        key = (self.target.tensor, *tensors)
        if key not in self._taps:
            self._taps[key] = model.tap(select, outputs=False, grad={scores: 0.0})
        tap, cotangent = self._taps[key], self._cotangent()
        if cotangent is None:
            cotangent = self.weights(self.run(tap))
        return self.run(tap, grad={scores: cotangent})

    def _class_shape(self) -> tuple[Any, ...]:
        """The scores' shape, if the target is a whole class, and the samples are first."""
        target, value = self.target, self.source.values[self.target.tensor]
        shape = facts.shape_of(value) or ()
        is_part = any(x is not None for x in (target.index, target.positions, target.region))
        if is_part or len(shape) < 2 or not (target.axis or 0) % len(shape):
            return ()
        return shape if self.source.axes.batch(value) == 0 or shape[0] == self.count == 1 else ()

    def _top_class(self) -> Any:
        """An objective that finds each sample's top class in the graph, if that is the target."""
        target, shape = self.target, self._class_shape()
        if not shape or target.classes is not None:
            return None
        if len(shape) == 2:
            return TopClass(target.tensor, 1)
        if not self.model.runtime.abilities.runs_onnx:
            return None
        return targets.of_classes(target.by_class(self.model[target.tensor]))

    def _cotangent(self) -> Any:
        """The weights of the scores, or what broadcasts to them, if it needs no run to find."""
        if self._weights is not None or self.target.expression is not None:
            return 1.0 if self._weights is None else self._weights
        shape, axis = self._class_shape(), self.target.axis or 0
        if not shape or self.target.classes is None or not isinstance(shape[axis], int):
            return None
        sizes = [self.count, *[1] * (len(shape) - 1)]
        sizes[axis] = shape[axis]
        return self.target.weights(np.zeros(sizes, np.float32), 0)

    def weights(self, result: Result) -> Array:
        """The cotangent of the scores. The first result chooses the classes, for all later ones."""
        if self._weights is None:
            scores = result.values[self.target.tensor]
            self._weights = self.target.weights(scores, self.batch_axis(self.target.tensor, scores))
        return self._weights

    def score(self, result: Result) -> Array:
        """Each sample's explained score."""
        weights, scores = self.weights(result), result.values[self.target.tensor]
        # Another class's score may be infinite.
        chosen = np.where(weights != 0, scores, 0).astype(np.float64) * weights
        total: Array = self.by_sample(self.target.tensor, chosen).reshape(self.count, -1).sum(1)
        return total

    def labels(self) -> Iterator[str]:
        """What is explained for each sample, in words."""
        if self.target.label is not None:
            yield self.target.label
            return
        if self.target.expression is not None:
            yield from [self.target.tensor] * self.count
        elif self.target.classes is None:
            yield from [f"part of {self.target.tensor}"] * self.count
        for number in self.target.classes or ():
            if self.target.positions is not None:
                tokenizer = self.example.tokenizer
                text = f"{token_texts(tokenizer, [number])[0]!r} (id {number})"
                yield f"next token {text if tokenizer else number}"
                continue
            name = self.target.names.get(number)
            yield f"{name} (class {number})" if name else f"class {number}"

    def images(self) -> Array | None:
        if self.colour_axis is None:
            return None
        planes = np.moveaxis(self.samples, self.colour_axis + 1, -1)
        return np.stack([examples.pixels(sample, self.example.recipe) for sample in planes])

    def tokens(self, heat: Array) -> tuple[list[list[str]] | None, Array]:
        """The tokens of each text, and `heat` with any padding moved to the end, as zeros."""
        if not self.is_text or heat.shape != self.samples.shape:
            return None, heat
        kept = self._real_tokens()
        order = np.argsort(~kept, axis=1, kind="stable")
        tokenizer = self.example.tokenizer
        pairs = zip(self.samples.astype(np.int64), kept, strict=True)
        rows = [row[keep].tolist() for row, keep in pairs]
        if self._is_decoder:
            words = [token_labels(tokenizer, row) for row in rows]
        else:
            words = [[(tokenizer and tokenizer.id_to_token(i)) or str(i) for i in r] for r in rows]
        return words, np.take_along_axis(np.where(kept, heat, 0), order, 1)
