"""Brings the tensors of two sides, whose names and layouts may differ, to the scorer."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.activations.batch_padding import BatchPadding
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.pairing.paired_sides import PairedSides
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.analysis.diff.scoring.judged import JudgedTensors
from graphtap.analysis.diff.scoring.metrics import Metric
from graphtap.analysis.diff.scoring.scorer import OutputScorer, ScoredBatch
from graphtap.errors import InputError, NotFoundError
from graphtap.formats.source import Source
from graphtap.graph.facts import Array
from graphtap.graph.shapes.inference import infer
from graphtap.inputs.caches import cache_outputs

Values = Mapping[str, Any]


class Judge:
    """Scores B against A, on the outputs that `ends` pairs or on what `on` gives.

    Tensors are judged under the names and in the layout of one side, whose index is `named`: 0 for
    A, and 1 for B. It is the first model that knows the names in `on`, or else a recording.
    """

    def __init__(
        self, sides: PairedSides, ends: Sequence[TensorPair], on: Any, metric: Metric
    ) -> None:
        both, failures = (sides.a, sides.b), []
        for index in sorted((0, 1), key=lambda index: not isinstance(both[index], ModelRun)):
            outputs = [sides.names_of(pair)[index] for pair in ends]
            source = _source_of(both[index], outputs, on)
            caches = cache_outputs(source)
            try:
                judged = JudgedTensors(
                    source, [x for x in outputs if x not in caches] or outputs, on
                )
                break
            except (NotFoundError, InputError) as error:
                failures.append(error)
        else:
            raise failures[0]
        self.is_reversed = sides.reversed
        self.named, self.scorer = index, OutputScorer(judged, metric)
        names = [sides.names_of(pair) for pair in ends]
        # B's outputs that only feed a next step, and are not judged.
        self.caches = [x[1] for x in names if x[index] in caches and x[index] not in judged.reads]
        self._inputs = [name for name in judged.reads if name in both[index].inputs]
        self._pairs = _pairs_of(sides, index, ends, set(judged.reads) - set(self._inputs))

    def reads(self, index: int) -> list[str]:
        """The tensors of side A (0) or B (1) that the scores are computed from."""
        return [x.tensor if index == self.named else x.partner for x in self._pairs.values()]

    def batch(
        self, values: tuple[Values, Values], feeds: tuple[Values, Values], padding: BatchPadding
    ) -> ScoredBatch:
        """A batch for the scorer, from A's and B's values of `reads`, and their inputs."""
        own, given = values[self.named], feeds[self.named]
        shared = {name: given[name] if name in given else own[name] for name in self._inputs}
        a, b = (shared | self.renamed(index, values[index], own) for index in (0, 1))
        return ScoredBatch(a, b, given, padding)

    def batch_of(self, a: Activations, b: Activations, padding: BatchPadding) -> ScoredBatch:
        feeds_a, feeds_b = (side.feeds if isinstance(side, ModelRun) else {} for side in (a, b))
        return self.batch((a.values, b.values), (feeds_a, feeds_b), padding)

    def renamed(self, index: int, values: Values, like: Values) -> dict[str, Any]:
        """A side's values of `reads`, under the names and in the layout of the values `like`."""
        if index == self.named:
            return {name: values[name] for name in self._pairs}
        pairs = self._pairs.items()
        return {name: pair.laid_out_like(values[pair.partner], like[name]) for name, pair in pairs}

    def cotangents(self, batch: ScoredBatch, index: int, values: Values) -> dict[str, Array]:
        """The scores' gradient at the `reads` of a side, which has these `values`."""
        found = {n: x for n, x in self.scorer.cotangents(batch).items() if n in self._pairs}
        if index == self.named:
            return found
        own, moved = (batch.reference, batch.other)[self.named], {}
        for name, cotangent in found.items():
            value = values[(pair := self._pairs[name]).partner]
            layout = pair.refitted(value, own[name]).layout
            moved[pair.partner] = (
                layout.inverse(value.shape).apply(cotangent) if layout else cotangent
            )
        return moved


def _source_of(side: Activations, outputs: list[str], on: Any) -> Source:
    """A model's source. For a recording, a graph that only takes the tensors that may be judged."""
    if isinstance(side, ModelRun):
        return side.tapped.source
    named = [] if on is None else [name for name in side.values if name in str(on)]
    values = {name: ir.Value(name=name) for name in [*outputs, *named]}
    for name, value in values.items():
        if isinstance(array := side.values[name], np.ndarray):
            value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
            value.shape = ir.Shape(array.shape)
    ends = [values[name] for name in outputs]
    graph = ir.Graph(list(values.values()), ends, nodes=[], opset_imports={"": 18})
    infer(graph, None)
    model = ir.Model(graph, ir_version=10)
    return Source(side.name, model, model)


def _pairs_of(
    sides: PairedSides, index: int, ends: Sequence[TensorPair], wanted: set[str]
) -> dict[str, TensorPair]:
    """For each wanted tensor of a side, a pair in which the other side's tensor is the partner."""
    own, other = (sides.b, sides.a) if index else (sides.a, sides.b)
    known = {sides.names_of(pair)[index]: pair for pair in ends}

    @functools.cache
    def partners() -> dict[str, str]:
        names = map(sides.names_of, sides.aligned().values())
        return {own.original(both[index]): both[1 - index] for both in names}

    for name in wanted - known.keys():
        partner = partners().get(own.original(name)) if name in own.values else None
        if name in own.values and np.shape(other.values.get(name, ())) == np.shape(
            own.values[name]
        ):
            is_namesake = partner is None or other.original(partner) == other.original(name)
            partner = name if name in other.values and is_namesake else partner
        if partner is None:
            raise InputError(
                f"`on` reads {name!r}, and no tensor of {other.name} pairs with it. Name an "
                "output, or give its partner with `--map`."
            )
        tensors = (name, partner) if own is sides.candidate else (partner, name)
        known[name] = sides.distances.between(*tensors)
    found = {name: pair for name, pair in known.items() if name in wanted}
    if own is sides.candidate:
        return found
    return {
        name: TensorPair(name, x.tensor, x.layout and x.layout.inverse(np.shape(own.values[name])))
        for name, x in found.items()
    }
