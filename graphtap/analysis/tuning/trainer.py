"""The training loop: epochs, validation, callbacks and checkpoints."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from graphtap.analysis.tuning.head_replacement import AdaptedModel
from graphtap.analysis.tuning.loss_function import Arrays, BatchLoss, LossFunction
from graphtap.analysis.tuning.optimisers import Optimiser, update_average
from graphtap.analysis.tuning.results import Epoch, Training, Tuned
from graphtap.analysis.tuning.task import Task
from graphtap.datasets.samples import Samples
from graphtap.errors import InputError, listing
from graphtap.formats import saving
from graphtap.graph.facts import Array
from graphtap.results import Result
from graphtap.runs.batch import Batch, Callbacks, RunInfo

# A batch's loss has diverged when it is this many times that of the start, or of guessing.
_DIVERGED = 1000
# A rate that the user did not give starts gently, and is lowered if it does harm.
_WARM_UP_STEPS, _BACK_OFF = 10, 3
# Ten epochs of a few hundred samples are too few steps to learn from, so small sets get more.
_LEAST_EPOCHS, _MOST_EPOCHS, _ENOUGH_STEPS = 10, 40, 300
# Without a validation set, this many training samples show whether an epoch did harm.
_MOST_WATCHED = 256


class Trainer:
    """With a validation set, an epoch is judged and kept as the average of its recent weights."""

    def __init__(
        self,
        adapted: AdaptedModel,
        task: Task,
        loss_function: LossFunction,
        optimiser: Optimiser,
        callbacks: Callbacks,
        record: Training,
        out: Path | None,
    ) -> None:
        self._adapted, self._task, self._loss_function = adapted, task, loss_function
        self._optimiser, self._callbacks, self._record, self._out = (
            optimiser,
            callbacks,
            record,
            out,
        )
        self._weights, self._average = loss_function.start(), Arrays()
        self._best = loss_function.start()
        self._steps, self._limit, self._factor, self._is_saved = 0, np.inf, 1.0, False
        self._info = RunInfo(
            task.data,
            source=adapted.source,
            objective=task.objective(adapted.scores),
            picture=task.reader.prepare.picture,
        )

    def train(
        self, rows: Array, held_out: Array, epochs: int | None, seed: int, is_guess: bool
    ) -> Tuned:
        """Train on `rows`, and give the best epoch's model. A guessed rate may be lowered."""
        self._warm_up = _WARM_UP_STEPS if is_guess else 1
        task, record, info = self._task, self._record, self._info
        patience, enough = epochs or _LEAST_EPOCHS, -(-_ENOUGH_STEPS // len(task.groups(rows)))
        epochs = epochs or min(max(enough, _LEAST_EPOCHS), _MOST_EPOCHS)
        rng, self._validation = np.random.default_rng([seed, 1]), task.groups(held_out)
        info.batches = epochs * (len(task.groups(rows)) + len(self._validation))
        task.note(f"{len(rows):,} samples were trained on, and {len(held_out):,} held out.")
        task.report("validating the model as it is", 0)
        if self._validation:
            self._best, self._average = self._calibrated(self._best), self._loss_function.start()
            record.start = Epoch(-1, None, *self._validate(self._validation, self._best))
        else:
            watched = task.stratified_order(rows, np.random.default_rng(seed))[:_MOST_WATCHED]
            self._watched = task.groups(watched)
            self._first_loss = self._validate(self._watched, self._best)[0]
        record.best = record.start or Epoch(-1, self._first_loss)
        info.stopped = self._callbacks.send("on_start", info)
        try:
            for epoch in range(epochs):
                if info.stopped or (self._validation and epoch - record.best.epoch > patience):
                    break
                groups = task.groups(rng.permutation(rows))
                self._epoch(
                    epoch, epochs, task.epoch(groups, held_out, not epoch, rng), len(groups)
                )
                if is_guess:
                    self._back_off()
        except KeyboardInterrupt:
            if not record.epochs:
                raise
            record.interrupted = True
        if not self._is_saved:
            self._save()
        info.skipped = list(task.skipped.items())
        self._callbacks.send("on_end", info)
        record.notes += [*task.notes, *self._loss_function.notes, *info.notes]
        if record.epochs and record.best.epoch < 0:
            record.notes.append(
                "Warning: no epoch did better than the start, so its weights are kept. Try a lower "
                "learning rate, other layers, or more samples."
            )
        return Tuned(self._adapted.with_weights(self._best), self._adapted.model.runtime, record)

    def _epoch(self, epoch: int, epochs: int, batches: Iterable[Samples], steps: int) -> None:
        record, total, count = self._record, 0.0, 0.0
        self._send("on_epoch_start", Epoch(epoch))
        if self._info.stopped:
            return
        for index, samples in enumerate(batches):
            batch_loss = self._step(samples)
            total, count = total + batch_loss.loss * batch_loss.count, count + batch_loss.count
            text = f"epoch {epoch + 1}/{epochs}, loss {total / max(count, 1):.4g}"
            self._task.report(text, (epoch + min((index + 1) / steps, 1)) / epochs)
            self._send_batch(batch_loss, samples, index, "train", epoch)
            if self._info.stopped:
                break
        if not count:
            raise InputError("no sample to train on can be read. Check the data.")
        if not all(np.isfinite(weight).all() for weight in self._weights.values()):
            raise self._diverged("the weights became NaN or infinite")
        if self._validation:
            weights = self._calibrated(self._average)
            done = Epoch(epoch, total / count, *self._validate(self._validation, weights, epoch))
            is_kept = self._is_best(done)
        else:
            weights, done = self._weights, Epoch(epoch, total / count)
            is_kept = self._validate(self._watched, weights)[0] <= self._first_loss
        record.epochs.append(done)
        if is_kept:
            self._is_saved = False
            self._best, record.best = {name: w.copy() for name, w in weights.items()}, done
        if not self._is_saved:
            self._save()
        self._send("on_epoch_end", done)

    def _step(self, samples: Samples) -> BatchLoss:
        batch_loss = self._loss_function.gradient(samples, self._weights)
        self._check(batch_loss, samples)
        self._steps += 1
        self._optimiser.factor = self._factor * min(self._steps / self._warm_up, 1)
        with np.errstate(all="ignore"):
            self._optimiser.step(self._weights, batch_loss.grads)
            update_average(self._average, self._weights, self._steps)
        return batch_loss

    def _is_best(self, epoch: Epoch) -> bool:
        """Whether it has the lowest loss so far, and no lower score than the start."""
        start, best = self._record.start, self._record.best
        assert start and best and start.validation_score is not None
        assert epoch.validation_score is not None
        # Class weights give up some accuracy on purpose.
        scores = epoch.validation_score >= start.validation_score
        return _loss(epoch) < _loss(best) and (scores or self._task.class_weights is not None)

    def _calibrated(self, weights: Arrays) -> Arrays:
        """The weights, with a new head scaled down if it is overconfident on the validation set.

        Otherwise the loss would rise while the accuracy still improves, and choose an early epoch.
        """
        if not self._adapted.can_calibrate:
            return weights
        scale = self._loss_function.best_scale(self._task.read(self._validation), weights)
        return {n: scale * w if n in self._adapted.fresh else w for n, w in weights.items()}

    def _back_off(self) -> None:
        """After an epoch that did clear harm, go back to the best weights, with a lower rate."""
        best, epochs = self._record.best, self._record.epochs
        if not self._validation or best is None or not epochs:
            return
        if _loss(epochs[-1]) > 1.25 * _loss(best) + 0.05 * self._task.chance_loss:
            self._weights, self._average = (
                {name: weight.copy() for name, weight in self._best.items()} for _ in range(2)
            )
            self._factor /= _BACK_OFF
            self._task.note("The learning rate was lowered when the validation loss rose.")

    def _validate(
        self, groups: list[Array], weights: Arrays, epoch: int | None = None
    ) -> tuple[float, float]:
        """The mean loss and score. The callbacks see the batches of an `epoch`."""
        total, count, sample_metrics = 0.0, 0.0, []
        for index, samples in enumerate(self._task.read(groups)):
            batch_loss = self._loss_function.evaluate(samples, weights)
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
                _DIVERGED * max(loss, self._task.chance_loss), np.nan_to_num(self._limit, posinf=0)
            )
        if not loss <= self._limit:
            raise self._diverged(f"it reached {loss:.3g}")

    def _diverged(self, how: str) -> InputError:
        best, lr = self._record.best, self._optimiser.lr * self._factor
        kept = (
            f" {self._out} has epoch {best.epoch + 1}, the best before that."
            if best and best.epoch >= 0 and self._out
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
        # Only now, since an interrupt may come in the middle of writing.
        self._is_saved = True


def _loss(epoch: Epoch) -> float:
    return np.inf if epoch.validation_loss is None else epoch.validation_loss
