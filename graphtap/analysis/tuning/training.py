"""`gt.finetune`, and its training loop."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.analysis.tuning import head_replacement
from graphtap.analysis.tuning.candidates import TrainableWeights
from graphtap.analysis.tuning.describing import described
from graphtap.analysis.tuning.loss_function import (
    Arrays,
    BatchLoss,
    FrozenActivations,
    LossFunction,
)
from graphtap.analysis.tuning.optimisers import OPTIMISERS, SGD, AdamW
from graphtap.analysis.tuning.ranking import by_trials, deadline_of, open_task
from graphtap.analysis.tuning.results import Epoch, Training, Tuned
from graphtap.analysis.tuning.task import Progress, Task, number, whole_number
from graphtap.datasets.samples import Samples
from graphtap.errors import InputError, listing
from graphtap.formats import saving
from graphtap.graph.facts import Array
from graphtap.graph.layers.selection import Patterns
from graphtap.results import Result
from graphtap.runs.batch import Batch, Callbacks, RunInfo
from graphtap.runs.outputs import check_outputs
from graphtap.support.memory import check_fits

# A batch's loss has diverged when it is this many times that of the start, or of guessing.
_DIVERGED = 1000
# A rate that the user did not give starts gently, and is lowered if it does harm.
_WARM_UP_STEPS, _BACK_OFF = 10, 3
# Ten epochs of a few hundred samples are too few steps to learn from, so small sets get more.
_LEAST_EPOCHS, _MOST_EPOCHS, _ENOUGH_STEPS = 10, 40, 300


def finetune(
    model: Any,
    data: Any,
    *,
    train: Patterns = "auto",
    out: str | os.PathLike[str] | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    optimizer: str = "adamw",
    weight_decay: float | None = None,
    momentum: float | None = None,
    validation: float = 0.2,
    loss: str | None = None,
    head: str = "auto",
    scores: str | None = None,
    budget: float | None = None,
    seed: int = 0,
    callbacks: Any = (),
    skip_bad: bool = False,
    progress: Progress | None = None,
) -> Tuned:
    """Train the weights that `train` matches, and give the model of the best epoch.

    With `auto`, trials of at most `budget` seconds choose a block. Each new best epoch is written
    to `out`. `validation` is the share of samples to hold out. `head` is auto, new or keep, `loss`
    cross-entropy or mse, and `scores` the tensor that the loss reads. By default there are 10
    `epochs`, and for a small data set up to 40, while they help.
    """
    if str(optimizer).lower() not in OPTIMISERS:
        raise InputError(f"optimizer is one of {listing(OPTIMISERS)}, not {optimizer!r:.60}.")
    kind, settings = OPTIMISERS[optimizer.lower()], {}
    if weight_decay is not None:
        settings["weight_decay"] = number(weight_decay, "weight_decay", zero=True)
    if momentum is not None:
        settings["momentum"] = number(momentum, "momentum", 1, zero=True)
    lr = None if lr is None else number(lr, "lr")
    epochs = None if epochs is None else whole_number(epochs, "epochs", 1)
    seed = whole_number(seed, "seed", 0)
    share, deadline = number(validation, "validation", 1, zero=True), deadline_of(budget)
    user_callbacks, auto_rate = Callbacks(callbacks), lr is None
    opened, task = open_task(model, data, loss, skip_bad, progress, head)
    written = [] if out is None else saving.files(opened.source, Path(out), described=True)
    pictures = user_callbacks.picture_folders
    check_outputs(written + user_callbacks.files, [opened.source], task.data, pictures=pictures)
    rows = task.split(task.rows, share, np.random.default_rng(seed))
    if isinstance(train, str) and train == "auto":
        best = by_trials(opened, task, rows[0], None, head, scores, deadline, seed)[0]
        task.note(f"Trials chose to train {best.layer}.")
        train, lr = best.layer, lr or (best.lr if kind is AdamW else None)
    adapted = head_replacement.adapt(opened, task, rows[0], head, scores, seed)
    adapted = replace(adapted, model=described(adapted, task, opened.source))
    weights = TrainableWeights(adapted.source, adapted.scores)
    paths = {*weights.find(train), *(p for p, w in weights.all.items() if w.name in adapted.fresh)}
    for note in weights.notes:
        task.note(note)
    chosen = {path: weight for path, weight in weights.all.items() if path in paths}
    # The weights, the best ones, their gradients and Adam's two moments.
    size = 20 * sum(weight.tensor.size for weight in chosen.values())
    check_fits(size, f"training {len(chosen)} weights", "Train fewer layers.")
    names = [weight.name for weight in chosen.values()]
    loss_function = LossFunction(adapted, task, names, FrozenActivations(adapted, task, [names]))
    optimiser = kind(lr or (_usual_rate(loss_function) if kind is AdamW else 0.01), **settings)
    if isinstance(optimiser, AdamW):
        optimiser.caps = loss_function.caps
    record = Training(tuple(chosen), optimiser.lr, task.metric, adapted.model.classes)
    trainer = _Trainer(
        adapted,
        task,
        loss_function,
        optimiser,
        user_callbacks,
        record,
        None if out is None else Path(out),
    )
    return trainer.train(*rows, epochs, seed, auto_rate)


def _usual_rate(loss_function: LossFunction) -> float:
    """A learning rate for AdamW, from the size and number of the trained matrices.

    Adam moves each weight by about its rate, and the moves of several layers add up.
    """
    size, matrices = loss_function.scale
    return float(f"{0.02 * size / max(matrices / 2, 1) ** 0.5:.0e}")


class _Trainer:
    """The loop over epochs, with validation, callbacks and checkpoints."""

    def __init__(
        self,
        adapted: head_replacement.AdaptedModel,
        task: Task,
        loss_function: LossFunction,
        optimiser: AdamW | SGD,
        callbacks: Callbacks,
        record: Training,
        out: Path | None,
    ) -> None:
        self._adapted, self._task, self._loss_function, self._out = (
            adapted,
            task,
            loss_function,
            out,
        )
        self._optimiser, self._callbacks, self._record = optimiser, callbacks, record
        self._weights, self._best = loss_function.start(), Arrays()
        self._steps, self._limit, self._rate = 0, np.inf, optimiser.lr
        self._chance_loss = np.log(task.classes) if task.classes else task.variance.mean()
        self._info = RunInfo(
            task.data,
            source=adapted.source,
            objective=task.objective(adapted.scores),
            picture=task.reader.prepare.picture,
        )

    def train(
        self, rows: Array, held_out: Array, epochs: int | None, seed: int, auto_rate: bool
    ) -> Tuned:
        """Train on `rows`, and give the best epoch's model. An `auto_rate` may be lowered."""
        self._warm_up = _WARM_UP_STEPS if auto_rate else 1
        task, record, info = self._task, self._record, self._info
        patience, enough = epochs or _LEAST_EPOCHS, -(-_ENOUGH_STEPS // len(task.groups(rows)))
        epochs = epochs or min(max(enough, _LEAST_EPOCHS), _MOST_EPOCHS)
        rng, validation = np.random.default_rng([seed, 1]), task.groups(held_out)
        info.batches = epochs * (len(task.groups(rows)) + len(validation))
        task.note(f"{len(rows):,} samples were trained on, and {len(held_out):,} held out.")
        if validation:
            task.report("validating the model as it is", 0)
            record.start = Epoch(-1, None, *self._validate(validation, None))
        info.stopped = self._callbacks.send("on_start", info)
        try:
            for epoch in range(epochs):
                if info.stopped or (record.best and epoch - record.best.epoch > patience):
                    break
                self._epoch(epoch, epochs, task.groups(rng.permutation(rows)), validation)
                if auto_rate:
                    self._back_off()
        except KeyboardInterrupt:
            if record.best is None:
                raise
            record.interrupted = True
            # It may have come in the middle of writing.
            self._save()
        info.skipped = list(task.skipped.items())
        self._callbacks.send("on_end", info)
        record.notes += [*task.notes, *self._loss_function.notes, *info.notes]
        before, after = record.start, record.best
        if before and after and (after.validation_loss or 0) >= (before.validation_loss or 0):
            record.notes.append(
                "Warning: no epoch has a lower validation loss than the start. Try a lower "
                "learning rate, other layers, or more samples."
            )
        if after is None:
            self._best = self._weights
            self._save()
        return Tuned(self._adapted.with_weights(self._best), self._adapted.model.runtime, record)

    def _epoch(self, epoch: int, epochs: int, groups: list[Array], validation: list[Array]) -> None:
        record, total, count = self._record, 0.0, 0.0
        self._send("on_epoch_start", Epoch(epoch))
        if self._info.stopped:
            return
        for index, samples in enumerate(self._task.read(groups)):
            batch_loss = self._loss_function.gradient(samples, self._weights)
            self._check(batch_loss, samples)
            self._steps += 1
            self._optimiser.lr = self._rate * min(self._steps / self._warm_up, 1)
            with np.errstate(all="ignore"):
                self._optimiser.step(self._weights, batch_loss.grads)
            total, count = total + batch_loss.loss * batch_loss.count, count + batch_loss.count
            text = f"epoch {epoch + 1}/{epochs}, loss {total / max(count, 1):.4g}"
            self._task.report(text, (epoch + (index + 1) / len(groups)) / epochs)
            self._send_batch(batch_loss, samples, index, "train", epoch)
            if self._info.stopped:
                break
        if not count:
            raise InputError("no sample to train on can be read. Check the data.")
        if not all(np.isfinite(weight).all() for weight in self._weights.values()):
            raise self._diverged("the weights became NaN or infinite")
        done = Epoch(epoch, total / count, *self._validate(validation, epoch) if validation else ())
        record.epochs.append(done)
        if record.best is None or not validation or _loss(done) < _loss(record.best):
            self._best, record.best = {n: w.copy() for n, w in self._weights.items()}, done
            self._save()
        self._send("on_epoch_end", done)

    def _back_off(self) -> None:
        """After an epoch that did clear harm, go back to the best weights, with a lower rate."""
        start, best = self._record.start, self._record.best
        if start is None or best is None:
            return
        lowest = min(_loss(start), _loss(best))
        if _loss(self._record.epochs[-1]) > 1.25 * lowest + 0.05 * self._chance_loss:
            back = self._best if _loss(best) < _loss(start) else self._loss_function.start()
            self._weights = {name: weight.copy() for name, weight in back.items()}
            self._rate /= _BACK_OFF
            self._task.note("The learning rate was lowered when the validation loss rose.")

    def _validate(self, groups: list[Array], epoch: int | None) -> tuple[float, float]:
        total, count, sample_metrics = 0.0, 0.0, []
        for index, samples in enumerate(self._task.read(groups)):
            batch_loss = self._loss_function.evaluate(samples, self._weights)
            self._check(batch_loss, samples)
            total, count = total + batch_loss.loss * batch_loss.count, count + batch_loss.count
            sample_metrics.append(batch_loss.sample_metrics)
            if epoch is not None:
                self._send_batch(batch_loss, samples, index, "validation", epoch)
        if not count:
            raise InputError("no held-out sample can be read. Check the data.")
        return total / count, float(np.concatenate(sample_metrics).mean())

    def _check(self, batch_loss: BatchLoss, samples: Samples) -> None:
        """Raise if a batch's loss is not finite, or has diverged."""
        loss = batch_loss.loss
        if not np.isfinite(loss):
            given = (
                a for a in samples.inputs.values() if getattr(a, "dtype", np.dtype(int)).kind == "f"
            )
            if not self._steps or not all(np.isfinite(array).all() for array in given):
                raise InputError(
                    f"the loss is {loss} on the batch of {listing(samples.ids, 3)}, and training "
                    "is not the cause. Look for NaN or infinity in those samples."
                )
        if not self._steps:
            self._limit = max(
                _DIVERGED * max(loss, self._chance_loss), np.nan_to_num(self._limit, posinf=0)
            )
        if not loss <= self._limit:
            raise self._diverged(f"it reached {loss:.3g}")

    def _diverged(self, how: str) -> InputError:
        best, lr = self._record.best, self._rate
        kept = (
            f" {self._out} has epoch {best.epoch + 1}, the best before that."
            if best and self._out
            else ""
        )
        return InputError(
            f"the loss diverged after {self._steps} steps: {how}. Lower the learning rate, as in "
            f"`--lr {lr / 10:g}` (`lr=` in Python).{kept}"
        )

    def _send_batch(
        self, batch_loss: BatchLoss, samples: Samples, index: int, phase: str, epoch: int
    ) -> None:
        # Each sample's mean, where it has a label for each pixel or token.
        losses = batch_loss.losses * (len(samples) / max(batch_loss.count, 1))
        result = Result(
            {}, batch_loss.grads, {self._adapted.scores: batch_loss.scores}, loss=losses
        )
        self._send(
            "on_batch",
            Batch(
                result, index, samples.ids, samples.inputs, samples.labels, phase=phase, epoch=epoch
            ),
        )
        self._info.batches_done += 1
        self._info.samples_done += len(samples)

    def _send(self, event: str, subject: object) -> None:
        self._info.stopped |= self._callbacks.send(event, subject)

    def _save(self) -> None:
        if self._out is not None:
            saving.save(self._adapted.with_weights(self._best), self._out)


def _loss(epoch: Epoch) -> float:
    return np.inf if epoch.validation_loss is None else epoch.validation_loss
