"""Sequences and optionals. The gradient of one has its structure, with zeros written out."""

from __future__ import annotations

from graphtap.autodiff.algebra import element, sequence_of, zeros_like
from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import DataType


def _position(op: Op, index: int, length: Tensor, default: Tensor) -> Tensor:
    """An input that counts in a sequence of `length`, as a scalar that is not negative."""
    given = op.optional(index)
    if given is None:
        return default
    position = given.cast(DataType.INT64).reshape([])
    return op.b.where(position < 0, position + length, position)


@rule(["Optional", "OptionalGetElement"])
def optional(op: Op, grad: Tensor) -> Tensor:
    """The walk wraps or unwraps a gradient to suit its value."""
    return grad


@rule("SequenceConstruct")
def sequence_construct(op: Op, grad: Tensor) -> list[Tensor]:
    return [element(grad, k) for k in range(len(op.inputs))]


@rule("SequenceAt")
def sequence_at(op: Op, grad: Tensor) -> Tensor:
    length = op.input.op("SequenceLength")
    position = _position(op, 1, length, length)
    return zeros_like(op.input).op("SequenceErase", position).op("SequenceInsert", grad, position)


@rule("SequenceInsert")
def sequence_insert(op: Op, grad: Tensor) -> list[Tensor]:
    # Reading only `grad` spares a loop that appends from restoring its sequence at each step.
    length = grad.op("SequenceLength") - 1
    position = _position(op, 2, length, length)
    return [grad.op("SequenceErase", position), element(grad, position)]


@rule("SequenceErase")
def sequence_erase(op: Op, grad: Tensor) -> Tensor:
    length = op.input.op("SequenceLength")
    position = _position(op, 1, length, length - 1)
    return grad.op("SequenceInsert", element(op.input, position).zeros_like(), position)


@rule("SplitToSequence")
def split_to_sequence(op: Op, grad: Tensor) -> Tensor:
    dropped = op.optional(1) is None and not op.attr("keepdims", 1)
    return grad.op("ConcatFromSequence", axis=op.attr("axis", 0), new_axis=dropped)


@rule("ConcatFromSequence")
def concat_from_sequence(op: Op, grad: Tensor) -> Tensor:
    axis, parts = op.attr("axis"), op.input
    if op.attr("new_axis", 0):
        return sequence_of(
            grad.shape.op("Gather", axis), grad.dtype, lambda i: grad.op("Gather", i, axis=axis)
        )

    def cut(i: Tensor, start: Tensor, so_far: Tensor) -> list[Tensor]:
        end = start + element(parts, i).shape.op("Gather", axis)
        return [end, so_far.op("SequenceInsert", grad.slice(start, end, axis))]

    empty = op.b.op("SequenceEmpty", dtype=grad.dtype)
    return op.b.loop(parts.op("SequenceLength"), [op.b.const(0), empty], cut)[1]
