"""Finds sizes for a model's dynamic dimensions that meet the constraints of its nodes.

An ONNX graph's constraints are read from its inferred shapes, and an MXNet symbol's are collected
as it is lowered. `required` gives the sizes that leave no choice, and `Search` tries likely sizes
for the rest.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal

from graphtap.graph.shapes import dims
from graphtap.graph.shapes.dims import Dim

# Where a range of sizes fits, these are the likely ones.
_IMAGE_SIZES = (224, 112, 299, 227, 256, 128, 96, 64, 48, 32, 28, 24, 320, 384, 416, 512, 640)
_LARGEST = 2048
_LARGEST_REQUIRED = 20_000
_SIDES = (*_IMAGE_SIZES, *sorted(range(1, _LARGEST + 1), key=lambda n: (n % 32 > 0, n % 8 > 0)))
_LARGEST_OBLONG = 256
_MOST_SAMPLES = 512


@dataclass(frozen=True)
class Constraint:
    """A relation that a node needs between two sizes: equal, at least, or broadcastable."""

    relation: Literal["equal", "at least", "broadcast"]
    found: Dim
    wanted: Dim
    # Names the node that needs it, with `<found>` and `<wanted>` in place of the sizes.
    message: str = field(default="", compare=False)

    @functools.cached_property
    def symbols(self) -> frozenset[str]:
        return frozenset(dims.symbols(self.found) | dims.symbols(self.wanted))

    def holds(self, sizes: Mapping[str, int]) -> bool:
        found, wanted = dims.evaluate(self.found, sizes), dims.evaluate(self.wanted, sizes)
        if self.relation == "at least":
            return found >= wanted
        return found == wanted or (self.relation == "broadcast" and 1 in (found, wanted))

    def explain(self, sizes: Mapping[str, int]) -> str:
        found, wanted = dims.evaluate(self.found, sizes), dims.evaluate(self.wanted, sizes)
        return self.message.replace("<found>", str(found)).replace("<wanted>", str(wanted))


def symbol_name(dim: Dim) -> str | None:
    """The name of a size that is one symbol and no formula."""
    return str(dim) if dims.symbols(dim) == {str(dim)} else None


def first_unmet(constraints: Iterable[Constraint], sizes: Mapping[str, int]) -> Constraint | None:
    """The first constraint that fails, of those that `sizes` decide."""
    return next((d for d in constraints if d.symbols <= sizes.keys() and not d.holds(sizes)), None)


def propagated(constraints: Sequence[Constraint], sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes`, and every size that a constraint equates with known ones."""
    found = dict(sizes)
    while True:
        count = len(found)
        for constraint in constraints:
            for one, other in itertools.permutations((constraint.found, constraint.wanted)):
                name = symbol_name(one)
                if name and name not in found and dims.symbols(other) <= found.keys():
                    size = dims.evaluate(other, found)
                    if constraint.relation == "equal" or (
                        constraint.relation == "broadcast" and size > 1
                    ):
                        found[name] = size
        if len(found) == count:
            return found


def required(
    constraints: Iterable[Constraint],
    known: Mapping[str, int],
    names: Set[str],
    likely: Sequence[int],
) -> dict[str, int]:
    """`known`, and each of `names` that must make a formula equal a fixed size.

    The open symbols of one formula get one size, as the sides of a square image do. Where a range
    of sizes fits, as before a strided convolution, the first of `likely` in it is taken.
    """
    sizes = dict(known)
    for constraint in sorted(constraints, key=lambda constraint: len(constraint.symbols)):
        free = constraint.symbols - sizes.keys()
        fixed = [dim for dim in (constraint.found, constraint.wanted) if isinstance(dim, int)]
        if constraint.relation == "equal" and fixed and fixed[0] > 0 and free and free <= names:
            trials = (
                dict.fromkeys(free, n) for n in (*fixed, *likely, *range(1, _LARGEST_REQUIRED))
            )
            sizes |= next((trial for trial in trials if constraint.holds(sizes | trial)), {})
    return sizes


@dataclass
class Search:
    """A search for the sizes that the caller left open."""

    constraints: Sequence[Constraint]
    # Every symbol, with the size to try first.
    usual: Mapping[str, int]
    # The symbols that count samples.
    batches: frozenset[str]

    def __post_init__(self) -> None:
        self._constraints = list(self.constraints)
        self._links = [d for d in self.constraints if symbol_name(d.found) or symbol_name(d.wanted)]

    def run(self, given: Mapping[str, int]) -> dict[str, int]:
        """Sizes for all symbols: ones that fit if there are any, else the usual ones."""
        known = propagated(self._links, given)
        free = [name for name in self.usual if name not in known]
        first = self._filled(known, self.usual)
        if first_unmet(self.constraints, known) is not None:
            return first
        trials = (self._filled(known, {**self.usual, **trial}) for trial in self._trials(free))
        return next(filter(self._fits, itertools.chain([first], trials)), first)

    def _filled(self, known: Mapping[str, int], trial: Mapping[str, int]) -> dict[str, int]:
        sizes = dict(known)
        for name, size in trial.items():
            if name not in sizes:
                sizes = propagated(self._links, {**sizes, name: size})
        return sizes

    def _fits(self, sizes: Mapping[str, int]) -> bool:
        failed = first_unmet(self._constraints, sizes)
        if failed is not None and failed is not self._constraints[0]:
            # What failed once is likely to fail again.
            self._constraints.insert(0, self._constraints.pop(self._constraints.index(failed)))
        return failed is None

    def _alone(self, name: str) -> int:
        """A size that meets the constraints on this symbol alone."""
        own = [constraint for constraint in self._constraints if constraint.symbols == {name}]
        return next(
            (size for size in _SIDES if first_unmet(own, {name: size}) is None), self.usual[name]
        )

    def _trials(self, free: Sequence[str]) -> Iterator[dict[str, int]]:
        constrained = {name for constraint in self.constraints for name in constraint.symbols}
        batch = [name for name in free if name in self.batches and name in constrained]
        spatial = [name for name in free if name not in self.batches and name in constrained]
        # The channels are the least likely to be wrong.
        channels = [name for name in spatial if self.usual[name] == 3]
        spatial = [name for name in spatial if name not in channels] or spatial
        for size in _SIDES if spatial else ():
            yield dict.fromkeys(spatial, size)
        yield {name: self._alone(name) for name in spatial}
        for count in range(2, _MOST_SAMPLES + 1) if batch else ():
            yield dict.fromkeys(batch, count)
        for count in range(1, _LARGEST + 1) if channels else ():
            yield dict.fromkeys(channels, count)
        for height in range(1, _LARGEST_OBLONG + 1) if len(spatial) > 1 else ():
            for width in range(height + 1, min(4 * height, _LARGEST_OBLONG) + 1):
                yield dict.fromkeys(spatial[:-1], height) | {spatial[-1]: width}


def equal_symbols(constraints: Iterable[Constraint], names: Iterable[str]) -> dict[str, str]:
    """For each symbol, the first symbol that it must equal, which may be itself."""
    first = {name: name for name in names}
    rank = {name: index for index, name in enumerate(first)}
    for constraint in constraints:
        a, b = symbol_name(constraint.found), symbol_name(constraint.wanted)
        if constraint.relation == "equal" and a in first and b in first:
            kept, merged = sorted((first[a], first[b]), key=rank.__getitem__)
            first = {name: kept if head == merged else head for name, head in first.items()}
    return first


def is_free(
    group: Sequence[str], constraints: Sequence[Constraint], sizes: Mapping[str, int]
) -> bool:
    """Whether the symbols of `group`, which are of one size, can grow together."""
    size = sizes[group[0]]
    affected = [
        constraint for constraint in constraints if not constraint.symbols.isdisjoint(group)
    ]
    # Each of these is too far away to round to the same feature map.
    others = (size + 256, size * 257, size * 2 + 255)
    return any(first_unmet(affected, {**sizes, **dict.fromkeys(group, n)}) is None for n in others)
