"""What a comparison finds, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphtap.support.display import Shown


@dataclass(frozen=True)
class Pair:
    """A `tensor` of B, made by `node` in `layer`, and its `reference` in A.

    Errors are the norm of a difference as a share of the norm of A's tensor. `total_error` is
    between the two runs. `local_error` is what this step adds when both sides get the same values;
    between two recordings it is None.
    """

    tensor: str
    reference: str
    node: str
    layer: str
    total_error: float
    local_error: float | None = None


@dataclass(frozen=True)
class Culprit:
    """A step of B that adds more error than rounding can, under the name of the node to blame.

    `effect` is its estimated share of the error in the outputs, and `cause` says what differs, as
    far as that can be seen. Its errors are those of `pair`, where the step ends.
    """

    node: str
    layer: str
    tensor: str
    op: str
    cause: str
    effect: float
    pair: Pair

    @property
    def total_error(self) -> float:
        return self.pair.total_error

    @property
    def local_error(self) -> float | None:
        return self.pair.local_error


@dataclass(repr=False)
class Diff(Shown):
    """The outcome of `gt.diff`. `a` and `b` are the names of the sides.

    `pairs` are in B's order of execution, and `culprits` worst first. `nodes_to_exclude` holds the
    nodes of A that B has quantised, those best left in float first.
    """

    a: str
    b: str
    match: bool = False
    verdict: str = ""
    culprits: list[Culprit] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    outputs: list[Pair] = field(default_factory=list)
    unpaired_a: list[str] = field(default_factory=list)
    unpaired_b: list[str] = field(default_factory=list)
    nodes_to_exclude: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"Diff({self.a!r}, {self.b!r}: {self.verdict})"

    def __bool__(self) -> bool:
        # `assert gt.diff(a, b)` would pass whatever the models do.
        raise TypeError("a Diff is neither true nor false. Test its `match`.")

    @property
    def output_error(self) -> float | None:
        """The largest total error of an output, or None if no outputs were paired."""
        return max((pair.total_error for pair in self.outputs), default=None)
