"""What the axes of a judged tensor hold, and whether it holds scores of classes."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.scoring.branches import joined_branches
from graphtap.analysis.diff.scoring.judged import Judged
from graphtap.analysis.diff.scoring.metrics import ClassScores
from graphtap.errors import InputError
from graphtap.formats.source import Source
from graphtap.graph import facts, scores
from graphtap.graph.facts import Array
from graphtap.graph.scores import ScoreKind
from graphtap.inputs.caches import cache_outputs
from graphtap.inputs.sample_axis import fixed_batch_size

_SCORES = re.compile(r"logit|prob", re.IGNORECASE)
_NO_SCORES = re.compile(r"embed|hidden|feat|pool|box|state|latent|audio|wav", re.IGNORECASE)
# An axis that is longer, and is not known to hold channels, more likely holds time or places.
_MOST_CHANNELS = 4096


@dataclass
class Sides:
    """One batch of a judged tensor on both sides. `real` is false at padding, and broadcasts."""

    reference: Any
    other: Any
    real: Array | None = None

    @property
    def are_floats(self) -> bool:
        """Whether they are floating-point arrays that can be compared element by element."""
        a, b = self.reference, self.other
        numbers = all(isinstance(x, np.ndarray) and x.dtype.kind not in "OUS" for x in (a, b))
        return numbers and a.shape == b.shape and (measure.is_float(a) or measure.is_float(b))

    @functools.cached_property
    def comparable(self) -> tuple[Array, Array, Array]:
        """Both arrays with zeros where they say nothing, and where they do say something."""
        a, b = measure.wide(self.reference), measure.wide(self.other)
        known = np.broadcast_to(True if self.real is None else self.real, a.shape)
        if self.real is not None:
            a, b = np.where(known, a, 0), np.where(known, b, 0)
        if not math.isfinite(measure.norm(a)):
            known = known & ~((np.isnan(a) & np.isnan(b)) | (np.isinf(a) & (a == b)))
        return *measure.comparable(a, b), known

    @property
    def undefined(self) -> int:
        """How many real elements are NaN or infinite on both sides. Minus infinity is a mask."""
        if not self.are_floats or math.isfinite(measure.norm(self.reference)):
            return 0
        unknown = ~self.comparable[2] & ~np.isneginf(measure.wide(self.reference))
        return int(np.sum(unknown if self.real is None else unknown & self.real))


class Roles:
    """The roles of a tensor's axes, from the graph and from the reference's first batch.

    With `needs_classes`, the tensor is taken as scores whatever it looks like.
    """

    def __init__(self, source: Source, judged: Judged, first: Any, needs_classes: bool) -> None:
        self._source, self._value = source, source.values[judged.tensor]
        value, axes = self._value, source.axes
        rank = first.ndim if isinstance(first, np.ndarray) else 0
        self.samples = axes.batch(value) if facts.rank_of(value) == rank else None
        # A guess here only weighs samples and counts them. No error depends on it.
        if self.samples is None and rank > 1 and fixed_batch_size(source) in (None, len(first)):
            self.samples = 0
        self.tokens = axes.padding.token_axes(value) if rank > 1 else []
        is_split = measure.is_float(first) and not judged.is_expression
        self.kind = _kind(scores.score_kind(value), first)
        branches = joined_branches(value) if facts.rank_of(value) == rank else {}
        # Whether only some of its branches are probabilities, as in boxes with their scores.
        self.is_mixed = any(len({x.kind for x in own}) > 1 for own in branches.values())
        self.branches = {a: x for a, x in branches.items() if is_split and a != self.samples}
        has_scales = is_split and scores.score_kind(value) is ScoreKind.LOGITS
        self.channel_axes = self._channel_axes(first.shape) if has_scales else []
        self.classes: int | None = None
        if measure.is_float(first) and (needs_classes or self._looks_like_scores(judged, first)):
            self.classes = self._class_axis(first)
        self._is_decoder = rank == 3 and self.classes == 2 and bool(cache_outputs(source))

    def _free_axes(self, shape: tuple[int, ...]) -> list[int]:
        return [a for a in range(len(shape)) if a != self.samples and a not in self.tokens]

    def _channel_axes(self, shape: tuple[int, ...]) -> list[int]:
        known, free = self._source.axes.channel(self._value), self._free_axes(shape)
        if known is not None and known in free:
            return [known, *(free[-1:] if len(free) > 3 and free[-1] != known else [])]
        ends = sorted({*free[:1], *free[-1:]}, key=shape.__getitem__)
        # Of an image's first and last axes, the shorter has the channels.
        ends = ends[:1] if len(free) == 3 else ends
        return [axis for axis in ends if shape[axis] <= _MOST_CHANNELS]

    def split_axes(self, shape: tuple[int, ...]) -> list[int]:
        """The axes along which the tensor may have parts."""
        axes = dict.fromkeys([*self.branches, *self.channel_axes])
        return [axis for axis in axes if axis < len(shape) and shape[axis] > 1]

    def _looks_like_scores(self, judged: Judged, first: Array) -> bool:
        if self.is_mixed or first.ndim < 2:
            return False
        if self.kind is ScoreKind.PROBABILITIES or _SCORES.search(judged.name):
            return True
        if scores.final_softmax(self._value) is not None:
            return True
        long = [axis for axis in self._free_axes(first.shape) if first.shape[axis] > 1]
        flat = len(long) == 1 and not self.tokens and not self.branches
        return flat and not judged.is_expression and not _NO_SCORES.search(judged.name)

    def _class_axis(self, first: Array) -> int:
        free = self._free_axes(first.shape) or [first.ndim - 1]
        if len(long := [axis for axis in free if first.shape[axis] > 1]) < 2:
            return (long or free)[-1]
        try:
            graph = self._source.standard.graph
            return scores.class_axis(graph, self._value, axes=self._source.axes) % first.ndim
        except InputError:
            return free[-1]

    def real(self, feeds: Mapping[str, Any], array: Any) -> Array | None:
        """Where the tokens are no padding, in a shape that broadcasts. None if everywhere."""
        if not isinstance(array, np.ndarray) or self.samples is None or not self.tokens:
            return None
        count, found = array.shape[self.samples], np.ones([1] * array.ndim, bool)
        padding, sizes = self._source.axes.padding, dict(enumerate(array.shape))
        for axis, mask in padding.real_tokens(self._value, feeds, sizes).items():
            if mask[:count].shape == (count, array.shape[axis]):
                full = np.expand_dims(mask[:count], tuple(range(2, array.ndim)))
                found = found & np.moveaxis(full, [0, 1], [self.samples, axis])
        return None if found.all() else found

    def sample_count(self, array: Any) -> int:
        known = isinstance(array, np.ndarray) and self.samples is not None
        return array.shape[self.samples] if known else len(array) if type(array) is list else 1

    def by_sample(self, array: Array) -> Array:
        """A row for each sample."""
        moved = array[None] if self.samples is None else np.moveaxis(array, self.samples, 0)
        return moved.reshape(len(moved), -1)

    def from_samples(self, rows: Array, shape: tuple[int, ...]) -> Array:
        """The inverse of `by_sample`."""
        if self.samples is None:
            return rows.reshape(shape)
        rest = shape[: self.samples] + shape[self.samples + 1 :]
        return np.moveaxis(rows.reshape(len(rows), *rest), 0, self.samples)

    def _classes_last(self, array: Array) -> Array:
        assert self.classes is not None
        lone = self.classes == self.samples or not array.ndim
        return array[..., None] if lone else np.moveaxis(array, self.classes, -1)

    def class_scores(self, sides: Sides) -> tuple[ClassScores, Array] | None:
        """The scores of each real prediction, and where those are among all places."""
        if self.classes is None:
            return None
        a, b = (self._classes_last(measure.wide(x)) for x in (sides.reference, sides.other))
        kept = np.asarray(~(np.isnan(a).any(-1) & np.isnan(b).any(-1)))
        if sides.real is not None:
            kept &= self._classes_last(sides.real).any(-1)
        return ClassScores(a[kept], b[kept], self.kind), kept

    def laid_out(self, sides: Sides, rows: Callable[[ClassScores], Array]) -> Array:
        """An array with a row for each real prediction, in the tensor's shape, and else zeros."""
        found = np.zeros(sides.reference.shape)
        if (classes := self.class_scores(sides)) is not None:
            self._classes_last(found)[classes[1]] = rows(classes[0])
        return found

    def last_tokens(self, kept: Array) -> Array | None:
        """For a decoder, each sample's last prediction, as an index into the `kept` ones."""
        if not self._is_decoder:
            return None
        return np.asarray(np.cumsum(kept.sum(1))[kept.any(1)] - 1)


def _kind(in_graph: ScoreKind, first: Any) -> ScoreKind:
    """The graph's answer, or else the values', which is all that a recording has."""
    if in_graph is not ScoreKind.LOGITS or not measure.is_float(first) or not first.size:
        return in_graph
    x = measure.wide(first)
    if not (x.min() >= 0 and x.max() <= 1):
        return in_graph
    sums = (x.sum(axis) for axis in range(x.ndim) if x.shape[axis] > 1)
    if any(np.allclose(total, 1, atol=1e-2) for total in sums):
        return ScoreKind.PROBABILITIES
    return ScoreKind.SIGMOIDS if x.size >= 16 else in_graph
