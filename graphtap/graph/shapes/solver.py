"""Finds sizes for a model's dynamic dimensions that meet the constraints of its nodes.

An ONNX graph's constraints are read from its inferred shapes, and an MXNet symbol's are collected
as it is lowered. `required` gives the sizes that leave no choice, and `Search` tries likely sizes
for the rest.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal

from graphtap.graph.shapes import dims
from graphtap.graph.shapes.dims import Dim

# Where a range of sizes fits, these are the likely ones.
_IMAGE_SIZES = (224, 112, 299, 227, 256, 128, 96, 64, 48, 32, 28, 24, 320, 384, 416, 512, 640)
_LARGEST = 2048
_LARGEST_SOLVED = 2**24
_SIDES = (*_IMAGE_SIZES, *sorted(range(1, _LARGEST + 1), key=lambda n: (n % 32 > 0, n % 8 > 0)))
_LARGEST_OBLONG = 256
_LARGEST_STRIDE = 64
_MOST_SAMPLES = 512
_CHANNELS = 3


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

    def solutions(self, names: Sequence[str], sizes: Mapping[str, int]) -> Iterator[int]:
        """Sizes for `names`, all alike, at which this holds. They may be far beyond the usual.

        Sizes grow with the inputs, so bisection finds where the two sides meet. A size that must
        divide by a number, as in a Reshape, has that number as a coefficient.
        """

        difference = self.found - self.wanted

        def at(size: int) -> dict[str, int]:
            return {**sizes, **dict.fromkeys(names, size)}

        sign = -1 if dims.evaluate(difference, at(1)) > 0 else 1
        meeting = bisect.bisect_left(
            range(_LARGEST_SOLVED), 0, 1, key=lambda n: sign * dims.evaluate(difference, at(n))
        )
        formulas = [dim for dim in (self.found, self.wanted) if isinstance(dim, dims.Sym)]
        factors = {abs(count) for formula in formulas for _, count in formula.terms}
        yield from (size for size in sorted(factors, reverse=True) if self.holds(at(size)))
        # Before a stride, a range of sizes gives one result.
        following = range(meeting, min(meeting + _LARGEST_STRIDE, _LARGEST_SOLVED))
        yield from itertools.takewhile(lambda size: self.holds(at(size)), following)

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
            solved = constraint.solutions(list(free), sizes)
            trials = (dict.fromkeys(free, n) for n in itertools.chain(fixed, likely, solved))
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
        constrained = {name for constraint in self.constraints for name in constraint.symbols}
        free = [name for name in free if name in constrained]
        linked = {symbol_name(dim) for link in self._links for dim in (link.found, link.wanted)}
        for trial in itertools.chain([{}], self._trials(free, first)):
            unfilled = {**self.usual, **trial, **known}
            # Filling is slow, and the constraint that failed last rules out most trials without it.
            recent = [c for c in self._constraints[:1] if c.symbols.isdisjoint(linked)]
            if first_unmet(recent, unfilled) is None:
                sizes = self._filled(known, {**self.usual, **trial})
                if self._fits(sizes):
                    return sizes
        return first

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

    def _solve(
        self, names: Sequence[str], constraints: Sequence[Constraint], sizes: Mapping[str, int]
    ) -> dict[str, int]:
        """One size for all of `names` that meets the constraints. Empty if none is found."""
        unmet = [constraint for constraint in constraints if not constraint.holds(sizes)]
        solved = {size for constraint in unmet for size in constraint.solutions(names, sizes)}
        is_channel = self.usual[names[0]] == _CHANNELS
        likely = range(1, _LARGEST + 1) if is_channel else _SIDES
        # Several divisors need their common multiple.
        for size in (*likely, *sorted(solved), math.lcm(*solved)):
            trial = dict.fromkeys(names, size)
            if first_unmet(itertools.chain(unmet, constraints), {**sizes, **trial}) is None:
                return trial
        return {}

    def _alone(self, names: Sequence[str], start: Mapping[str, int]) -> dict[str, int]:
        """A size for each of `names` that fails a constraint in which the others have no part."""
        found: dict[str, int] = {}
        for name in names:
            others = set(names) - {name}
            own = [c for c in self._decided(start) if name in c.symbols and not c.symbols & others]
            if first_unmet(own, start) is not None:
                found |= self._solve([name], own, start)
        return found

    def _decided(self, sizes: Mapping[str, int]) -> list[Constraint]:
        return [constraint for constraint in self.constraints if constraint.symbols <= sizes.keys()]

    def _trials(self, free: Sequence[str], start: Mapping[str, int]) -> Iterator[dict[str, int]]:
        """Changes to the usual sizes, the likeliest first. `start` has the unchanged ones."""
        batch = [name for name in free if name in self.batches]
        others = [name for name in free if name not in self.batches]
        # The channels are the least likely to be wrong.
        channels = [name for name in others if self.usual[name] == _CHANNELS]
        spatial = [name for name in others if name not in channels] or others
        if len(others) == 1:
            # A flat input that is reshaped holds one sample, and not some round multiple of it.
            unmet = [
                c for c in self._decided(start) if others[0] in c.symbols and not c.holds(start)
            ]
            exact = {size for constraint in unmet for size in constraint.solutions(others, start)}
            yield from ({others[0]: size} for size in sorted(exact))
        alone = self._alone(others, start)
        base = {name: size for name, size in alone.items() if name not in spatial}
        for size in _SIDES if spatial else ():
            yield base | dict.fromkeys(spatial, size)
        yield alone
        # One side may be fixed by itself, and the other by their product.
        unsolved = [name for name in spatial if name not in alone]
        for group in dict.fromkeys(tuple(group) for group in (unsolved, spatial) if group):
            yield alone | self._solve(group, self._decided(start), {**start, **alone})
        if channels and spatial != channels:
            # A Reshape that splits the channels has the sides in its constraint too.
            on_sides = [c for c in self._decided(start) if c.symbols.isdisjoint(channels)]
            sides = self._solve(spatial, on_sides, start)
            yield sides | self._solve(channels, self._decided(start), {**start, **sides})
        for count in range(2, _MOST_SAMPLES + 1) if batch else ():
            yield dict.fromkeys(batch, count)
            yield alone | dict.fromkeys(batch, count)
        for count in range(1, _LARGEST + 1) if channels else ():
            yield alone | dict.fromkeys(channels, count)
        if len(spatial) > 1:
            yield from self._oblongs(spatial, base, start)
        # A Reshape of an input with several axes may fix the channels and the sides at once.
        for count in (1, 2, 4) if channels and spatial != channels else ():
            fewer = alone | dict.fromkeys(channels, count)
            yield fewer | self._solve(spatial, self._decided(start), {**start, **fewer})

    def _oblongs(
        self, sides: Sequence[str], base: Mapping[str, int], start: Mapping[str, int]
    ) -> Iterator[dict[str, int]]:
        """Sizes that are wider than high: moderately so first, and then those nearest to square."""
        *heights, width = sides
        on_width = [c for c in self._decided(start) if width in c.symbols and c.relation == "equal"]
        # A fixed size says more than a divisor does.
        on_width.sort(key=lambda c: not (isinstance(c.found, int) or isinstance(c.wanted, int)))
        extreme = []
        for height in range(1, _LARGEST_OBLONG + 1):
            trial = {**base, **dict.fromkeys(heights, height), width: height + 1}
            unmet = first_unmet(on_width, {**start, **trial})
            for size in unmet.solutions([width], {**start, **trial}) if unmet else [height + 1]:
                if height < size <= min(4 * height, _LARGEST_OBLONG):
                    yield trial | {width: size}
                elif height < size:
                    extreme.append(trial | {width: size})
        yield from reversed(extreme)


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
