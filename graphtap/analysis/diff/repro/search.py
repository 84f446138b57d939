"""Finds the fewest steps around a wrong one that fail when they are run alone.

One step is mostly enough. A fault of a fusion, or of a device's share of the graph, shows only
with the nodes that are fused, and with none of their results exposed. So a piece has one output.
"""

from __future__ import annotations

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.local_errors import noise
from graphtap.analysis.diff.local_errors.replay import Replay
from graphtap.analysis.diff.repro.piece import Piece
from graphtap.errors import ModelError

# The most steps after a wrong one that a piece takes in, and the most trials to make it smaller.
_MAX_AFTER, _MAX_SHRINKS = 8, 24
# A piece fails if it keeps this share of the error that was found, or has a large one.
_KEPT, _LARGE = 0.25, 0.05


@dataclass(frozen=True)
class Failure:
    """Steps that fail alone, by the tensors that they end at. The first is the piece's output."""

    steps: list[str]
    error: float


class PieceSearch:
    """Tries pieces of a replay's candidate. Each is written to `scratch`, and run from there."""

    def __init__(self, replay: Replay, scratch: Path, optimise: bool) -> None:
        self.replay, self._scratch, self._optimise = replay, scratch, optimise
        self._readers: dict[str, str] = {}
        for name in reversed(replay.steps):
            self._readers |= dict.fromkeys(replay.steps[name].candidate.sources, name)

    def piece(self, steps: list[str]) -> Piece:
        replay = self.replay
        nodes = {node for name in steps for node in replay.steps[name].candidate.nodes}
        return Piece.cut(replay.candidate, nodes, steps[0], replay.values | replay.fed)

    def smallest(self, start: str, error: float) -> Failure | None:
        """The smallest failing piece around the step `start`, whose error was `error`."""
        tried: set[tuple[str, ...]] = set()
        for steps in self._growing(start):
            if tuple(steps) not in tried:
                tried.add(tuple(steps))
                if found := self._failure(steps, error):
                    return self._shrunk(found, error)
        return None

    def _growing(self, start: str) -> Iterator[list[str]]:
        """Ever larger pieces: with steps before `start`, after it, and both."""
        ends = [start]
        while len(ends) <= _MAX_AFTER and ends[-1] in self._readers:
            ends.append(self._readers[ends[-1]])
        yield [start]
        for power in range(len(self.replay.steps).bit_length() + 1):
            reach = 2**power
            after = min(reach, len(ends) - 1)
            for end, depth in ((start, reach), (ends[after], after), (ends[after], after + reach)):
                yield self._before(end, depth)

    def _before(self, end: str, depth: int, among: list[str] | None = None) -> list[str]:
        """A step and those up to `depth` steps before it, the nearest first."""
        steps = self.replay.steps
        allowed, found, level = steps.keys() if among is None else set(among), {end: None}, [end]
        for _ in range(depth):
            sources = (source for name in level for source in steps[name].candidate.sources)
            level = [x for x in dict.fromkeys(sources) if x in allowed and x not in found]
            found |= dict.fromkeys(level)
        return list(found)

    def _shrunk(self, found: Failure, error: float) -> Failure:
        """Drop the steps that the failure does not need: many at a time at first, then singly."""
        trials, count = 0, max(len(found.steps) // 2, 1)
        needed: set[str] = set()
        while trials < _MAX_SHRINKS and (spare := [x for x in found.steps[1:] if x not in needed]):
            dropped = set(spare[-count:])
            kept = [name for name in found.steps if name not in dropped]
            trials += 1
            if smaller := self._failure(self._before(kept[0], len(kept), kept), error):
                found = smaller
            elif len(dropped) == 1:
                needed |= dropped
            else:
                count = len(dropped) // 2
        while trials < _MAX_SHRINKS and len(found.steps) > 1:
            # The piece may have grown further forwards than it had to.
            rest, trials = found.steps[1:], trials + 1
            if (smaller := self._failure(self._before(rest[0], len(rest), rest), error)) is None:
                break
            found = smaller
        return found

    def _failure(self, steps: list[str], error: float) -> Failure | None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        piece = self.piece(steps)
        piece.write(self._scratch, self.replay.expected(steps[0]))
        try:
            found = measure.error(*piece.run_written(self._scratch, self._optimise))
        except ModelError:
            return None
        rounding = math.hypot(*(noise.bound(self.replay.steps[name]) for name in steps))
        fails = found > max(min(_KEPT * error, _LARGE), min(rounding, 0.9 * error))
        return Failure(steps, found) if fails else None
