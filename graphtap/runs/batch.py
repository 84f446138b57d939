"""The batches and the run information that callbacks are given, and how they are called."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from graphtap.errors import InputError, listing
from graphtap.graph.facts import Array
from graphtap.graph.scores import ScoreKind
from graphtap.inputs.sample_axis import SampleLayout
from graphtap.plan import Objective
from graphtap.results import Result

if TYPE_CHECKING:
    from graphtap.datasets.dataset import Dataset
    from graphtap.formats.source import Source

# A section of a result, `values`, `grads` or `outputs`, and a tensor's name there.
Key: TypeAlias = tuple[str, str]
SECTIONS = ("values", "grads", "outputs")
FIELDS = ("inputs", "labels", "predictions", "loss", "values", "grads", "outputs")
EVENTS = ("on_start", "on_batch", "on_end", "on_epoch_start", "on_epoch_end")
# The fields that each of a result's views is made from.
_VIEWS = {
    "forward_input": "values",
    "forward_output": "values",
    "backward_input": "grads",
    "backward_output": "grads",
}
_ALWAYS = ("index", "ids", "notes", "parameters", "phase", "epoch")


def tensors_of(result: Result) -> Iterator[tuple[Key, Any]]:
    """Every tensor of a result, with its key."""
    for section in SECTIONS:
        yield from (((section, name), value) for name, value in getattr(result, section).items())


class Stop(Exception):
    """Raise it in a callback to end the run cleanly, once the batch is stored."""


class Batch(Result):
    """The result of one batch of a data set.

    `index` is its number. `ids`, `labels` and `loss` have an entry for each sample. `inputs` is
    what the model was given, by name, and `predictions` its first output.
    """

    def __init__(
        self,
        result: Result,
        index: int,
        ids: Sequence[Any],
        inputs: Mapping[str, Any] | None = None,
        labels: Any = None,
        *,
        phase: str = "extract",
        epoch: int | None = None,
        layouts: Mapping[Key, SampleLayout | None] | None = None,
    ) -> None:
        vars(self).update(vars(result))
        self.index, self.ids, self.inputs, self.labels = index, list(ids), inputs, labels
        self.phase, self.epoch = phase, epoch
        self.predictions = next(iter(result.outputs.values()), None)
        self.first_output = next(iter(result.outputs), "")
        self.layouts = layouts or {}
        self.objective_loss = result.loss
        # Works out losses from the labels, for a tap that has none. It is called only if asked.
        self.compute_loss: Callable[[Batch], Array | None] | None = None

    @property
    def loss(self) -> Array | None:
        return (
            self.compute_loss(self)
            if self.objective_loss is None and self.compute_loss
            else self.objective_loss
        )

    @loss.setter
    def loss(self, loss: Array | None) -> None:
        self.objective_loss = loss

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "objective_loss": self.loss, "compute_loss": None}

    def __repr__(self) -> str:
        return f"Batch {self.index} of {len(self.ids)} samples: {super().__repr__()}"

    def by_sample(self, section: str, name: str) -> Any:
        """A tensor with its samples first, or None if it has no axis of samples."""
        first = (section, name) == ("outputs", self.first_output)
        value = self.predictions if first else getattr(self, section).get(name)
        layout = self.layouts.get((section, name), SampleLayout())
        return None if layout is None or value is None else layout.split(value, len(self.ids))


@dataclass(frozen=True)
class Shard:
    """One job's share of a run: every `count`-th batch.

    Jobs may be counted from 0 or from 1, so 0/4 and 4/4 are the same.
    """

    number: int = 0
    count: int = 1

    def __contains__(self, batch: int) -> bool:
        return batch % self.count == self.number % self.count

    def of(self, batches: int) -> range:
        return range(self.number % self.count, batches, self.count)


@dataclass(frozen=True)
class DeclaredScores:
    """What a framework says of a model's first output, where there is no graph to tell."""

    kind: ScoreKind
    # Counted in one sample's output.
    class_axis: int
    is_regression: bool | None


@dataclass
class RunInfo:
    """The state of a run, which `on_start` and `on_end` are given."""

    data: Dataset
    out: Path | None = None
    # The batches of this call, with those that are stored already; None if that is not known.
    batches: int | None = None
    # The numbers of the batches that earlier calls stored.
    stored: frozenset[int] = frozenset()
    shard: Shard = field(default_factory=Shard)
    # The size that the whole store will have, about.
    expected_bytes: int | None = None
    notes: list[str] = field(default_factory=list)
    # What this call has done so far.
    batches_done: int = 0
    samples_done: int = 0
    skipped: list[tuple[Any, str]] = field(default_factory=list)
    stopped: bool = False
    # The rest is for graphtap's own callbacks. This counts the batches of all jobs.
    total_batches: int | None = field(default=None, repr=False)
    source: Source | None = field(default=None, repr=False)
    objective: Objective | None = field(default=None, repr=False)
    # It is set with the first batch. The losses of such a run are the framework's own.
    scores: DeclaredScores | None = field(default=None, repr=False)
    # Makes the picture of an image file that lines up with the model's input.
    picture: Callable[[str], Any] | None = field(default=None, repr=False)


class FileCallback:
    """A callback that writes one file, which must be no input and no other output of its run."""

    path: Path


class PictureCallback:
    """A callback that writes pictures into a folder, which must lie outside the data set."""

    folder: Path


class Callbacks:
    """A run's callbacks: functions of one batch, and objects with any method in `EVENTS`."""

    def __init__(self, given: Any) -> None:
        several = isinstance(given, Iterable) and not _is_callback(given)
        self._all = [] if given is None else list(given) if several else [given]
        for callback in self._all:
            if not _is_callback(callback):
                raise InputError(
                    "a callback is a function of one batch, or an object with on_start, on_batch "
                    f"or on_end, not {callback!r:.60}."
                )
            _needs(callback)

    @property
    def needs(self) -> set[str]:
        """The fields that any callback reads. One may settle its own in `on_start`."""
        return {need for c in self._all if _method(c, "on_batch") for need in _needs(c)}

    @property
    def files(self) -> list[Path]:
        return [callback.path for callback in self._all if isinstance(callback, FileCallback)]

    @property
    def picture_folders(self) -> list[Path]:
        return [callback.folder for callback in self._all if isinstance(callback, PictureCallback)]

    def listens_to(self, event: str) -> bool:
        return any(_method(callback, event) for callback in self._all)

    def send(self, event: str, subject: Any) -> bool:
        """Tell every callback, and say whether one raised `Stop`."""
        stop = False
        for method in filter(None, (_method(callback, event) for callback in self._all)):
            try:
                method(subject) if event == "on_batch" or _takes_one(method) else method()
            except Stop:
                stop = True
        return stop


def _is_callback(given: Any) -> bool:
    return not isinstance(given, type) and any(_method(given, event) for event in EVENTS)


def _method(callback: Any, event: str) -> Any:
    if event == "on_batch" and callable(callback) and not hasattr(callback, event):
        return callback
    return getattr(callback, event, None)


def _takes_one(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind(None)
    except TypeError:
        return False
    except ValueError:
        # Some built-in functions have no signature.
        pass
    return True


def _needs(callback: Any) -> set[str]:
    given = getattr(callback, "needs", None)
    names = FIELDS if given is None else [given] if isinstance(given, str) else list(given)
    if unknown := [name for name in names if name not in (*FIELDS, *_VIEWS, *_ALWAYS)]:
        raise InputError(
            f"a callback needs {listing(map(repr, unknown))}, and a batch has no such field. "
            f"It has: index, ids, {listing(FIELDS, 9)}."
        )
    return {_VIEWS.get(name, name) for name in names}
