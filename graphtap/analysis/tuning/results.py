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
    A block that the budget left untried has no score.
    """

    layer: str
    score: float | None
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
    """Candidates, the best first. `metric` is what their `expected` measures.

    It is `decided` only if the samples show the first to be the best.
    """

    candidates: tuple[Candidate, ...]
    purpose: str
    by: str
    metric: str
    samples: int
    # The outputs that a head needs for this task.
    outputs: int
    notes: tuple[str, ...] = ()
    decided: bool = False

    @overload
    def __getitem__(self, index: int) -> Candidate: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Candidate]: ...
    def __getitem__(self, index: int | slice) -> Candidate | Sequence[Candidate]:
        return self.candidates[index]

    def __len__(self) -> int:
        return len(self.candidates)

    def __repr__(self) -> str:
        first = "best" if self.decided else "undecided, first"
        return f"Ranking({len(self)} candidates by {self.by}, {first} {self[0].layer!r})"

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

    `trained` are the paths of the weights. `start` is the model before its first step, as epoch
    -1. It is the `best` if no epoch did better. `rates` has the weights that a pattern gave a rate.
    If `final_epochs` is not 0, so many last epochs also trained on the held-out samples. The model
    then has their weights, and `best` is the best epoch before them.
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
    rates: dict[str, float] = field(default_factory=dict)
    final_epochs: int = 0
    # Whether the start has a head that was fitted to the data.
    has_new_head: bool = False
