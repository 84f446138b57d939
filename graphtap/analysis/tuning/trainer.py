"""The training loop: epochs, validation, callbacks and checkpoints."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from graphtap.analysis.tuning.head_replacement import AdaptedModel
from graphtap.analysis.tuning.loss_function import Arrays, BatchLoss, LossFunction
from graphtap.analysis.tuning.optimisers import Optimiser, update_average
from graphtap.analysis.tuning.results import Epoch, Training, Tuned
from graphtap.analysis.tuning.schedules import Schedule
from graphtap.analysis.tuning.task import Task
from graphtap.datasets.samples import Samples
from graphtap.errors import InputError, listing
from graphtap.formats import saving
from graphtap.graph.facts import Array
from graphtap.results import Result
from graphtap.runs.batch import Batch, Callbacks, RunInfo

# A batch's loss has diverged when it is this many times that of the start, or of guessing.
_DIVERGED = 1000
# An automatic rate that does harm is divided by this.
_BACK_OFF = 3
# A damped head starts behind its linear probe, and gets this many steps to catch up.
_GRACE_STEPS = 50
# The share by which the validation loss must fall before the held-out samples are trained on.
_CLEAR_GAIN = 0.1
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
        self._best, self._weights, self._average = loss_function.start(), Arrays(), Arrays()
        self._steps, self._limit, self._is_saved = 0, np.inf, False
        # The factor on the rate, and those on a new head of the latest and the best epoch.
        self._factor = self._head_scale = self._best_head_scale = 1.0
        self._info = RunInfo(
            task.data,
            source=adapted.source,
            objective=task.objective(adapted.scores),
            picture=task.reader.prepare.picture,
        )

    def train(self, rows: Array, held_out: Array, schedule: Schedule, seed: int) -> Tuned:
        """Train on `rows`, and give the best epoch's model."""
        task, record, info = self._task, self._record, self._info
        record.has_new_head = bool(self._adapted.fresh)
        self._schedule, self._rng = schedule, np.random.default_rng([seed, 1])
        self._validation = task.groups(held_out)
        info.batches = schedule.epochs * (len(task.groups(rows)) + len(self._validation))
        task.note(f"{len(rows):,} samples were trained on, and {len(held_out):,} held out.")
        task.report("validating the model as it is", 0)
        self._start_over()
        if self._validation:
            self._best = self._calibrated(self._best)
            record.start = Epoch(-1, None, *self._validate(self._validation, self._best))
        else:
            watched = task.stratified_order(rows, np.random.default_rng(seed))[:_MOST_WATCHED]
            self._watched = task.groups(watched)
            self._first_loss = self._validate(self._watched, self._weights)[0]
        record.best = record.start or Epoch(-1, self._first_loss)
        info.stopped = self._callbacks.send("on_start", info)
        try:
            self._epochs(rows, held_out)
            if schedule.decays and record.best.epoch < 0 and self._did_harm() and not info.stopped:
                task.note("The first run did harm, so it was repeated at a lower learning rate.")
                self._factor /= _BACK_OFF
                self._start_over()
                self._epochs(rows, held_out)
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
            advice = (
                "" if record.interrupted else " Try a lower rate, other layers or more samples."
            )
            kept = "only the new head is fitted" if record.has_new_head else "its weights are kept"
            record.notes.append(f"Warning: no epoch did better than the start, so {kept}.{advice}")
        return Tuned(self._adapted.with_weights(self._best), self._adapted.model.runtime, record)

    def _start_over(self) -> None:
        """Go to the first weights. A damped head needs calibration, or a rate that restores it."""
        damped = self._schedule.automatic or (self._adapted.can_calibrate and self._validation)
        self._weights, self._steps = self._loss_function.start(bool(damped)), 0
        self._average = _copy(self._weights) if self._validation else {}
        self._optimiser.reset()

    def _epochs(self, rows: Array, held_out: Array) -> None:
        schedule, record = self._schedule, self._record
        for place in range(schedule.epochs):
            assert record.best is not None
            waited = place - record.best.epoch if self._validation else 0
            if self._info.stopped or (waited > schedule.patience and not schedule.decays):
                return
            if place >= schedule.epochs - schedule.final and self._clearly_helps():
                self._final_epochs(place, len(held_out))
                return
            if (loss := self._epoch(place, rows, held_out)) is not None:
                self._judge(loss)
            if schedule.automatic and not schedule.decays and self._did_harm():
                self._back_off()

    def _clearly_helps(self) -> bool:
        """Whether training may go on unwatched. On wrong labels it gains little, and then harms."""
        start, best = self._record.start, self._record.best
        if start is None or best is None or self._did_harm():
            return False
        return _loss(best) < (1 - _CLEAR_GAIN) * _loss(start)

    def _final_epochs(self, first: int, held_out: int) -> None:
        """End on all samples, now that the held-out ones have shown that training helps."""
        record, rows, validated = self._record, self._task.rows, len(self._record.epochs)
        self._average = {}
        for place in range(first, self._schedule.epochs):
            if self._info.stopped or (loss := self._epoch(place, rows, rows[:0])) is None:
                return
            record.epochs.append(Epoch(len(record.epochs), loss))
            self._send("on_epoch_end", record.epochs[-1])
        weights = self._with_scaled_head(self._weights, self._head_scale)
        if record.start and self._validate(self._validation, weights)[0] <= _loss(record.start):
            self._best, self._is_saved = weights, False
            record.final_epochs = len(record.epochs) - validated
            self._task.note(
                f"From epoch {validated + 1} on, the {held_out:,} held-out samples were trained on "
                "too, so the last weights were not validated. Score them on new data with "
                "`graphtap evaluate`."
            )

    def _epoch(self, place: int, rows: Array, held_out: Array) -> float | None:
        """Train the schedule's epoch `place`, and give its loss. A callback may stop it first."""
        task, schedule, epoch = self._task, self._schedule, len(self._record.epochs)
        self._send("on_epoch_start", Epoch(epoch))
        if self._info.stopped:
            return None
        order = (
            task.stratified_order(rows, self._rng)
            if schedule.decays
            else self._rng.permutation(rows)
        )
        groups, total, count = task.groups(order), 0.0, 0.0
        steps, last = len(groups), epoch - place + schedule.epochs
        for index, samples in enumerate(task.epoch(groups, held_out, not epoch, self._rng)):
            done = (place + min(index, steps - 1) / steps) / schedule.epochs
            batch_loss = self._step(samples, done)
            total, count = total + batch_loss.loss * batch_loss.count, count + batch_loss.count
            text = f"epoch {epoch + 1}/{last}, loss {total / max(count, 1):.4g}"
            task.report(text, done + 1 / (steps * schedule.epochs))
            self._send_batch(batch_loss, samples, index, "train", epoch)
            if self._info.stopped:
                break
        if not count:
            raise InputError("no sample to train on can be read. Check the data.")
        if not all(np.isfinite(weight).all() for weight in self._weights.values()):
            raise self._diverged("the weights became NaN or infinite")
        return total / count

    def _judge(self, train_loss: float) -> None:
        """Record the epoch that was just trained, and keep its weights if they are the best."""
        record, epoch = self._record, len(self._record.epochs)
        if self._validation:
            weights = self._calibrated(self._average)
            done = Epoch(epoch, train_loss, *self._validate(self._validation, weights, epoch))
            is_kept = self._is_best(done)
        else:
            weights, done = self._weights, Epoch(epoch, train_loss)
            is_kept = self._validate(self._watched, weights)[0] <= self._first_loss
        record.epochs.append(done)
        if is_kept:
            self._is_saved, self._best_head_scale = False, self._head_scale
            self._best, record.best = _copy(weights), done
        if not self._is_saved:
            self._save()
        self._send("on_epoch_end", done)

    def _step(self, samples: Samples, done: float) -> BatchLoss:
        batch_loss = self._loss_function.gradient(samples, self._weights)
        self._check(batch_loss, samples)
        self._steps += 1
        self._optimiser.factor = self._factor * self._schedule.factor(self._steps, done)
        with np.errstate(all="ignore"):
            self._optimiser.step(self._weights, batch_loss.sums, batch_loss.count)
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
        """The weights, with a new head scaled to the confidence that the validation set bears out.

        Otherwise the loss would rise while the accuracy still improves, and choose an early epoch.
        """
        if not self._adapted.can_calibrate:
            return weights
        batches = self._task.read(self._validation)
        self._head_scale = self._loss_function.best_scale(batches, weights)
        return self._with_scaled_head(weights, self._head_scale)

    def _with_scaled_head(self, weights: Arrays, scale: float) -> Arrays:
        return {n: scale * w if n in self._adapted.fresh else w for n, w in weights.items()}

    def _did_harm(self) -> bool:
        """Whether the last epoch's validation loss is clearly above the best one."""
        best, epochs = self._record.best, self._record.epochs
        if not self._validation or best is None or not epochs:
            return False
        return _loss(epochs[-1]) > 1.25 * _loss(best) + 0.05 * self._task.chance_loss

    def _back_off(self) -> None:
        """Go back to the best weights, with a lower rate."""
        if self._record.best is not self._record.start or not self._adapted.damped:
            self._weights = _copy(self._with_scaled_head(self._best, 1 / self._best_head_scale))
            self._average = _copy(self._weights)
        elif self._steps < _GRACE_STEPS:
            return
        else:
            self._start_over()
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
        if self._callbacks.listens_to("on_batch"):
            # Each sample's mean, where it has a label for each pixel or token.
            losses = batch_loss.losses * (len(samples) / max(batch_loss.count, 1))
            scores = {self._adapted.scores: batch_loss.scores}
            result = Result({}, batch_loss.grads, scores, loss=losses)
            given = samples.ids, samples.inputs, samples.labels
            self._send("on_batch", Batch(result, index, *given, phase=phase, epoch=epoch))
        self._info.batches_done += 1
        self._info.samples_done += len(samples)

    def _send(self, event: str, subject: object) -> None:
        self._info.stopped |= self._callbacks.send(event, subject)

    def _save(self) -> None:
        if self._out is not None:
            saving.save(self._adapted.with_weights(self._best), self._out)
        # Only now, since an interrupt may come in the middle of writing.
        self._is_saved = True


def _copy(weights: Arrays) -> Arrays:
    return {name: weight.copy() for name, weight in weights.items()}


def _loss(epoch: Epoch) -> float:
    return np.inf if epoch.validation_loss is None else epoch.validation_loss
