"""Each sample's share of a model's compiled loss, and what that loss says of the output."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from graphtap.formats.frameworks import containers
from graphtap.formats.frameworks.internals import internal_attribute
from graphtap.formats.frameworks.keras import get_mask, is_keras_tensor, set_mask
from graphtap.graph.facts import Array
from graphtap.graph.scores import ScoreKind
from graphtap.runs.batch import DeclaredScores

_REGRESSION = re.compile(r"mean_?(squared|absolute)|huber|log_?cosh|\bm(se|ae|ape|sle)\b", re.I)


def _compiled(model: Any) -> Any:
    return internal_attribute("keras", model, "_compile_loss") if model.compiled else None


def _terms(model: Any) -> Sequence[Any]:
    """The loss of each output, with its weight. They exist once the model has taken a step."""
    compiled = _compiled(model)
    return (compiled is not None and internal_attribute("keras", compiled, "_flat_losses")) or ()


class SampleLosses:
    """The compiled loss of each sample, with its weights, but without regularisation."""

    def __init__(self, model: Any) -> None:
        terms = [
            term._replace(loss=functools.partial(_unreduced, term.loss)) for term in _terms(model)
        ]
        self.exists = bool(terms)
        self._function = self._losses
        if terms:
            # A copy pairs outputs with labels as Keras does, and updates no metric.
            self._loss = object.__new__(type(compiled := _compiled(model)))
            vars(self._loss).update(
                vars(compiled), _flat_losses=terms, _metrics=[None] * len(terms)
            )
        if keras.config.backend() == "jax" and model.jit_compile:
            import jax

            self._function = jax.jit(self._losses)

    def __call__(self, labels: Any, outputs: Any, weights: Any, masks: Sequence[Any]) -> Array:
        # JAX would reorder a dict of outputs, so the masks get the same keys.
        remaining = iter(masks)
        masks = containers.replaced(outputs, _is_array, lambda _: [next(remaining)])
        return np.asarray(ops.convert_to_numpy(self._function(labels, outputs, weights, masks)))

    def _losses(self, labels: Any, outputs: Any, weights: Any, masks: Any) -> Any:
        def masked(output: Any, mask: list[Any]) -> Any:
            output = ops.convert_to_tensor(output)
            if mask[0] is not None:
                set_mask(output, mask[0])
            return output

        outputs = keras.tree.map_structure_up_to(outputs, masked, outputs, masks)
        return self._loss(labels, outputs, weights)


def _is_array(item: Any) -> bool:
    return isinstance(item, np.ndarray) or is_keras_tensor(item)


def _unreduced(loss: Any, labels: Any, outputs: Any, weights: Any) -> Any:
    """One output's loss for each sample: the mean over its positions that count, or their sum."""
    count, given = keras.tree.flatten(outputs)[0].shape[0], (labels, outputs)
    typed = keras.tree.map_structure(lambda x: ops.convert_to_tensor(x, loss.dtype), given)
    values = loss.call(*typed) if type(loss).__call__ is keras.Loss.__call__ else None
    if values is None or tuple(values.shape[:1]) != (count,):
        return _one_by_one(loss, count, (labels, outputs, weights))
    counted = ops.ones_like(values)
    for mask in (get_mask(outputs), get_mask(values)):
        counted = counted if mask is None else counted * _aligned(mask, values)
    terms = ops.where(counted > 0, values, 0)
    terms = terms if weights is None else terms * _aligned(weights, values)
    total, size = (ops.sum(ops.reshape(x, (count, -1)), axis=1) for x in (terms, counted))
    return total if loss.reduction == "sum" else ops.divide_no_nan(total, size)


def _aligned(factor: Any, values: Any) -> Any:
    """Weights or a mask, with the type and the rank of the losses."""
    shape = (*factor.shape, *[1] * len(values.shape))[: len(values.shape)]
    return ops.reshape(ops.cast(factor, values.dtype), shape)


def _one_by_one(loss: Any, count: int, arguments: Any) -> Any:
    """For a loss such as Dice, which is one number for a batch: that of each sample alone."""

    def taken(given: Any, index: Any) -> Any:
        return keras.tree.map_structure(lambda x: None if x is None else x[index], given)

    def alone(sample: Any) -> Any:
        return ops.mean(loss(*taken(sample, None)))

    if keras.config.backend() == "jax":
        return ops.vectorized_map(alone, arguments)
    return ops.stack([alone(taken(arguments, row)) for row in range(count)])


def declared_scores(model: Any, last_layer: Any, output: Array) -> DeclaredScores:
    """What the first output holds: by its layer and its loss, or else by its first values."""
    loss = next((term.loss for term in _terms(model)), None)
    name = getattr(getattr(loss, "fn", None), "__name__", type(loss).__name__)
    activation = getattr(getattr(last_layer, "activation", None), "__name__", None)
    first = keras.config.image_data_format() == "channels_first" and output.ndim > 3
    axis, is_regression = (0 if first else -1), bool(_REGRESSION.search(name))
    bounded = bool(((output >= 0) & (output <= 1)).all()) if output.dtype.kind in "fV" else False
    if activation not in ("sigmoid", "softmax") and (
        is_regression or not bounded or activation == "linear" or getattr(loss, "from_logits", 0)
    ):
        told = is_regression or "entropy" in name.lower()
        return DeclaredScores(ScoreKind.LOGITS, axis, is_regression if told else None)
    by_class = np.moveaxis(np.atleast_2d(output.astype(np.float32).T).T, 1 if first else -1, 0)
    sums_to_one = len(by_class) > 1 and np.allclose(by_class.sum(0), 1, atol=2e-2)
    is_softmax = activation == "softmax" or (sums_to_one and activation != "sigmoid")
    return DeclaredScores(
        ScoreKind.PROBABILITIES if is_softmax else ScoreKind.SIGMOIDS, axis, False
    )
