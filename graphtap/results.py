"""What a run gives: tensors by name, and the same tensors by layer."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from graphtap.errors import InputError, NotFoundError, listing, nearest
from graphtap.formats import result_file
from graphtap.graph.facts import Array
from graphtap.graph.layers.outline import Layer, TensorInfo, natural
from graphtap.graph.layers.selection import Aliases, Index, Patterns
from graphtap.support.display import Shown

V = TypeVar("V")
_SHOWN = 40


def brief(value: Any) -> str:
    """The type and shape of a value as text, such as `float32[2,3]`. A scalar shows its value."""
    if isinstance(value, np.ndarray | np.generic):
        dtype = "string" if value.dtype == object else value.dtype
        if not value.ndim:
            item = value.item()
            return f"{dtype}[] = {f'{item!r:.60}' if isinstance(item, str | bytes) else str(value)}"
        return f"{dtype}[{','.join(map(str, value.shape))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(brief, value))})"
    if isinstance(value, list | dict):
        return f"{type(value).__name__} of {len(value)}"
    return repr(value)


def _lines(
    title: str, keys: Sequence[str], get: Callable[[str], Any], caches: Container[str] = ()
) -> str:
    own = [key for key in keys if key not in caches]
    rows = [f"  {key!r}: {brief(get(key))}" for key in own[:_SHOWN]]
    rest = [f"  and {len(own) - _SHOWN} more"] if len(own) > _SHOWN else []
    rest += [f"  and {len(keys) - len(own)} caches"] if len(keys) > len(own) else []
    return "\n".join([f"{title} ({len(keys)})", *rows, *rest])


class Table(Mapping[str, V]):
    """A read-only mapping that answers a missing key with the nearest ones.

    `aliases` are further names for some keys, which read them and are not listed.
    """

    def __init__(
        self, items: Mapping[str, V], what: str, aliases: Mapping[str, str] | None = None
    ) -> None:
        self._items, self._what, self._aliases = items, what, aliases or {}

    def key(self, name: Any) -> Any:
        """The key that a name reads: the name itself, unless it is an alias."""
        return name if name in self._items else self._aliases.get(name, name)

    def __getitem__(self, name: str) -> V:
        if name not in self:
            raise NotFoundError(f"there is no {self._what} {name!r}. {nearest(str(name), self)}")
        return self._items[self.key(name)]

    def __contains__(self, name: object) -> bool:
        return self.key(name) in self._items

    def get(self, name: str, default: Any = None) -> Any:
        return self._items.get(self.key(name), default)

    def _ipython_key_completions_(self) -> list[str]:
        return list(dict.fromkeys([*self, *(name for name in self._aliases if name in self)]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"{len(self)} {self._what}s: {listing(map(repr, self), _SHOWN)}"


class Tensors(Table[Any], Shown):
    """A read-only mapping from tensor names to arrays, in forward order."""

    def __init__(
        self,
        items: Mapping[str, Any],
        index: Index | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(items, "computed tensor", aliases)
        self._index = replace(
            index or Index(()), keys=list(items), where=" in this result", hint=""
        )

    def __repr__(self) -> str:
        return _lines("Tensors", list(self), self.__getitem__)

    def match(self, pattern: Patterns) -> Tensors:
        """The tensors that a pattern selects, as for `select`."""
        found = {name: self[name] for name in self._index.find(pattern)}
        return Tensors(found, self._index, self._aliases)


class Collection(Shown):
    """Values by dotted path, in natural order. Indexing with a pattern gives a narrower one."""

    def __init__(
        self, getters: Mapping[str, Callable[[], Any]], aliases: Sequence[Aliases] = ()
    ) -> None:
        self.getters = {key: getters[key] for key in sorted(getters, key=natural)}
        self._aliases = aliases

    def __getitem__(self, pattern: Patterns) -> Collection:
        index = Index(list(self), self._aliases, what="path", where=" among what was selected")
        return Collection({key: self.getters[key] for key in index.find(pattern)}, self._aliases)

    def __contains__(self, key: object) -> bool:
        return key in self.getters

    def __iter__(self) -> Iterator[str]:
        return iter(self.getters)

    def __len__(self) -> int:
        return len(self.getters)

    def __repr__(self) -> str:
        return _lines("Collection", list(self), lambda key: self.getters[key]())

    def keys(self) -> list[str]:
        return list(self.getters)

    _ipython_key_completions_ = keys

    def len(self) -> int:
        return len(self)

    def get_dict(self) -> dict[str, Any]:
        return {key: get() for key, get in self.getters.items()}

    def get_list(self) -> list[Any]:
        return [get() for get in self.getters.values()]

    def get_value(self, key: Patterns | None = None) -> Any:
        """The value at `key`, which is a path or a pattern, or without a key the only value.

        It is an error if there are several.
        """
        if key is not None:
            exact = isinstance(key, str) and key in self
            return self.getters[str(key)]() if exact else self[key].get_value()
        if len(self) != 1:
            raise InputError(
                f"get_value needs one entry, and there are {len(self)}: {listing(self)}. "
                "Narrow the pattern, or use get_list or get_dict."
            )
        return self.get_list()[0]

    @property
    def deep(self) -> Collection:
        """The same, with a key such as `block.0/1` for each tensor of a tuple."""
        getters: dict[str, Callable[[], Any]] = {}
        parts: dict[str, list[str]] = {}
        for key, get in self.getters.items():
            if not isinstance(get, _Several):
                getters[key] = get
                continue
            own = {f"{key}/{i}": _Given(x) for i, x in enumerate(get()) if x is not None}
            getters.update(own)
            parts[key] = list(own)
        return Collection(getters, [parts, *self._aliases])

    def __call__(self) -> Collection:
        """Lets `deep` be written `deep()`, like its neighbours."""
        return self


@dataclass
class _Given:
    value: Any

    def __call__(self) -> Any:
        return self.value


class _Several(_Given):
    """The tuple of tensors of a layer that has several."""


@dataclass
class Context:
    """The layers, weights and settings that a result refers to. All runs of a tap share one."""

    layers: Mapping[str, Layer] = field(default_factory=dict)
    tensors: Mapping[str, TensorInfo] = field(default_factory=dict)
    parameters: Collection = field(default_factory=lambda: Collection({}))
    index: Index | None = None
    # The reduction that values and gradients went through.
    reduce: str | None = None
    # The model's files, which a result must not overwrite.
    files: Sequence[Path] = ()
    # Whether a saved result holds the weights, as that of a recording does.
    keeps_parameters: bool = False
    # Other names that layers answer to.
    fused: Aliases = field(default_factory=dict)
    # The layers and patterns that stand for one tensor in `values` and `grads`, with its name.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # The outputs that are a decoder's caches, which are printed as one line.
    caches: frozenset[str] = frozenset()


class Result(Shown):
    """The tensors of one run.

    `values`, `grads` and `outputs` hold them by name. The five probe views hold them by layer, as
    an array, or as a tuple with None for each tensor that was not selected. `notes` says what
    should be known in order to read them, and `loss` has each sample's, if there is one.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        grads: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
        *,
        notes: Sequence[str] = (),
        loss: Array | None = None,
        context: Context | None = None,
        sent_back: Mapping[tuple[str, str], Any] | None = None,
    ) -> None:
        self.context = context or Context()
        self.values = Tensors(values, self.context.index, self.context.aliases)
        self.grads = Tensors(grads or {}, self.context.index, self.context.aliases)
        self.outputs = Tensors(outputs or {}, self.context.index)
        self.notes = list(notes)
        self.loss = loss
        # What each layer sends back to each of its inputs, by layer path and tensor name.
        self.sent_back = sent_back or {}

    def __repr__(self) -> str:
        sections = {"values": self.values, "grads": self.grads, "outputs": self.outputs}
        folded = {"outputs": self.context.caches}
        shown = [
            _lines(title, list(items), items.get, folded.get(title, ()))
            for title, items in sections.items()
            if items
        ]
        return "\n".join(["Result", *shown, *self.notes])

    @property
    def parameters(self) -> Collection:
        """The weights of the selected layers, by paths such as `layer1.0.conv1.weight`."""
        return self.context.parameters

    @functools.cached_property
    def forward_input(self) -> Collection:
        return self._view(lambda layer: [self.values.get(name) for name in layer.inputs])

    @functools.cached_property
    def forward_output(self) -> Collection:
        return self._view(lambda layer: [self.values.get(name) for name in layer.outputs])

    @functools.cached_property
    def backward_input(self) -> Collection:
        """What each layer alone sends back. At a fork, that is a part of the tensor's gradient."""
        return self._view(lambda layer: [self.sent_back.get((layer.path, n)) for n in layer.inputs])

    @functools.cached_property
    def backward_output(self) -> Collection:
        return self._view(lambda layer: [self.grads.get(name) for name in layer.outputs])

    def _view(self, tensors: Callable[[Layer], list[Any]]) -> Collection:
        getters: dict[str, Callable[[], Any]] = {}
        for path, layer in self.context.layers.items():
            items = tensors(layer)
            if any(item is not None for item in items):
                getters[path] = _Given(items[0]) if len(items) == 1 else _Several(tuple(items))
        return Collection(getters, [self.context.fused])

    def selection(self) -> Result:
        """The same result with only what was selected: the values and their gradients."""
        outputs = {name: y for name, y in self.outputs.items() if y is self.values.get(name)}
        whole = {key: g for key, g in self.sent_back.items() if g is self.grads.get(key[1])}
        return Result(
            self.values,
            self.grads,
            outputs,
            notes=self.notes,
            context=self.context,
            sent_back=whole,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.npz` or `.safetensors` file that `gt.open` reads back."""
        stored = result_file.Stored(
            self.values,
            self.grads,
            self.outputs,
            self.notes,
            self.loss,
            self.context.reduce,
            self.context.layers,
            self.sent_back,
            self.parameters.get_dict() if self.context.keeps_parameters else {},
            self.context.aliases,
        )
        result_file.write(stored, Path(path), self.context.files)


def open_file(path: Path) -> Result:
    stored = result_file.read(path)
    ends = {path: layer.outputs for path, layer in stored.layers.items()}
    weights = {path: _Given(weight) for path, weight in stored.parameters.items()}
    return Result(
        stored.values,
        stored.grads,
        stored.outputs,
        notes=stored.notes,
        loss=stored.loss,
        context=Context(
            stored.layers,
            parameters=Collection(weights, [{p: k.parameters for p, k in stored.layers.items()}]),
            index=Index((), [ends]),
            reduce=stored.reduce,
            keeps_parameters=True,
            aliases=stored.aliases,
        ),
        sent_back=stored.sent_back,
    )
