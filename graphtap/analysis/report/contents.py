"""Runs a model on some inputs, and keeps what a report shows of each tensor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.report import fused_attention, thumbnails
from graphtap.analysis.report.gradient_faults import GradientCause, gradient_cause
from graphtap.analysis.report.non_finite import Cause, CauseFinder
from graphtap.analysis.report.thumbnails import Tiles
from graphtap.analysis.report.token_labels import TokenLabels
from graphtap.analysis.statistics import units, unpadding
from graphtap.analysis.statistics.accumulator import Accumulator
from graphtap.analysis.statistics.checks import Alert, TensorStatistics, alerts
from graphtap.analysis.structure import compute
from graphtap.analysis.structure.summary import release
from graphtap.analysis.structure.timing import Timing, timing
from graphtap.analysis.structure.tree import Tree
from graphtap.analysis.true_precision import rounding_halves, rounding_note
from graphtap.compiler.expressions.expression import Expression
from graphtap.compiler.objective import tensors_read
from graphtap.errors import GraphtapError
from graphtap.graph import attention, facts
from graphtap.graph.facts import Array
from graphtap.inputs import examples, feeds
from graphtap.inputs.image_recipe import Recipe
from graphtap.model import Model, load
from graphtap.plan import Cotangents, CrossEntropy, MeanSquaredError, Sum, TopClass
from graphtap.results import Result, brief
from graphtap.tap import Tap

_LOSSES = (CrossEntropy, MeanSquaredError)
_OBJECTIVE_WORDS = {
    CrossEntropy: "the summed cross-entropy between the labels and",
    MeanSquaredError: "the samples' summed mean squared errors between the labels and",
    TopClass: "the sum of each sample's highest score in",
    Sum: "the sum of",
    Cotangents: "the sum of the given cotangents times",
}


@dataclass
class TensorEntry:
    """A tensor or weight in a report. `about` and `tiles` show the first run's first sample."""

    about: str
    statistics: TensorStatistics
    tiles: Tiles | None = None


@dataclass
class _ForwardPass:
    inputs: Mapping[str, Any]
    result: Result
    count: int
    # Only the first run has them, since it alone gives thumbnails.
    tokens: TokenLabels | None = None


class ReportContents:
    """The statistics and thumbnails of a model's tensors, over the batches given to `run`.

    Without any run, it has the structure and the weights.
    """

    def __init__(self, model: Model, grad: Any = None) -> None:
        self.objective = grad() if any(grad is loss for loss in _LOSSES) else grad
        self.tensors: dict[str, TensorEntry] = {}
        self.samples = 0
        self.sizes: dict[str, int] = {}
        # The first sample of each input that is an image. Its pixels may be NaN or infinite.
        self.images: dict[str, Array] = {}
        self._cause: Cause | None = None
        self._gradient_cause: GradientCause | None = None
        self._open(model)

    def _open(self, model: Model) -> None:
        self._model, self.tree = model, Tree(model.source)
        self.notes = list(model.source.notes)
        self._masks = attention.masked(self.tree.operations.attentions, self.tree.operations.kinds)
        self._gates = units.self_gates(model.source.standard.graph)
        self._tap: Tap | None = None

    @property
    def has_labels(self) -> bool:
        return isinstance(self.objective, _LOSSES)

    @property
    def origins(self) -> list[str]:
        """The tensors or weights at which NaN or infinity starts: in values, then in gradients."""
        names = (
            self._cause and self._cause.name,
            self._gradient_cause and self._gradient_cause.result,
        )
        return [name for name in names if name]

    def timing(self, dims: Mapping[str, int]) -> Timing:
        """The time of each node, at the sizes of the first run."""
        sizes = self.counted_at(dims)
        return timing(self._model, sizes, compute.Compute(self.tree.source, self.tree.at(sizes)))

    @property
    def differentiated(self) -> tuple[str, str] | None:
        """What the gradients are of: words, and the tensor or expression that follows them."""
        resolved = self._tap.runner.plan.objective if self._tap else None
        if resolved is None:
            return None
        given = getattr(self.objective, "tensor", self.objective)
        is_written = isinstance(given, str | Expression)
        subject = str(given) if is_written else ", ".join(tensors_read(resolved))
        return _OBJECTIVE_WORDS[type(resolved)], subject

    def run(
        self,
        inputs: Mapping[str, Any],
        labels: Any = None,
        recipe: Recipe | None = None,
        samples_first: bool = False,
        tokenizer: Any = None,
    ) -> None:
        """Add one batch. A run that fails adds nothing. `tokenizer` replaces the model's own."""
        model = load(self._model, inputs)
        if not self.samples and model is not self._model:
            self._open(model)
        if self._tap is None:
            outputs = self._model.outputs
            names = [n for n, t in self._model.tensors.items() if t.kind == "data" or n in outputs]
            rounding, dtype = rounding_halves(self._model)
            self._tap = rounding.tap(names, grad=self.objective)
            self.notes += [rounding_note(f"this model's {dtype}", "--device")] if dtype else []
        result = self._tap.runner.run(inputs, labels, any_batch=True, samples_first=samples_first)
        self.notes += [note for note in result.notes if note not in self.notes]
        fitted = feeds.fit_inputs(model.source, inputs, self._tap.inputs, any_batch=True)
        run = _ForwardPass(fitted.arrays, result, self._count(fitted.arrays))
        if not self.samples:
            self.sizes = fitted.sizes
            if self.tree.operations.attentions:
                run.tokens = TokenLabels(self.tree.source, fitted.arrays, tokenizer)
            self._keep_images(fitted.arrays, run.count, recipe)
        self.samples += run.count
        before = self._fault_counts()
        padded = [name for name, value in result.values.items() if self._add(name, value, run)]
        notes = unpadding.kept_padding_notes(self.tree.source, padded)
        self.notes += [note for note in notes if note not in self.notes]
        if faulty := [n for n, count in self._fault_counts().items() if count > before.get(n, 0)]:
            cause = CauseFinder(self._model, run.inputs, result.values, self._masks).cause(faulty)
            self._cause = min(filter(None, (self._cause, cause)), default=None)
        grads = {name: entry.statistics.grads for name, entry in self.tensors.items()}
        spoiled = {name for name, g in grads.items() if g.nans or g.infinities}
        if spoiled and self._gradient_cause is None:
            forward = self._cause.name if self._cause else None
            self._gradient_cause = gradient_cause(
                self.tree.source.outline, spoiled, result.values, result.grads, forward
            )

    def _fault_counts(self) -> dict[str, int]:
        """How many of each tensor's values have been NaN or infinite so far."""
        every = {name: entry.statistics for name, entry in self.tensors.items()}
        return {n: s.values.nans + s.values.infinities + s.padding_nans for n, s in every.items()}

    def _count(self, arrays: Mapping[str, Any]) -> int:
        """The number of samples in some inputs."""
        for name, array in arrays.items():
            axis = self.tree.source.axes.batch(self.tree.source.values[name])
            if axis is not None and isinstance(array, np.ndarray) and array.ndim > max(axis, 1):
                return int(array.shape[axis])
        return 1

    def _keep_images(self, arrays: Mapping[str, Any], count: int, recipe: Recipe | None) -> None:
        for name, array in arrays.items():
            if isinstance(array, np.ndarray) and array.ndim == 4 and array.size:
                axis = examples.image_axis(self.tree.source, name, array[0])
                if len(array) == count and axis is not None and array.shape[axis + 1] in (1, 3):
                    planes = np.moveaxis(array[0], axis, -1)
                    faults = np.where(np.isfinite(planes), 0, np.abs(planes)).sum(-1, keepdims=True)
                    self.images[name] = examples.pixels(planes, recipe) + faults.astype(np.float32)

    def _add(self, name: str, given: Any, run: _ForwardPass) -> bool:
        """Add one tensor of a run, and say whether its padding had to be counted."""
        source = self.tree.source
        value = source.values.get(name) or source.outline.values[name][0]
        plain = isinstance(given, np.ndarray) and facts.rank_of(value) in (given.ndim, None)
        if (entry := self.tensors.get(name)) is None:
            entry = self.tensors[name] = TensorEntry(brief(given), self._new_statistics(value))
            if plain and facts.is_float(value) and given.ndim > 1 and given.size:
                entry.tiles = self._tiles(value, given, run)
        has_channels = plain and given.ndim > 1
        channel = source.axes.channel_or_usual(value, given.ndim) if has_channels else None
        values = unpadding.of_run(source, name, given, run.inputs)
        entry.statistics.add_values(values, channel)
        entry.statistics.samples = self.samples
        # A mask is multiplied by the lowest float, so its gradient is huge, and means nothing.
        if self._masks.get(name, True):
            grads = unpadding.of_run(source, name, run.result.grads.get(name), run.inputs)
            entry.statistics.grads.add(grads.parts)
        return values.keeps_padding

    def _new_statistics(self, value: ir.Value) -> TensorStatistics:
        values = Accumulator(histogram=True, holds_mask=value.name in self._masks)
        found = TensorStatistics(values, Accumulator(histogram=True), facts.is_float(value))
        node = value.producer()
        if node is not None and found.is_float and node not in self._gates:
            found.channels = units.ChannelActivity() if units.is_rectifier(node) else None
            found.saturation = units.saturation_of(node)
        return found

    def _tiles(self, value: ir.Value, x: Array, run: _ForwardPass) -> Tiles | None:
        axes, node = self.tree.source.axes, value.producer()
        batch = axes.batch(value)
        found = self.tree.operations.attentions.get(node) if node else None
        if found is not None and value is found.node.outputs[0]:
            maps = x if found.node.op_type == "Softmax" else self._attention_weights(found, run)
            if maps is not None:
                # Samples and heads may share an axis, and the samples are then the outer part.
                batch = batch if maps is x and batch is not None and batch < x.ndim - 2 else 0
                heads = np.moveaxis(maps, batch, 0).reshape(-1, *maps.shape[-2:])
                labels = run.tokens.of(found, *heads.shape[1:]) if run.tokens else ((), ())
                own = heads[: max(len(heads) // run.count, 1)]
                return thumbnails.attention_maps(own, labels, len(self.tree.operations.attentions))
        channel = axes.channel(value)
        if channel is None or batch is None:
            return None
        return thumbnails.feature_maps(np.moveaxis(x, (batch, channel), (0, 1))[0])

    def _attention_weights(self, found: attention.Attention, run: _ForwardPass) -> Array | None:
        try:
            return fused_attention.attention_weights(
                self._model, found, run.inputs, run.result.values
            )
        except GraphtapError:
            # It is inside a loop, say. Its output's own picture stands in.
            return None

    def counted_at(self, given: Mapping[str, int]) -> dict[str, int]:
        """A size for each dynamic dimension: that of the first run, if there was one."""
        return compute.usual_sizes(self.tree.source, self.sizes or given)

    def weights(self) -> dict[str, TensorEntry]:
        """An entry for each weight, by path. Each weight is read now, and released again."""
        found = {}
        for path, weight in self.tree.source.outline.parameters.items():
            try:
                array = weight.numpy()
            except GraphtapError:
                # A symbol without its weights, which the notes tell of.
                continue
            values = Accumulator(histogram=True, holds_mask=weight.name in self._masks)
            values.add(array)
            is_float = weight.tensor.dtype.is_floating_point()
            found[path] = TensorEntry(brief(array), TensorStatistics(values, is_float=is_float))
            del array
            release(weight)
        return found

    def alerts(self, weights: Mapping[str, TensorEntry]) -> list[Alert]:
        """The checks that fail, from the cause of any NaN or infinity. Weights precede tensors."""
        tensors = [(n, self.tensors[n]) for n in self._model.tensors if n in self.tensors]
        found = list(alerts([(n, entry.statistics) for n, entry in (*weights.items(), *tensors)]))
        found = self._cause.first_in(found) if self._cause else found
        return self._gradient_cause.first_in(found) if self._gradient_cause else found
