"""What to expose, reduce, patch and differentiate, as plain data that refers to tensors by name."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, TypeAlias

# The keys of `graph.rewrites.reductions.REDUCTIONS`, for code that must not import ONNX.
REDUCTIONS = ("mean", "max", "first", "last", "norm", "stats")
# The last axis of what the `stats` reduction gives.
STATS = ("mean", "std", "min", "max", "zeros")
IGNORED_LABEL = -100
# `Plan.reduce` where `Plan.reductions` gives each tensor's own, and there, a user's function.
MIXED, FUNCTION = "mixed", "function"
# Before a tensor's name, these name the expression that replaces it and the one that reduces it.
PATCHED, REDUCED = "patched:", "reduced:"
# Before one of those names, this names the copy of the tensor that the expression reads.
ARGUMENT = "argument:"
# Before an expression's name, this is the origin of its nodes.
EXPRESSION = "expression:"


@dataclass(frozen=True)
class CrossEntropy:
    """Cross-entropy against `labels`, summed over samples, and over their pixels or tokens.

    `tensor` holds logits, or the result of a softmax; the default is the first output. Labels are
    class numbers, of which -100 is skipped, or probabilities in the shape of `tensor`.
    """

    tensor: Any = None
    class_axis: int | None = None


@dataclass(frozen=True)
class MeanSquaredError:
    """Each sample's mean squared difference from `labels`, summed over samples."""

    tensor: Any = None


@dataclass(frozen=True)
class TopClass:
    """Each sample's highest score, summed over samples."""

    tensor: Any = None
    class_axis: int | None = None


Index: TypeAlias = int | slice | EllipsisType | tuple[int, ...]


@dataclass(frozen=True)
class Sum:
    """The sum of `tensor[index]`. A tuple in the index lists positions on its axis."""

    tensor: str
    index: tuple[Index, ...] = ()

    def by_axis(self) -> dict[int, Index]:
        """The items of the index by axis. The axes after a `...` count from the end."""
        index = self.index
        split = index.index(...) if ... in index else len(index)
        after = enumerate(index[split + 1 :], split + 1 - len(index))
        return {**dict(enumerate(index[:split])), **dict(after)}


@dataclass(frozen=True)
class Cotangents:
    """The sum of each tensor times an array that comes with the call."""

    tensors: tuple[str, ...]


@dataclass(frozen=True)
class WeightedSum(Sum):
    """The sum of `tensor[index]`, times an array that comes with the call, as a cotangent does.

    It stands for an index into the samples of a fixed batch, which may span several runs.
    """


Objective: TypeAlias = CrossEntropy | MeanSquaredError | TopClass | Sum | Cotangents


@dataclass(frozen=True)
class Edge:
    """The part of a tensor's gradient that comes back through some of the nodes that read it."""

    tensor: str
    readers: frozenset[str]


@dataclass(frozen=True)
class ZeroChannels:
    """A patch that sets some channels of a tensor to zero, and leaves the rest."""

    channels: Sequence[int]


@dataclass(frozen=True)
class Patch:
    """A tensor whose value is replaced.

    `mode` says what comes with the call: the `whole` tensor, an array to `broadcast` to its shape,
    or the numbers of the `channels` to zero. An `expression` is in the graph already.
    """

    tensor: str
    mode: str = "whole"


@dataclass(frozen=True)
class Plan:
    """All that one tap computes. An engine compiles it, and a store's fingerprint hashes it."""

    values: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    objective: Objective | None = None
    grads: tuple[str, ...] = ()
    weight_grads: tuple[str, ...] = ()
    edges: tuple[Edge, ...] = ()
    reduce: str | None = None
    channel_axis: int | None = None
    patches: tuple[Patch, ...] = ()
    # Whether the labels of a cross-entropy are probabilities, not class numbers.
    soft_labels: bool = False
    # Whether input dimensions of one name have one size. Some models call them all `N`.
    trust_names: bool = True
    # For random operators that have none.
    seed: int | None = None
    # The results that have names of their own: each name, and its tensor among `values`.
    names: tuple[tuple[str, str], ...] = ()
    # If `reduce` is `MIXED`, the tensors that are reduced, each with its reduction.
    reductions: tuple[tuple[str, str], ...] = ()
    # Whether each of `weight_grads` has one row for each sample, on a new first axis.
    per_sample: bool = False

    def reduction_of(self, tensor: str) -> str | None:
        """The name of a selected tensor's reduction, or `FUNCTION`, or None."""
        return self._by_tensor.get(tensor) if self.reduce == MIXED else self.reduce

    @functools.cached_property
    def _by_tensor(self) -> dict[str, str]:
        return dict(self.reductions)
