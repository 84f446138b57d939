"""A batch of a data set, before decoding (`Chunk`) and as a model takes it (`Samples`)."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from graphtap.datasets.fingerprints import contents, digest
from graphtap.graph.facts import Array
from graphtap.inputs.sample_axis import stacked


@dataclass
class Chunk:
    """Samples before they are decoded. It is plain data, so it can be sent to a worker."""

    index: int
    # Where the samples stand in the data set.
    rows: Array
    ids: list[Any]
    # Paths, texts or images in a list, or arrays by input name.
    items: Any
    # An array, or the paths of masks.
    labels: Any = None
    # Inputs that are the same for every sample.
    shared: dict[str, Any] = field(default_factory=dict)
    # The files that decoding will read.
    files: Sequence[str] = ()

    def fingerprint(self) -> str:
        if self.files:
            return digest(digest(contents(path)) for path in self.files)
        return digest(self.ids, self.items, self.labels, self.shared)

    def stamp(self) -> str | None:
        """A hash of the files' sizes and times. While it holds, they need not be read again."""
        return digest(map(_stamp, self.files)) if self.files else None


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


@dataclass
class Samples:
    """A batch that is ready for one model: `tap(samples.inputs, labels=samples.labels)`.

    Samples that cannot share a run, such as images of several sizes, are `apart`. An input is
    then a list, and `take([i])` gives a batch that can run.
    """

    index: int
    rows: Array
    ids: list[Any]
    inputs: dict[str, Any]
    labels: Any = None
    # Each input's axis of samples; None if the model takes one sample, without such an axis.
    # Inputs that all samples share are not listed.
    axes: dict[str, int | None] = field(default_factory=dict)
    # The reason for each unreadable sample that was left out, with its id.
    skipped: list[tuple[Any, str]] = field(default_factory=list)
    # Whether the same rows may have other inputs the next time, as with random crops.
    varies: bool = False

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def apart(self) -> bool:
        parts = [self.labels, *(self.inputs[name] for name in self.axes)]
        return any(isinstance(part, list) for part in parts)

    def take(self, places: Sequence[int]) -> Samples:
        inputs = dict(self.inputs)
        for name, axis in self.axes.items():
            if not isinstance(given := inputs[name], list):
                inputs[name] = given.take(places, axis)
            elif axis is None and len(places) == 1:
                inputs[name] = given[places[0]]
            else:
                inputs[name] = stacked([given[i] for i in places], axis)
        return replace(
            self,
            rows=self.rows[list(places)],
            ids=[self.ids[i] for i in places],
            inputs=inputs,
            labels=None if self.labels is None else stacked([self.labels[i] for i in places]),
        )
