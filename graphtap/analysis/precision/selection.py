"""Chooses what to leave wide: first whatever removes the most harm for the least compute."""

from __future__ import annotations

import heapq
import math
from dataclasses import dataclass

from graphtap.analysis.precision.strategy import NODE, Choice, Strategy

# Even what costs no compute has a price, so that nothing is left wide for no gain.
_LEAST_COST = 1e-5
# A model with a smaller share of its multiply-accumulates narrowed is of no use.
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class _Stage:
    move: Choice
    choice: Choice
    harm: float
    cost: float


class GreedyOrder:
    """The greedy order of a strategy's moves, worked out as far as it is asked for."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy, self._moves = strategy, strategy.moves()
        nothing: Choice = frozenset()
        self.stages = [_Stage(nothing, nothing, *strategy.harm_and_cost(nothing))]
        self._queue: list[tuple[float, int]] = []
        self._harm_when_ranked = math.inf

    def _after(self, index: int) -> tuple[float, _Stage]:
        """What a move gains for its cost, negated for the queue, and where it leads."""
        last, move = self.stages[-1], self._moves[index]
        stage = _Stage(move, last.choice | move, *self._strategy.harm_and_cost(last.choice | move))
        return (stage.harm - last.harm) / max(stage.cost - last.cost, _LEAST_COST), stage

    def _advance(self) -> bool:
        """Add the best move that leaves some product narrow, and return whether there is one."""
        last = self.stages[-1]
        # A move's gain mostly falls as others are made, so only the best is checked again. It can
        # rise too, so all are ranked anew now and then.
        for is_fresh in (last.harm < self._harm_when_ranked / 2, True):
            if is_fresh:
                open_moves = (i for i, move in enumerate(self._moves) if not move <= last.choice)
                self._queue = sorted((self._after(index)[0], index) for index in open_moves)
                self._harm_when_ranked = last.harm
            while self._queue:
                index = heapq.heappop(self._queue)[1]
                rate, stage = self._after(index)
                if rate >= 0:
                    continue
                if self._queue and rate > self._queue[0][0]:
                    heapq.heappush(self._queue, (rate, index))
                elif self._strategy.narrow_products(stage.choice):
                    self.stages.append(stage)
                    return True
        return False

    def for_harm(self, target: float) -> Choice:
        """The cheapest choice that was found within a target, or else the least harmful one."""
        while self.stages[-1].harm > target and self._advance():
            pass
        end = next((i for i, x in enumerate(self.stages) if x.harm <= target), None)
        if end is None:
            return self._fewest_narrow(target)
        choice = self.stages[end].choice
        # The last move may have removed so much that costly earlier ones are needless.
        alone = {item: self._strategy.harm_and_cost(choice - {item}) for item in choice}
        for item in sorted(choice, key=lambda item: (alone[item][1], item)):
            if self._strategy.harm_and_cost(choice - {item})[0] <= target:
                choice -= {item}
        return choice

    def _fewest_narrow(self, target: float) -> Choice:
        """Leave everything wide but the least harmful products: as many as fit, and at least one.

        The greedy order ends with the largest product narrow, which may be a harmful one.
        """
        strategy, last = self._strategy, self.stages[-1].choice
        products = [(NODE, name) for name in strategy.narrow_products(frozenset())]
        choice = last.union(products)
        harms = {item: strategy.harm_and_cost(choice - {item})[0] for item in products}
        products.sort(key=harms.__getitem__)
        large = (x for x in products if strategy.narrow_share(choice - {x}) >= _LEAST_SHARE)
        choice -= {next(large, products[0])}
        for item in products:
            if strategy.harm_and_cost(choice - {item})[0] <= target:
                choice -= {item}
        return choice

    def shares(self, choice: Choice) -> dict[tuple[str, str], float]:
        """For each item of a choice, the share of all harm that its move removed."""
        found, total = dict.fromkeys(choice, 0.0), self.stages[0].harm or math.inf
        for before, stage in zip(self.stages, self.stages[1:], strict=False):
            for item in (stage.choice - before.choice) & choice:
                found[item] = (before.harm - stage.harm) / total
        harm = self._strategy.harm_and_cost(choice)[0]
        for item in choice - self.stages[-1].choice:
            found[item] = (self._strategy.harm_and_cost(choice - {item})[0] - harm) / total
        return found
