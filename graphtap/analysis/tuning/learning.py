"""Trains some of a model's weights. They are fed with each call, so nothing is compiled again."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.analysis.tuning.heads import Fitted, typical_size
from graphtap.analysis.tuning.task import Task, runs_of
from graphtap.analysis.tuning.transfer import log_softmax
from graphtap.datasets.reader import fixed_batch_size
from graphtap.datasets.samples import Samples, joined
from graphtap.errors import GradientError, InputError, listing
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array
from graphtap.graph.rewrites.cut import made_from, reached_by
from graphtap.graph.scores import class_axis, holds_probabilities
from graphtap.graph.topology import name_of
from graphtap.inputs import feeds, masks
from graphtap.plan import IGNORED_LABEL, CrossEntropy, MeanSquaredError
from graphtap.support import memory
from graphtap.tap import Tap

Arrays = dict[str, Array]


class Frozen:
    """The tensors that training cannot change, each computed once for each sample.

    `groups` are the sets of weights that will be trained, by tensor name.
    """

    def __init__(self, fitted: Fitted, task: Task, groups: Iterable[Collection[str]]) -> None:
        self._fitted, source = fitted, fitted.source
        self.borders = {frozenset(g): self._border(g) if task.repeats else [] for g in groups}
        self._names = list(dict.fromkeys(n for names in self.borders.values() for n in names))
        self._axes = {name: source.axes.batch(source.values[name]) or 0 for name in self._names}
        self._kept: dict[object, Arrays] = {}
        self._room = memory.available() // 4

    def _border(self, weights: Collection[str]) -> list[str]:
        """The frozen tensors that the trained part reads, if they cost something to compute."""
        source = self._fitted.source
        outline, values = source.outline, source.outline.values
        trained = reached_by(outline.graph, (values[name][0] for name in weights))
        learned = reached_by(
            outline.graph, (values[p.name][0] for p in outline.parameters.values())
        )
        learned &= reached_by(outline.graph, outline.graph.inputs)
        needed = trained & made_from(values[self._fitted.scores])
        read = {
            value
            for node in outline.graph
            if not needed.isdisjoint(node.outputs)
            for value in topology.reads(node)
        }
        return sorted(
            name_of(value)
            for value in (read & learned) - trained
            if facts.is_float(value)
            and facts.is_tensor(value)
            and source.axes.batch(source.values[name_of(value)]) is not None
        )

    @functools.cached_property
    def _tap(self) -> Tap:
        return self._fitted.model.tap(self._names, outputs=False)

    def __call__(self, run: Samples, names: Sequence[str]) -> Arrays:
        if not names:
            return {}
        # A text is padded to the length of its batch, and so are its tensors.
        sizes = tuple(
            np.shape(run.inputs[n])[:a] + np.shape(run.inputs[n])[a + 1 :]
            for n, a in run.axes.items()
            if a is not None
        )
        keys = [(row, sizes) for row in run.rows.tolist()]
        if all(key in self._kept for key in keys):
            return {n: np.stack([self._kept[key][n] for key in keys], self._axes[n]) for n in names}
        values = self._tap.runner.run(run.inputs, any_batch=True).values
        if (size := sum(values[name].nbytes for name in self._names)) <= self._room:
            self._room -= size
            for place, key in enumerate(keys):
                self._kept[key] = {n: values[n].take(place, a) for n, a in self._axes.items()}
        return {name: values[name] for name in names}


@dataclass
class Outcome:
    """Of one batch. `losses` has each sample's sum over its `count` of labels in all."""

    scores: Any
    losses: Array
    count: float
    grads: Arrays
    # Each sample's accuracy, or its part of R². Only evaluation gives them.
    merits: Array

    @property
    def loss(self) -> float:
        return float(self.losses.sum(dtype=np.float64) / max(self.count, 1))


class Learner:
    """The loss, and its gradient, as functions of the weights `names`."""

    def __init__(self, fitted: Fitted, task: Task, names: Sequence[str], frozen: Frozen) -> None:
        self._fitted, self._task, self._frozen = fitted, task, frozen
        source = self._source = fitted.source
        self._border = frozen.borders.get(frozenset(names), [])
        held = {weight.name: weight for weight in source.outline.parameters.values()}
        self._held = {name: held[name] for name in names}
        self._value = source.values[fitted.scores]
        self._size = fixed_batch_size(source)
        self.notes: dict[str, None] = {}

    def start(self) -> Arrays:
        """A copy of the first weights. Updates are too small for a type narrower than float32."""
        return {
            name: np.array(
                self._fitted.fresh.get(name, weight.numpy()),
                np.float64 if weight.tensor.dtype == facts.DataType.DOUBLE else np.float32,
            )
            for name, weight in self._held.items()
        }

    @functools.cached_property
    def scale(self) -> tuple[float, int]:
        """The typical size of the matrices' entries, and their number. A new head counts last."""
        old = [w for name, w in self.start().items() if name not in self._fitted.fresh]
        arrays = old or list(self._fitted.fresh.values())
        matrices = [array for array in arrays if array.squeeze().ndim > 1] or arrays
        return float(np.median([typical_size(array) for array in matrices])) or 0.05, len(matrices)

    @property
    def caps(self) -> dict[str, float]:
        """The most that the learning rate may be, for some weights."""
        fresh = self._fitted.fresh
        alone = self._held.keys() <= fresh.keys()
        return {} if alone else dict.fromkeys(fresh, self._fitted.head_rate)

    def _compile(self, **options: Any) -> Tap:
        shapes = {
            n: facts.shape_of(self._source.values[n]) or () for n in (*self._held, *self._border)
        }
        patch = {
            name: np.broadcast_to(np.float32(0), [d if isinstance(d, int) else 2 for d in shape])
            for name, shape in shapes.items()
        }
        return self._fitted.model.tap([self._fitted.scores], patch=patch, outputs=False, **options)

    @functools.cached_property
    def _forward(self) -> Tap:
        return self._compile()

    @functools.cached_property
    def _backward(self) -> Tap:
        loss = MeanSquaredError if self._task.classes is None else CrossEntropy
        paths = [weight.path for weight in self._held.values()]
        return self._compile(grad=loss(self._fitted.scores), grad_parameters=paths)

    def release(self) -> None:
        """Free the sessions. The next call compiles them again."""
        for name in ("_forward", "_backward"):
            vars(self).pop(name, None)

    def _runs(self, samples: Samples) -> Iterator[tuple[Samples, int]]:
        """Each run, and how many of its samples are not there only to fill a fixed batch."""
        for part in runs_of(samples):
            size = self._size or len(part)
            for start in range(0, len(part), size):
                places = np.minimum(np.arange(start, start + size), len(part) - 1).tolist()
                whole = size == len(part) or None in part.axes.values()
                yield part if whole else part.take(places), min(size, len(part) - start)

    def _call(self, tap: Tap, run: Samples, weights: Arrays, labels: Any = None) -> Any:
        with np.errstate(over="ignore"):
            typed = {
                n: w.astype(self._held[n].tensor.dtype.numpy(), copy=False)
                for n, w in weights.items()
            }
        return tap.runner.run(run.inputs, labels, patch=typed | self._frozen(run, self._border))

    def _labels(self, run: Samples) -> Array:
        """Many models predict masks that are smaller than their images."""
        if not self._task.masks:
            return self._shaped(np.asarray(run.labels))
        source = self._source.fitted_to(run.inputs)
        inputs = feeds.fit_inputs(source, run.inputs, list(run.inputs))
        shape = feeds.run_shape(source.values[self._fitted.scores], inputs) or []
        size = [n for axis, n in enumerate(shape) if n and axis not in (0, self._axis % len(shape))]
        return masks.resized(run.labels, size) if len(size) == 2 else np.asarray(run.labels)

    def _shaped(self, labels: Array) -> Array:
        """With the scores' axes of size 1. A tap without the model's inputs cannot add them."""
        shape = list(facts.shape_of(self._value) or ())
        if shape and self._task.classes is not None and not self._task.soft:
            del shape[self._axis]
        rest = [size for size in shape[1:] if isinstance(size, int)]
        same = [size for size in rest if size != 1] == [n for n in labels.shape[1:] if n != 1]
        return (
            labels.reshape(len(labels), *rest) if same and len(rest) == len(shape) - 1 else labels
        )

    @functools.cached_property
    def _axis(self) -> int:
        if facts.rank_of(self._value) is None:
            return -1
        return class_axis(self._source.standard.graph, self._value, None, self._source.axes)

    def _count(self, labels: Array) -> int:
        return int((labels != IGNORED_LABEL).sum()) if self._task.dense else len(labels)

    def gradient(self, samples: Samples, weights: Arrays) -> Outcome:
        """With the gradient of the mean loss."""
        scores, losses, count, grads = [], [], 0, Arrays()
        for run, real in self._runs(samples):
            labels = self._labels(run)
            result = self._call(self._backward, run, weights, labels)
            if lost := [w.path for name, w in self._held.items() if name not in result.grads]:
                raise GradientError(f"{listing(lost, 3)} has no gradient. {' '.join(result.notes)}")
            found = {
                name: result.grads[name].astype(w.dtype, copy=False) for name, w in weights.items()
            }
            if real < len(run):
                # What the copies of the last sample add is taken off again.
                filler = run.take([real - 1] * len(run))
                extra = self._call(self._backward, filler, weights, self._labels(filler)).grads
                found = {
                    n: g - extra[n].astype(g.dtype) * (1 - real / len(run))
                    for n, g in found.items()
                }
            grads = {name: grads[name] + g for name, g in found.items()} if grads else found
            scores.append(self._by_sample(result.values[self._fitted.scores], len(run))[:real])
            losses.append(result.loss[:real] if len(run) > 1 else result.loss.sum(keepdims=True))
            count += self._count(labels[:real])
            self.notes.update(dict.fromkeys(result.notes))
        mean = {name: g / max(count, 1) for name, g in grads.items()}
        return Outcome(_joined(scores), np.concatenate(losses), count, mean, np.empty(0))

    def _by_sample(self, scores: Array, count: int) -> Array:
        scores = np.moveaxis(np.atleast_1d(scores), self._source.axes.batch(self._value) or 0, 0)
        return scores if len(scores) == count else scores.reshape(count, -1, *scores.shape[1:])

    def evaluate(self, samples: Samples, weights: Arrays) -> Outcome:
        scores, losses, merits, count = [], [], [], 0
        for run, real in self._runs(samples):
            found = self._call(self._forward, run, weights).values[self._fitted.scores]
            labels = self._labels(run)[:real]
            scores.append(self._by_sample(found, len(run))[:real])
            with np.errstate(all="ignore"):
                loss, merit = self._judged(self.logits(scores[-1]), labels)
            losses.append(loss)
            merits.append(merit)
            count += self._count(labels)
        return Outcome(_joined(scores), np.concatenate(losses), count, {}, np.concatenate(merits))

    def logits(self, scores: Array) -> Array:
        """Samples × positions × classes; or for regression, samples × outputs."""
        wide = scores.astype(np.float64)
        if self._task.classes is None:
            return wide.reshape(len(wide), -1)
        rank, batch = (
            facts.rank_of(self._value) or wide.ndim,
            self._source.axes.batch(self._value) or 0,
        )
        axis = self._axis % rank
        wide = np.moveaxis(wide, axis + (axis < batch) + wide.ndim - rank, -1)
        wide = wide.reshape(len(wide), -1, wide.shape[-1])
        return np.log(np.maximum(wide, 1e-45)) if holds_probabilities(self._value) else wide

    def _judged(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        task, each = self._task, labels[0].size
        if (logits[0].size if task.classes is None or task.soft else logits.shape[1]) != each:
            raise InputError(
                f"a sample has {each} labels, which do not fit {self._fitted.scores!r}. Give a "
                "label for each of its positions, or name another output with `--scores`."
            )
        labels = labels.reshape(len(labels), -1)
        if task.classes is None:
            return np.square(logits - labels).mean(1), task.merits(logits, labels)
        log_p = log_softmax(logits)
        if task.soft:
            return -(log_p[:, 0] * labels).sum(1), task.merits(logits[:, 0], labels)
        kept = labels != IGNORED_LABEL
        own = np.take_along_axis(log_p, np.where(kept, labels, 0)[..., None], -1)[..., 0]
        right = (logits.argmax(-1) == labels).sum(1) / np.maximum(kept.sum(1), 1)
        return -np.where(kept, own, 0).sum(1), right


def _joined(parts: Sequence[Array]) -> Any:
    return parts[0] if len(parts) == 1 else joined([row for part in parts for row in part])
