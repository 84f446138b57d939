"""The Keras callback that `gt.callbacks.keras` gives."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from graphtap.datasets.dataset import dataset
from graphtap.errors import InputError, listing
from graphtap.formats.frameworks.keras import Keras
from graphtap.graph.layers.selection import Index, Patterns, as_patterns
from graphtap.runs.batch import Callbacks, RunInfo
from graphtap.runs.keras_fit import ids as sample_ids
from graphtap.runs.keras_fit import sources, steps
from graphtap.runs.keras_fit.batches import KerasBatches
from graphtap.runs.keras_fit.ids import PHASES
from graphtap.runs.keras_fit.sources import KerasData
from graphtap.runs.outputs import check_outputs

# The step that Keras runs in each phase, and the flag that ends its loop.
_KINDS = {"train": "train", "validation": "test", "test": "test", "predict": "predict"}
_STOPS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


@dataclass(frozen=True)
class KerasEpoch:
    """What `on_epoch_end` is given. `logs` has all of Keras's metrics."""

    epoch: int
    train_loss: float | None
    validation_loss: float | None
    logs: Mapping[str, Any]


class _NextExecution:
    """Takes the place of the model's compiled function for one call, and then gives it back.

    So whatever ends a run, the model is as it was. All of a run's callbacks share one.
    """

    def __init__(self, model: Any, kind: str) -> None:
        self._model, self._kind, self._name = model, kind, f"{kind}_function"
        self._original = getattr(model, self._name)
        self._layers: dict[str, Any] = {}
        self.steps: list[steps.KerasStep] = []

    def watch(self, layers: Mapping[str, Any]) -> None:
        self._layers.update(layers)
        model = self._model
        self.function = steps.capturing_function(model, self._kind, self._original, self._layers)
        vars(model)[self._name] = self

    def __call__(self, *arguments: Any) -> Any:
        vars(self._model)[self._name] = self._original
        result, self.steps = self.function(*arguments)
        return result


@dataclass(eq=False)
class _Run:
    """One call of `fit`, `evaluate` or `predict`, with the phases and layers that are watched."""

    batches: Mapping[str, KerasBatches]
    layers: Mapping[str, Any]
    info: RunInfo
    epoch: int | None = None


class BatchCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Calls graphtap's callbacks with each batch that Keras runs."""

    def __init__(
        self, callbacks: Sequence[Any], ids: Any, select: Patterns | None, phases: Patterns | None
    ) -> None:
        super().__init__()
        lone = len(callbacks) == 1 and isinstance(callbacks[0], list | tuple)
        self._callbacks = Callbacks(callbacks[0] if lone else callbacks)
        self._ids = sample_ids.checked(ids)
        self._select = [] if select is None else as_patterns(select)
        self._phases = PHASES if phases is None else as_patterns(phases)
        if unknown := [repr(phase) for phase in self._phases if phase not in PHASES]:
            raise InputError(f"there is no phase {listing(unknown)}. There are: {listing(PHASES)}.")
        # By the kind of step. A callback of the user's may call `predict` in the middle of `fit`.
        self._runs: dict[str, tuple[_Run, str]] = {}
        self._pending: _NextExecution | None = None

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        # On JAX, reading `self.model` would copy the weights back to it at every step.
        self._network = self.model

    def _start(self, data: Mapping[str, KerasData | None], is_split: bool = False) -> _Run:
        model, info = self._network, RunInfo(dataset(iter(())))
        steps.check_supported(model)
        check_outputs(self._callbacks.files, [], pictures=self._callbacks.picture_folders)
        present = {phase: own for phase, own in data.items() if own is not None}
        wanted = {phase: own for phase, own in present.items() if phase in self._phases}
        ids = (
            sample_ids.by_phase(self._ids, present if is_split else wanted, is_split)
            if wanted
            else {}
        )
        layers = self._selected()
        batches = {
            phase: KerasBatches(
                model, phase, sample_ids.SampleIds(ids[phase], own, phase), layers, info
            )
            for phase, own in wanted.items()
        }
        run = _Run(batches, layers, info)
        if batches:
            self._send(run, "on_start", info)
        return run

    def _selected(self) -> dict[str, Any]:
        if not self._select:
            return {}
        layers = Keras(self._network).called_layers()
        by_class: dict[str, list[str]] = {}
        for path, layer in layers.items():
            by_class.setdefault(type(layer).__name__, []).append(path)
        index = Index(list(layers), (), by_class, "layer", f" in {self._network.name}")
        return {path: layers[path] for path in index.find(self._select)}

    def _send(self, run: _Run, event: str, subject: Any) -> None:
        if run.batches:
            run.info.stopped |= self._callbacks.send(event, subject)
        if run.info.stopped:
            for kind in (kind for kind, (own, _) in self._runs.items() if own is run):
                setattr(self._network, _STOPS[kind], True)

    def _begin_pass(self, run: _Run, phase: str) -> None:
        self._runs[_KINDS[phase]] = run, phase
        if phase in run.batches:
            run.batches[phase].start_pass()

    def _end(self, kind: str) -> None:
        run, phase = self._runs.pop(kind)
        if phase != "validation" and run.batches:
            self._callbacks.send("on_end", run.info)

    def _before_execution(self, kind: str) -> None:
        run, phase = self._runs[kind]
        self._pending = None
        if phase in run.batches and not run.info.stopped:
            function = getattr(self._network, f"{kind}_function")
            shared = isinstance(function, _NextExecution)
            self._pending = function if shared else _NextExecution(self._network, kind)
            self._pending.watch(run.layers)

    def _after_execution(self, kind: str) -> None:
        (run, phase), done, self._pending = self._runs[kind], self._pending, None
        try:
            if done is not None:
                self._send_batches(run, phase, done)
        except BaseException:
            # On JAX the model has no weights during a loop, and `evaluate` would leave it so.
            # Reading this property puts them back.
            self._network = self.model
            raise
        if run.info.stopped:
            setattr(self._network, _STOPS[kind], True)

    def _send_batches(self, run: _Run, phase: str, done: _NextExecution) -> None:
        for step in itertools.takewhile(lambda _: not run.info.stopped, done.steps):
            batch = run.batches[phase].batch(step, done.function, run.epoch)
            self._send(run, "on_batch", batch)
            run.info.batches_done += 1
            run.info.samples_done += len(batch.ids)

    def _loop(self) -> Mapping[str, Any]:
        loop = sources.running_loop(self._network)
        # Keras calls a callback that is not in a flat list from other threads, and out of order.
        vars(loop["callbacks"]).update(_async_train=False, _async_test=False, _async_predict=False)
        return loop

    def on_train_begin(self, logs: Any = None) -> None:
        loop = self._loop()
        data = {"train": sources.data_of_loop(loop), "validation": sources.validation_data_of(loop)}
        self._runs.clear()
        self._begin_pass(self._start(data, bool(loop.get("validation_split"))), "train")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        run, _ = self._runs["train"]
        run.epoch = epoch
        self._begin_pass(run, "train")
        self._send(run, "on_epoch_start", epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs = dict(logs or {})
        done = KerasEpoch(epoch, logs.get("loss"), logs.get("val_loss"), logs)
        self._send(self._runs["train"][0], "on_epoch_end", done)

    def on_test_begin(self, logs: Any = None) -> None:
        loop = self._loop()
        if loop.get("use_cached_eval_dataset"):
            self._begin_pass(self._runs["train"][0], "validation")
        else:
            self._begin_pass(self._start({"test": sources.data_of_loop(loop)}), "test")

    def on_predict_begin(self, logs: Any = None) -> None:
        data = sources.data_of_loop(self._loop())
        self._begin_pass(self._start({"predict": data}), "predict")

    def on_train_end(self, logs: Any = None) -> None:
        self._end("train")

    def on_test_end(self, logs: Any = None) -> None:
        self._end("test")

    def on_predict_end(self, logs: Any = None) -> None:
        self._end("predict")

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._before_execution("train")

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._before_execution("test")

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._before_execution("predict")

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._after_execution("train")

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._after_execution("test")

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        self._after_execution("predict")
