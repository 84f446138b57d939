"""What a network demands of its inputs' sizes, and a search for sizes that meet the demands."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from graphtap.graph.shapes import dims
from graphtap.graph.shapes.dims import Dim

# Where a range of sizes fits, these are the likely ones.
_IMAGE_SIZES = (224, 112, 299, 227, 256, 128, 96, 64, 48, 32, 28, 24, 320, 384, 416, 512, 640)
_LARGEST = 2048
_SIDES = (*_IMAGE_SIZES, *sorted(range(1, _LARGEST + 1), key=lambda n: (n % 32 > 0, n % 8 > 0)))
_LARGEST_OBLONG = 256
_MOST_SAMPLES = 512


@dataclass(frozen=True)
class Demand:
    """`found` must equal `wanted`, be at least that, or broadcast with it."""

    relation: Literal["equal", "at least", "broadcast"]
    found: Dim
    wanted: Dim
    # Says which node demands it, with places for both sizes.
    complaint: str = field(default="", compare=False)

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
        return self.complaint.replace("<found>", str(found)).replace("<wanted>", str(wanted))


def bare(dim: Dim) -> str | None:
    """The name of a size that is one symbol and no formula."""
    return str(dim) if dims.symbols(dim) == {str(dim)} else None


def unmet(demands: Iterable[Demand], sizes: Mapping[str, int]) -> Demand | None:
    """The first demand that fails, of those that `sizes` decide."""
    return next((d for d in demands if d.symbols <= sizes.keys() and not d.holds(sizes)), None)


def completed(demands: Sequence[Demand], sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes`, and those that a demand gives outright."""
    found = dict(sizes)
    while True:
        count = len(found)
        for demand in demands:
            for one, other in itertools.permutations((demand.found, demand.wanted)):
                name = bare(one)
                if name and name not in found and dims.symbols(other) <= found.keys():
                    size = dims.evaluate(other, found)
                    if demand.relation == "equal" or (demand.relation == "broadcast" and size > 1):
                        found[name] = size
        if len(found) == count:
            return found


@dataclass
class Search:
    """Looks for the sizes that the caller left open."""

    demands: Sequence[Demand]
    # Every symbol, with the size to try first.
    usual: Mapping[str, int]
    # The symbols that count samples.
    batches: frozenset[str]

    def __post_init__(self) -> None:
        self._demands = list(self.demands)
        self._links = [d for d in self.demands if bare(d.found) or bare(d.wanted)]

    def run(self, given: Mapping[str, int]) -> dict[str, int]:
        """Sizes for all symbols: ones that fit if there are any, else the usual ones."""
        known = completed(self._links, given)
        free = [name for name in self.usual if name not in known]
        first = self._filled(known, self.usual)
        if unmet(self.demands, known) is not None:
            return first
        trials = (self._filled(known, {**self.usual, **trial}) for trial in self._trials(free))
        return next(filter(self._fits, itertools.chain([first], trials)), first)

    def _filled(self, known: Mapping[str, int], trial: Mapping[str, int]) -> dict[str, int]:
        sizes = dict(known)
        for name, size in trial.items():
            if name not in sizes:
                sizes = completed(self._links, {**sizes, name: size})
        return sizes

    def _fits(self, sizes: Mapping[str, int]) -> bool:
        failed = unmet(self._demands, sizes)
        if failed is not None and failed is not self._demands[0]:
            # What failed once is likely to fail again.
            self._demands.insert(0, self._demands.pop(self._demands.index(failed)))
        return failed is None

    def _alone(self, name: str) -> int:
        """A size that meets the demands which concern no other."""
        own = [demand for demand in self._demands if demand.symbols == {name}]
        return next((size for size in _SIDES if unmet(own, {name: size}) is None), self.usual[name])

    def _trials(self, free: Sequence[str]) -> Iterator[dict[str, int]]:
        demanded = {name for demand in self.demands for name in demand.symbols}
        batch = [name for name in free if name in self.batches and name in demanded]
        spatial = [name for name in free if name not in self.batches and name in demanded]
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


def twins(demands: Iterable[Demand], names: Iterable[str]) -> dict[str, str]:
    """For each symbol, the first one that it must equal."""
    first = {name: name for name in names}
    rank = {name: index for index, name in enumerate(first)}
    for demand in demands:
        a, b = bare(demand.found), bare(demand.wanted)
        if demand.relation == "equal" and a in first and b in first:
            kept, merged = sorted((first[a], first[b]), key=rank.__getitem__)
            first = {name: kept if head == merged else head for name, head in first.items()}
    return first


def is_free(group: Sequence[str], demands: Sequence[Demand], sizes: Mapping[str, int]) -> bool:
    """Whether the symbols of `group`, which are of one size, can grow together."""
    size = sizes[group[0]]
    affected = [demand for demand in demands if not demand.symbols.isdisjoint(group)]
    # Each of these is too far away to round to the same feature map.
    others = (size + 256, size * 257, size * 2 + 255)
    return any(unmet(affected, {**sizes, **dict.fromkeys(group, n)}) is None for n in others)
