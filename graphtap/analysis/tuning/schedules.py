"""How long to train, and how the learning rate changes on the way."""

from __future__ import annotations

from dataclasses import dataclass

# A rate that the user did not give starts gently.
_WARM_UP_STEPS = 10


@dataclass(frozen=True)
class Schedule:
    """The epochs of a run.

    Training ends after `patience` epochs that bring nothing. An `automatic` rate warms up, and is
    lowered if it does harm. The `final` epochs also train on the held-out samples, once those have
    shown a gain.
    """

    epochs: int
    patience: int
    automatic: bool
    decays: bool = False
    final: int = 0

    def factor(self, steps: int, done: float) -> float:
        """The share of the rate for step number `steps`, when the share `done` is over."""
        warm_up = min(steps / _WARM_UP_STEPS, 1) if self.automatic else 1
        return min(warm_up, (1 - done) / 0.9) if self.decays else warm_up


def constant(epochs: int | None, steps_per_epoch: int, automatic: bool) -> Schedule:
    """For chosen blocks. Ten epochs of a few hundred samples are too few, so those get more."""
    count = epochs or _epochs_for(300, steps_per_epoch, 10, 40)
    return Schedule(count, epochs or 10, automatic)


def decaying(epochs: int | None, steps_per_epoch: int, has_held_out: bool) -> Schedule:
    """For a whole model, which learns in fewer steps."""
    count = epochs or _epochs_for(112, steps_per_epoch, 5, 30)
    return Schedule(count, count, True, True, int(0.6 * count) if has_held_out else 0)


def _epochs_for(steps: int, steps_per_epoch: int, least: int, most: int) -> int:
    return min(max(-(-steps // steps_per_epoch), least), most)
