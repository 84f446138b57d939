"""What a terminal shows of ranking and training, while they run and when they end."""

from __future__ import annotations

import time
from types import SimpleNamespace

from graphtap.analysis.tuning.results import Epoch, Training
from graphtap.errors import listing
from graphtap.render.progress import _QUIET_SECONDS, Progress
from graphtap.render.ranking import measure
from graphtap.render.terminal import safe
from graphtap.render.words import several


class Status(Progress):
    """The bar of a data-set run, for work that says itself how far it is."""

    def show(self, text: str, share: float) -> None:
        if not self._bar.tasks:
            self._task = self._bar.add_task("", total=1)
            if self._console.is_interactive:
                self._bar.start()
        self._bar.update(self._task, completed=share, description=safe(text))
        if not self._console.is_interactive and time.monotonic() - self._logged >= _QUIET_SECONDS:
            self._logged = time.monotonic()
            self._console.print(safe(text), soft_wrap=True)

    @property
    def epochs(self) -> object:
        """A callback that leaves a line for each epoch."""
        return SimpleNamespace(
            on_epoch_end=lambda epoch: self._console.print(_epoch_line(epoch), soft_wrap=True)
        )


def _epoch_line(epoch: Epoch) -> str:
    line = f"epoch {epoch.epoch + 1}: loss {epoch.train_loss:.4g}"
    if epoch.validation_loss is None:
        return line
    return (
        f"{line}, validation loss {epoch.validation_loss:.4g}, score {epoch.validation_score:.3f}"
    )


def lines(training: Training, path: str) -> list[str]:
    best, start, metric = training.best, training.start, training.metric
    said = [f"Wrote {path}."]
    if best is not None and best.epoch < 0:
        kept = "a new head on unchanged layers" if training.has_new_head else "the first weights"
        said = [f"No epoch did better than the start, so {path} has {kept}."]
        if start is not None:
            said.append(f"Its validation {metric} is {measure(start.validation_score, metric)}.")
        return list(map(safe, said))
    if training.final_epochs:
        said = [
            f"Wrote {path}, after {several(len(training.epochs), 'epoch')}. The last "
            f"{training.final_epochs} trained on all samples, so its weights are not validated."
        ]
    elif best is not None:
        said = [f"Wrote {path}, with epoch {best.epoch + 1} of {len(training.epochs)}."]
    if best is not None and start is not None:
        scores = [measure(epoch.validation_score, metric) for epoch in (start, best)]
        subject = "Before those, validation" if training.final_epochs else "Validation"
        said.append(
            f"{subject} {metric} went from {scores[0]} to {scores[1]}, and its loss from "
            f"{start.validation_loss:.4g} to {best.validation_loss:.4g}."
        )
    rates = dict.fromkeys(training.rates.get(path, training.lr) for path in training.trained)
    said.append(
        f"Trained {several(len(training.trained), 'weight')} at a learning rate of "
        f"{' or '.join(f'{rate:g}' for rate in rates)}: {listing(training.trained, 3)}."
    )
    return list(map(safe, said))
