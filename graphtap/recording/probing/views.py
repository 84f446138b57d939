"""A probe's views, which find and order their keys as labml's `ValueCollection` does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from graphtap.errors import NotFoundError, nearest
from graphtap.graph.layers.selection import Patterns, as_patterns, wildcard
from graphtap.results import Collection


class ProbeCollection(Collection):
    """Lists `keys` among `getters`. A pattern that matches nothing gives an empty collection."""

    def __init__(
        self, getters: Mapping[str, Callable[[], Any]], keys: Sequence[str], is_deep: bool = False
    ) -> None:
        super().__init__({})
        self.getters = {key: getters[key] for key in sorted(keys, key=_order)}
        self._all, self._is_deep = getters, is_deep

    def __getitem__(self, pattern: Patterns) -> ProbeCollection:
        # In labml, a star at the start stands for one character or more.
        tests = [wildcard(f"?{p}" if p.startswith("*") else p) for p in as_patterns(pattern)]
        keys = [key for key in self if any(test(key) for test in tests)]
        return ProbeCollection(self._all, keys, self._is_deep)

    def get_value(self, key: Patterns | None = None) -> Any:
        """The value at `key`, even one that a pattern left out; or without a key the only value."""
        if isinstance(key, str) and key in self._all:
            return self._all[key]()
        if key is not None and not self[key]:
            raise NotFoundError(f"the probe has nothing at {key!r}. {nearest(str(key), self._all)}")
        return super().get_value(key)

    @property
    def deep(self) -> ProbeCollection:
        """The same, with a key such as `model/hidden_states.0` for each item of a container."""
        if self._is_deep:
            return self
        getters, keys = dict(self._all), []
        for key, get in self.getters.items():
            for path, item, is_leaf in _within(key, get(), "/"):
                getters[path] = functools.partial(lambda item: item, item)
                keys += [path] if is_leaf else []
        return ProbeCollection(getters, keys, is_deep=True)


def _within(key: str, value: Any, separator: str) -> Iterator[tuple[str, Any, bool]]:
    """The value and everything inside it, each with its key and whether it is a leaf."""
    nested = isinstance(value, tuple | list | dict)
    yield key, value, not nested
    if nested:
        for inner, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _within(f"{key}{separator}{inner}", item, ".")


def _order(key: str) -> str:
    """Alphabetical, except that a part which is a number sorts by its size."""
    return "/".join(
        ".".join(part.zfill(9) if part.isdecimal() else part for part in section.split("."))
        for section in key.split("/")
    )
