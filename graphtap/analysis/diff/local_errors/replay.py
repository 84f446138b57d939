"""Runs the candidate on the reference's values, which gives the local error of every step.

One run gives them all: each paired tensor is computed, but its consumers get the reference's value.
That run also tests the pairs. After a wrong step the values agree again, which confirms pairs that
the structure only suggested, while a wrong pair spoils the step after it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.local_errors import noise
from graphtap.analysis.diff.local_errors.steps import PairedStep, paired_steps
from graphtap.analysis.diff.pairing.alignment import Aligner
from graphtap.analysis.diff.pairing.distances import Distances
from graphtap.analysis.diff.pairing.layouts import positions
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.errors import ModelError
from graphtap.graph import operators, topology
from graphtap.graph.topology import name_of
from graphtap.support.threads import map_in_threads

# The most alignments in a row, and the most trial runs that repairs may spend in all.
_MAX_ROUNDS, _MAX_TRIALS = 12, 120


class Replay:
    """The candidate's run with each paired tensor replaced by the reference's value.

    After `align`, `pairs` and `steps` hold the alignment, `values` what the candidate computed, and
    `fed` what its consumers got instead. The `fixed` pairs never change. A repair adds to `pinned`
    (pairs to keep) and `banned` (groups to leave unpaired), and aligns again.
    """

    def __init__(
        self,
        reference: Activations,
        candidate: ModelRun,
        fixed: Iterable[TensorPair],
        first: Distances,
    ) -> None:
        self.reference, self.candidate, self.distances = reference, candidate, first
        self.pairs: dict[str, TensorPair] = {}
        self.values = dict(candidate.values)
        self.fed: dict[str, Any] = {}
        self.steps: dict[str, PairedStep] = {}
        self.aligner = Aligner(reference, candidate)
        self.fixed = {pair.tensor: pair for pair in fixed}
        self.pinned: dict[str, TensorPair] = {}
        self.banned = set(candidate.ignored)
        self._errors: dict[str, float] = {}
        self._trials = _MAX_TRIALS

    def error(self, tensor: str) -> float:
        """The local error of a paired tensor."""
        if tensor not in self._errors:
            self._errors[tensor] = measure.error(self.expected(tensor), self.values[tensor])
        return self._errors[tensor]

    def bytes_of(self, tensors: Iterable[str]) -> int:
        return sum(getattr(self.values[name], "nbytes", 0) for name in tensors)

    def expected(self, tensor: str) -> Any:
        """The value of a tensor's partner, in the tensor's layout."""
        return self.pairs[tensor].partner_value(self.reference)

    def suspects(self) -> list[PairedStep]:
        """The steps whose local error exceeds the rounding error of a well-conditioned step."""
        steps, new = self.steps.items(), self.steps.keys() - self._errors.keys()
        map_in_threads(self.error, new, self.bytes_of(new))
        return [
            step
            for name, step in steps
            if self.error(name)
            and self.error(name) > noise.bound(step)
            and not noise.is_rounding_of_ties(step, self.expected(name), self.values[name])
        ]

    def align(self) -> None:
        """Pair the tensors and replay the candidate, in turn, until the pairs repeat."""
        seen: list[dict[str, TensorPair]] = []
        while len(seen) < _MAX_ROUNDS:
            pinned = (self.pinned | self.fixed).values()
            pairs = self.aligner.align(self.distances, pinned, self.banned, self.fed)
            if pairs in seen:
                break
            try:
                self._feed(pairs)
            except ModelError:
                # A graph with fixed sizes cannot go on from a tensor of another size.
                resized = {name for name in pairs if self._resizes(pairs[name])} - self.banned
                if not resized:
                    raise
                self.banned |= resized
                continue
            seen.append(pairs)
        self.steps = paired_steps(self.reference, self.candidate, self.pairs)

    def adopt(self, pairs: Iterable[TensorPair]) -> None:
        """Replay with the pairs that another batch has settled, as far as this one has them."""
        ref, cand = self.reference.values, self.candidate.values
        known = (pair for pair in pairs if pair.tensor in cand and pair.partner in ref)
        self._feed({x.tensor: x.refitted(ref[x.partner], cand[x.tensor]) for x in known})
        self.steps = paired_steps(self.reference, self.candidate, self.pairs)

    def _resizes(self, pair: TensorPair) -> bool:
        cand, ref = self.values[pair.tensor], self.reference.values[pair.partner]
        return measure.is_float(cand) and measure.is_float(ref) and cand.size != ref.size

    def reference_value(self, pair: TensorPair) -> Any:
        """The value that replaces a paired tensor: its partner's, with its own mask values."""
        value, cand = pair.partner_value(self.reference), self.values[pair.tensor]
        if value.shape == cand.shape and (low := measure.masked(value)) is not None:
            mine = measure.masked(cand)
            return value if mine is None else np.where(low & mine, cand, value)
        return value

    def _is_fed(self, pair: TensorPair) -> bool:
        """Whether a tensor's consumers are to get its partner's value."""
        floats = self.values[pair.tensor], self.reference.values[pair.partner]
        is_end = pair.tensor in self.fixed and self.candidate.tensors[pair.tensor].is_graph_output()
        if pair.tensor in self.candidate.inputs or (is_end and self._resizes(pair)):
            return False
        if all(map(measure.is_float, floats)):
            return True
        # Indices are paired only as outputs, which other nodes may read too.
        whole = all(isinstance(x, np.ndarray) and x.dtype.kind in "biu" for x in floats)
        return whole and floats[0].shape == floats[1].shape and floats[0].dtype == floats[1].dtype

    def _feed(self, pairs: Mapping[str, TensorPair]) -> None:
        """Adopt new pairs, and run again the nodes whose inputs they change."""
        fed = {
            name: self.fed[name] if pair == self.pairs.get(name) else self.reference_value(pair)
            for name, pair in pairs.items()
            if (name in self.fed if pair == self.pairs.get(name) else self._is_fed(pair))
        }
        before = self.values | self.fed
        changed = {name for name in fed if not _same(fed[name], before[name])}
        changed |= self.fed.keys() - fed.keys()
        resized = any(np.shape(before[n]) != np.shape(fed.get(n, self.values[n])) for n in changed)
        stale = self._downstream(changed, fed, resized)
        if stale:
            known = {name: value for name, value in self.values.items() if name not in stale}
            self.values = self.values | self.candidate.run_part(stale, known | fed)
            self.distances = Distances(self.reference, self.candidate, self.values)
        kept = (n for n in self._errors if n not in stale and pairs.get(n) == self.pairs[n])
        self._errors = {name: self._errors[name] for name in kept}
        self.pairs, self.fed = dict(pairs), fed

    def _downstream(
        self, changed: set[str], fed: Mapping[str, Any], resized: bool
    ) -> dict[str, None]:
        """The tensors to compute again: those after `changed`, up to the next fed ones."""
        stale, changed = {}, set(changed)
        for node in self.candidate.tapped.nodes:
            if node.op_type in operators.SHAPE_READERS and not resized:
                continue
            if not changed.isdisjoint(map(name_of, topology.reads(node))):
                names = list(map(name_of, topology.outputs_of(node)))
                stale.update(dict.fromkeys(name for name in names if name in self.values))
                changed.update(name for name in names if name not in fed)
        return stale

    @property
    def has_trials(self) -> bool:
        return self._trials > 0

    def spend_trial(self) -> bool:
        """Count one trial run, and return whether the budget allows it."""
        self._trials -= 1
        return self._trials >= 0

    def known_outside(self, groups: set[str], unpaired: Iterable[str]) -> dict[str, Any]:
        """The values for a trial run that computes `groups` again, and does not feed `unpaired`."""
        group = self.candidate.group
        known = {name: x for name, x in self.values.items() if group[name] not in groups}
        return known | {name: self.fed[name] for name in self.fed.keys() - set(unpaired)}


def _same(a: Any, b: Any) -> bool:
    if a is b or np.shape(a) != np.shape(b):
        return a is b
    few = positions(np.size(a))[:16]
    return measure.error(np.take(a, few), np.take(b, few)) == 0 == measure.error(a, b)
