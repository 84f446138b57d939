"""What the `select` argument of a tap stands for: tensors of the model, and named results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from graphtap.compiler.expressions.expression import Arithmetic, Expression
from graphtap.compiler.expressions.extension import Expressions
from graphtap.compiler.names import ModelNames, as_pattern, is_symbol
from graphtap.compiler.selectors import MissingSelector
from graphtap.errors import GraphtapError, InputError, listing
from graphtap.graph.layers.outline import Layer, TensorInfo
from graphtap.graph.layers.selection import wildcard
from graphtap.graph.names import Namer, public_name
from graphtap.graph.topology import name_of


class Selection:
    """The tensors that patterns select, and those that a dict or a formula names.

    It adds the selected expressions to `expressions`.
    """

    def __init__(self, names: ModelNames, expressions: Expressions, select: Any) -> None:
        self._names, self._expressions, outline = names, expressions, names.outline
        self._patterns: list[str] = []
        # The tensor behind each result that has a name of its own.
        self.named: dict[str, str] = {}
        self._given: dict[str, Any] = {}
        self._selector_aliases: dict[str, str] = {}
        for name, item in () if select is None else self._items(select):
            if name is None:
                if not isinstance(item, str):
                    raise InputError(
                        f"a pattern is text, or a list of texts, not {item!r:.80}. Layers, tensors "
                        "and expressions can be selected too."
                    )
                if tensors := names.selectors(item):
                    for tensor in tensors:
                        self._add(tensor, tensor)
                    self._selector_aliases |= {item: tensors[0]} if len(tensors) == 1 else {}
                else:
                    self._patterns.append(str(item))
            else:
                self._add(name, item)
        # An initializer is no node's output, so only its exact name selects it.
        exact = {pattern for pattern in self._patterns if pattern in outline.values}
        found = exact.union(names.index.find([p for p in self._patterns if p not in exact]))
        found = set(outline.tensors) if select is None else found
        # The model's values that the patterns select, in forward order.
        self.values = [v for name, own in outline.values.items() if name in found for v in own]
        taken = {public_name(value): name_of(value) for value in self.values}
        if twice := [n for n, tensor in self.named.items() if taken.get(n, tensor) != tensor]:
            raise InputError(
                f"{listing(map(repr, twice))} names a result and a selected tensor. "
                "Give the result another name."
            )
        # The tensors that were asked for by name.
        self.exact = exact | set(self.named.values())
        self.tensors = tuple(dict.fromkeys([*map(name_of, self.values), *self.named.values()]))
        # The same selection in a form that can be pickled and read again.
        self.plain_data = None if select is None else [*self._patterns, self._given]
        self._exact_patterns = {"*"} if select is None else set(self._patterns)
        self._wildcards = [wildcard(p) for p in self._exact_patterns if "*" in p or "?" in p]

    def aliases(self) -> dict[str, str]:
        """Each pattern that selected one tensor, with that tensor's name in a result."""
        outline, index = self._names.outline, self._names.index
        # A layer's own path needs no search.
        inexact = (p for p in self._patterns if p not in outline.values and p not in outline.layers)
        found = {pattern: index.find(pattern) for pattern in inexact}
        single = {p: names[0] for p, names in found.items() if len(names) == 1}
        return single | {p: name for p, name in self._selector_aliases.items() if p != name}

    def chose(self, path: str) -> bool:
        """Whether the selection names a layer, and not just a tensor that leaves it."""
        return path in self._exact_patterns or any(matches(path) for matches in self._wildcards)

    def _items(self, select: Any) -> Iterator[tuple[str | None, Any]]:
        """Each thing that is selected, with the name of its result or None for a pattern."""
        pattern = self._names.pattern(select)
        if isinstance(pattern, Arithmetic):
            yield self._formula_name(pattern), pattern
        elif is_symbol(pattern):
            # A symbol's internals include labels, which the model does not demand.
            unused = {name for name in pattern.list_inputs() if name not in self._names}
            outputs = pattern.list_outputs()
            yield from ((None, name) for name in [n for n in outputs if n not in unused] or outputs)
        elif isinstance(select, Mapping):
            for key, item in select.items():
                yield (key, item) if self._is_named(key, item) else (None, key)
        elif isinstance(pattern, Iterable) and not isinstance(pattern, str | bytes):
            yield from (each for item in pattern for each in self._items(item))
        else:
            yield None, pattern

    def _formula_name(self, given: Arithmetic) -> str:
        """An expression's formula, numbered if another one prints alike."""
        same = (
            n
            for n, x in self._given.items()
            if isinstance(x, Expression) and x.tree.key == given.tree.key
        )
        return next(same, None) or Namer(self.named)(repr(given.tree))

    def _is_named(self, key: Any, item: Any) -> bool:
        """Whether a mapping's key names a result. The keys of any other mapping are patterns."""
        if isinstance(item, Layer | TensorInfo) or is_symbol(item):
            return bool(as_pattern(item) != key)
        if not isinstance(item, str) or isinstance(item, Arithmetic) or key not in self._names:
            return isinstance(item, Arithmetic | str)
        try:
            self._names.resolve(item, "a result")
        except MissingSelector:
            raise
        except GraphtapError:
            if item.isidentifier():
                return False
        return True

    def _add(self, name: Any, item: Any) -> None:
        if not isinstance(name, str) or not name:
            raise InputError(f"a result's name is text, not {name!r:.60}.")
        found = self._names.computed(item, f"the result {name!r}")
        tensor = found if isinstance(found, str) else self._expressions.add(found, name)
        if self.named.setdefault(name, tensor) != tensor:
            raise InputError(f"two results are called {name!r}.")
        self._given[name] = found if isinstance(found, str) else Expression(found)
