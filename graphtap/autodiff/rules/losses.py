"""The standard's two classification losses."""

from __future__ import annotations

from graphtap.autodiff.helpers.numerics import masked, wide
from graphtap.autodiff.registry import Op, stand_in
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import DataType


@stand_in("SoftmaxCrossEntropyLoss")
def cross_entropy(op: Op) -> list[Tensor]:
    log_probs = wide(op.input).op("LogSoftmax", axis=1)
    return [_loss(op, log_probs), log_probs]


@stand_in("NegativeLogLikelihoodLoss")
def negative_log_likelihood(op: Op) -> list[Tensor]:
    return [_loss(op, wide(op.input))]


def _loss(op: Op, log_probs: Tensor) -> Tensor:
    labels, table = op[1].cast(DataType.INT64), op.optional(2)
    ignored = op.attr("ignore_index")
    counted = labels.equal(labels) if ignored is None else ~labels.equal(ignored)
    labels = masked(labels, counted)
    weights = counted.cast(log_probs.dtype)
    if table is not None:
        weights = masked(wide(table).op("Gather", labels), counted)
    picked = log_probs.op("GatherElements", labels.unsqueeze(1), axis=1).squeeze(1)
    losses = -masked(picked, counted) * weights
    match op.attr("reduction", "mean"):
        case "none":
            return losses
        case "sum":
            return losses.sum()
    return losses.sum() / weights.sum()
