"""Values and gradients from random cotangents, whose products estimate the harm of an error."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.feeding.batches import SampleBatch
from graphtap.analysis.precision.evaluation import Evaluator
from graphtap.analysis.precision.samples import feeds_for
from graphtap.errors import GradientError
from graphtap.formats.onnx.writing import stored_bytes
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array
from graphtap.graph.kinds import Kind, kinds
from graphtap.model import Model
from graphtap.tap import Tap

NO_GRADIENT = "The model has no gradient, so each rounding was weighed by its own size alone"

_LARGE = 400 * 10**6


@dataclass
class GradientBatch:
    """One batch's values and gradients by name. A gradient is left out where it is zero."""

    values: Mapping[str, Any]
    grads: Mapping[str, Array]
    batch: SampleBatch


class Sensitivity:
    """Takes the gradients at some tensors of a float32 model.

    With the cotangents' random signs, the mean of (gradient · error)² is the square of the score
    that the error would give. `scale` turns a sum of those over all probes into that square.
    """

    def __init__(self, source: Source, evaluator: Evaluator, tensors: Sequence[str]) -> None:
        self._model, self._evaluator = Model(source, evaluator.samples.reference_runtime), evaluator
        self._tensors, self._random = list(tensors), np.random.default_rng(0)
        self._tap: Tap | None = None
        self._stand_ins = _before_decisions(source, evaluator.judged.reads)
        self._stand_in_tap = self._model.tap(self._stand_ins) if self._stand_ins else None
        self.samples, self.notes = 0, list[str]()

    @property
    def scale(self) -> float:
        return self._evaluator.samples.held_out_count / max(self.samples, 1)

    def probes(self, batches: Iterable[SampleBatch]) -> Iterator[GradientBatch]:
        for batch in batches:
            cotangents = self._cotangents(batch)
            tap = self._tap = self._tap or self._compile(cotangents)
            feeds = feeds_for(tap, batch)
            self.samples += len(batch.ids)
            if self.notes:
                values = tap(feeds).values
                yield GradientBatch(
                    values, {n: self._relative(x, batch) for n, x in values.items()}, batch
                )
                continue
            result = tap(feeds, grad=cotangents)
            yield GradientBatch(result.values, result.grads, batch)
        # Its session holds the weights three times, and may not be needed again.
        if stored_bytes(self._model.source.standard) > _LARGE:
            self._tap = None

    def _compile(self, cotangents: Mapping[str, Array]) -> Tap:
        try:
            return self._model.tap(self._tensors, grad=dict(cotangents), outputs=False)
        except GradientError as error:
            self.notes.append(f"{NO_GRADIENT}: {error}")
            return self._model.tap(self._tensors, outputs=False)

    def _cotangents(self, batch: SampleBatch) -> dict[str, Array]:
        evaluator = self._evaluator
        found = evaluator.reference_scorer.probes(evaluator.reference_batch(batch), self._random)
        if self._stand_in_tap is not None:
            values = self._stand_in_tap(feeds_for(self._stand_in_tap, batch))
            found |= {name: self._relative(values.values[name], batch) for name in self._stand_ins}
        return {name: x for name, x in found.items() if name not in self._model.inputs}

    def _relative(self, x: Array, batch: SampleBatch) -> Array:
        """Random signs that make the harm of an error at `x` its squared share of `x`."""
        share = len(batch.ids) / self._evaluator.samples.held_out_count
        size = np.float32(share**0.5 / (measure.finite_norm(x) or 1))
        return np.asarray((2 * self._random.integers(0, 2, x.shape, np.int8) - 1) * size)


def _before_decisions(source: Source, judged: Iterable[str]) -> list[str]:
    """The last float tensors behind judged ones that have no gradient, as class numbers have."""
    values, kind = source.values, kinds(source.standard.graph)

    def is_float(value: ir.Value) -> bool:
        return facts.is_float(value) and facts.is_tensor(value)

    pending = [values[name] for name in judged if not is_float(values[name])]
    seen, found = set(pending), list[ir.Value]()
    while pending:
        node = pending.pop().producer()
        for value in topology.reads(node) if node else ():
            if value not in seen and kind[value] is Kind.DATA and value.producer():
                seen.add(value)
                (found if is_float(value) else pending).append(value)
    return [name for value in found if (name := topology.name_of(value)) not in judged]


def by_sample(source: Source, name: str, array: Array) -> Array:
    """A tensor with a row for each sample, or one row if its samples do not come first."""
    is_first = array.ndim > 1 and source.axes.batch(source.values[name]) == 0
    return array.reshape(len(array) if is_first else 1, -1)


def harm_of(gradient: Array, error: Array) -> float:
    """The summed harm of an error, from arrays with a row for each sample.

    The square of each row's dot product sees errors that add up, but is noisy. The sum of the
    elements' squares is steady, but takes the errors as independent. This is the mean of both.
    """
    with np.errstate(all="ignore"):
        terms = np.nan_to_num(gradient * error, posinf=1e15, neginf=-1e15)
    together = np.square(terms.sum(1, np.float64)).sum()
    return float(together + measure.norm(terms) ** 2) / 2
