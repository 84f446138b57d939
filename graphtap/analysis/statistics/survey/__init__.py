"""Every tensor of a model, boiled down over some inputs to what a report shows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis import examples
from graphtap.analysis.statistics.survey import fused, tiles
from graphtap.analysis.statistics.survey.alerts import Alert, alerts
from graphtap.analysis.statistics.survey.spread import Spread
from graphtap.analysis.statistics.survey.tiles import Tiles
from graphtap.analysis.statistics.survey.units import Units, units_of
from graphtap.analysis.structure import attention, compute
from graphtap.analysis.structure.summary import release
from graphtap.analysis.structure.tree import Tree
from graphtap.errors import GraphtapError
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.inputs import feeds
from graphtap.inputs.images import Recipe
from graphtap.model import Model, load
from graphtap.plan import CrossEntropy, MeanSquaredError
from graphtap.results import Result, brief


@dataclass
class Probe:
    """One tensor or weight. `about` and `tiles` are of the first run, and its first sample."""

    name: str
    about: str
    is_float: bool
    values: Spread = field(default_factory=Spread)
    grads: Spread = field(default_factory=Spread)
    units: Units | None = None
    tiles: Tiles | None = None


@dataclass
class _Run:
    inputs: Mapping[str, Any]
    result: Result
    count: int


class Survey:
    """`run` each batch. With no run, it knows the structure and the weights."""

    def __init__(self, model: Model, grad: Any = None) -> None:
        self._model, self.objective = model, grad
        self.tree = Tree(model.source)
        self.probes: dict[str, Probe] = {}
        self.samples = 0
        self.sizes: dict[str, int] = {}
        # The first sample of each input that is an image.
        self.images: dict[str, Array] = {}
        self.notes = list(model.source.notes)
        self._masks = attention.masked(self.tree.operations.attentions, self.tree.operations.kinds)
        self._tap: Any = None

    @property
    def has_labels(self) -> bool:
        return isinstance(self.objective, CrossEntropy | MeanSquaredError)

    def run(
        self, inputs: Mapping[str, Any], labels: Any = None, recipe: Recipe | None = None
    ) -> None:
        """A run that fails leaves nothing behind."""
        if not self.samples and (other := load(self._model, inputs)) is not self._model:
            vars(self).update(vars(Survey(other, self.objective)))
        source = self.tree.source
        if self._tap is None:
            outputs = self._model.outputs
            names = [n for n, t in self._model.tensors.items() if t.kind == "data" or n in outputs]
            self._tap = self._model.tap(names, grad=self.objective)
        result = self._tap.runner.run(inputs, labels, any_batch=True)
        self.notes += [note for note in result.notes if note not in self.notes]
        source = source.fitted_to(inputs)
        fitted = feeds.fit_inputs(source, inputs, self._tap.inputs, any_batch=True)
        count = self._count(fitted.arrays)
        if not self.samples:
            self.sizes = fitted.sizes
            self._see_images(fitted.arrays, count, recipe)
        for name, value in result.values.items():
            self._add(name, value, _Run(fitted.arrays, result, count))
        self.samples += count

    def _count(self, arrays: Mapping[str, Any]) -> int:
        for name, array in arrays.items():
            axis = self.tree.source.axes.batch(self.tree.source.values[name])
            if axis is not None and isinstance(array, np.ndarray) and array.ndim > max(axis, 1):
                return int(array.shape[axis])
        return 1

    def _see_images(self, arrays: Mapping[str, Any], count: int, recipe: Recipe | None) -> None:
        for name, array in arrays.items():
            if isinstance(array, np.ndarray) and array.ndim == 4 and array.size:
                axis = examples.image_axis(self.tree.source, name, array[0])
                if len(array) == count and axis is not None and array.shape[axis + 1] in (1, 3):
                    self.images[name] = examples.pixels(np.moveaxis(array[0], axis, -1), recipe)

    def _add(self, name: str, given: Any, run: _Run) -> None:
        source = self.tree.source
        value = source.values.get(name) or source.outline.values[name][0]
        plain = isinstance(given, np.ndarray) and facts.rank_of(value) in (given.ndim, None)
        if (probe := self.probes.get(name)) is None:
            probe = Probe(name, brief(given), facts.is_float(value), units=units_of(value))
            if plain and probe.is_float and given.ndim > 1 and given.size:
                probe.tiles = self._tiles(value, given, run)
            self.probes[name] = probe
        probe.values.add(given, name in self._masks)
        # A mask is multiplied by the lowest float, so its gradient is huge, and means nothing.
        if self._masks.get(name, True):
            probe.grads.add(run.result.grads.get(name))
        if probe.units is not None and plain:
            channel = source.axes.channel_or_usual(value, given.ndim) if given.ndim > 1 else None
            probe.units.add(given, channel)

    def _tiles(self, value: ir.Value, x: Array, run: _Run) -> Tiles | None:
        axes, node = self.tree.source.axes, value.producer()
        batch = axes.batch(value)
        found = self.tree.operations.attentions.get(node) if node else None
        if found is not None and value is found.node.outputs[0]:
            maps = x if found.node.op_type == "Softmax" else self._unfused(found, run)
            if maps is not None:
                # Samples and heads may share an axis, and the samples are then the outer part.
                batch = batch if maps is x and batch is not None and batch < x.ndim - 2 else 0
                heads = np.moveaxis(maps, batch, 0).reshape(-1, *maps.shape[-2:])
                return tiles.attention_maps(heads[: max(len(heads) // run.count, 1)])
        channel = axes.channel(value)
        if channel is None or batch is None:
            return None
        return tiles.feature_maps(np.moveaxis(x, (batch, channel), (0, 1))[0])

    def _unfused(self, found: attention.Attention, run: _Run) -> Array | None:
        try:
            return fused.attention_weights(self._model, found, run.inputs, run.result.values)
        except GraphtapError:
            # It is inside a loop, say. Its output's own picture stands in.
            return None

    def counted_at(self, given: Mapping[str, int]) -> dict[str, int]:
        """A size for each dynamic dimension: that of the first run, if there was one."""
        return compute.usual_sizes(self.tree.source, self.sizes or given)

    def weights(self) -> dict[str, Probe]:
        """By path. Each is read now, and let go again."""
        found = {}
        for path, weight in self.tree.source.outline.parameters.items():
            try:
                array = weight.numpy()
            except GraphtapError:
                # A symbol without its weights, which the notes tell of.
                continue
            found[path] = Probe(path, brief(array), weight.tensor.dtype.is_floating_point())
            found[path].values.add(array, weight.name in self._masks)
            del array
            release(weight)
        return found

    def alerts(self, weights: Mapping[str, Probe]) -> list[Alert]:
        """Weights come first, since a fault in one is the cause of those in tensors."""
        order = [self.probes[name] for name in self._model.tensors if name in self.probes]
        return list(alerts([*weights.values(), *order], self.samples))
