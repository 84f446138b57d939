"""What `rank` and `finetune` give back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import overload

from graphtap.engines import Runtime
from graphtap.formats.source import Source
from graphtap.model import Model
from graphtap.support.display import Shown


@dataclass(frozen=True)
class Candidate:
    """A layer and its score, where more is better. What does not apply is None.

    `expected` is the held-out accuracy, or R², and `error` its standard error. A candidate is
    `tied` if the samples cannot tell it from the first. `position` counts in forward order.
    """

    layer: str
    score: float
    position: int
    expected: float | None = None
    error: float | None = None
    tied: bool | None = None
    # For features: the number of channels, and the share of the model's compute up to here.
    width: int | None = None
    compute: float | None = None
    # For fine-tuning: the number of weights, and the learning rate and length of the best trial.
    parameters: int | None = None
    lr: float | None = None
    steps: int | None = None


@dataclass(frozen=True, repr=False)
class Ranking(Shown, Sequence[Candidate]):
    """Candidates, the best first. `metric` is what their `expected` measures."""

    candidates: tuple[Candidate, ...]
    purpose: str
    by: str
    metric: str
    samples: int
    # The outputs that a head needs for this task.
    outputs: int
    notes: tuple[str, ...] = ()

    @overload
    def __getitem__(self, index: int) -> Candidate: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Candidate]: ...
    def __getitem__(self, index: int | slice) -> Candidate | Sequence[Candidate]:
        return self.candidates[index]

    def __len__(self) -> int:
        return len(self.candidates)

    def __repr__(self) -> str:
        return f"Ranking({len(self)} candidates by {self.by}, best {self[0].layer!r})"

    @property
    def cheapest(self) -> Candidate:
        """Of the first and its ties, the one with the least compute, or with the fewest weights."""
        tied = [self[0], *(item for item in self if item.tied)]
        return min(tied, key=lambda item: (item.compute or 0, item.parameters or 0))


@dataclass(frozen=True)
class Epoch:
    """One epoch's mean losses, and the validation accuracy or R², if there are such samples."""

    epoch: int
    train_loss: float | None = None
    validation_loss: float | None = None
    validation_score: float | None = None


class Tuned(Model):
    """A model with the weights of its best epoch, and the record of its training."""

    def __init__(self, source: Source, runtime: Runtime, record: Training) -> None:
        super().__init__(source, runtime)
        self.training = record


@dataclass
class Training:
    """The record of a fine-tuning run.

    `trained` are the paths of the weights. `start` is the model before its first step.
    """

    trained: tuple[str, ...]
    lr: float
    metric: str
    classes: tuple[str, ...]
    start: Epoch | None = None
    epochs: list[Epoch] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    best: Epoch | None = None
    interrupted: bool = False
