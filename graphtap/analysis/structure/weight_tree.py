"""The arrays of a nested dict, such as Flax's variables or a `state_dict`, by dotted path."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.errors import InputError, listing
from graphtap.formats import frameworks
from graphtap.graph.facts import Array
from graphtap.graph.names import Namer
from graphtap.inputs import feeds
from graphtap.results import Collection

# Flax wraps an array in an object with one of these methods.
_UNWRAPPING = ("get_value", "unbox")
STATISTIC = re.compile(r"(running|moving)_(mean|var(iance)?)(_\d+)?$")
_STATISTIC_KEYS = frozenset({"batch_stats", "num_batches_tracked"})
_DEEPEST = 64


@dataclass(frozen=True)
class TreeWeight:
    """An array of any framework, or only its shape and type. `keys` lead to it."""

    keys: tuple[str, ...]
    array: Any
    # Whether its path or its wrapper says that it is a running statistic.
    is_statistic: bool = False

    @property
    def dtype(self) -> str:
        kind = self.array.dtype
        name = kind.__name__ if isinstance(kind, type) else getattr(kind, "name", kind)
        return str(name).rpartition(".")[2]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.array.shape))

    @property
    def bytes(self) -> int:
        kind = self.array.dtype
        size = getattr(kind, "itemsize", None) or getattr(kind, "size", None)
        return math.prod(self.shape) * (size if type(size) is int else np.dtype(kind).itemsize)

    @property
    def identity(self) -> Hashable:
        """What tied weights share. In a `state_dict` they are different objects."""
        dense = str(getattr(self.array, "layout", "")) == "torch.strided"
        address = self.array.data_ptr() if dense else 0
        return (address, self.shape, self.array.stride()) if address else id(self.array)

    def numpy(self) -> Array | None:
        """The values, or None if there are none, as after `jax.eval_shape`."""
        array = self.array
        if getattr(array, "is_meta", False) or type(array).__name__ == "ShapeDtypeStruct":
            return None
        if hasattr(array, "is_quantized"):
            array = array.dequantize() if array.is_quantized else array.to_dense()
            array = array.float() if array.element_size() < 4 else array
        elif type(array).__module__.startswith("mlx") and self.dtype == "bfloat16":
            array = array.astype(array.__array_namespace__().float32)
        return feeds.as_array(array, ".".join(self.keys))


def is_weight_tree(given: Any) -> bool:
    return isinstance(given, Mapping | Collection)


def weights_of(tree: Any) -> tuple[dict[str, TreeWeight], list[str]]:
    """The arrays by path, in the tree's order, and a note on what else it holds."""
    if frameworks.kind_of(tree) == "mlx":
        tree = tree.parameters()
    unique, weights, others = Namer(), {}, []
    for keys, leaf in _leaves(tree.get_dict() if isinstance(tree, Collection) else tree, ()):
        statistic = type(leaf).__name__ == "BatchStat" or not _STATISTIC_KEYS.isdisjoint(keys)
        statistic |= STATISTIC.search(keys[-1]) is not None
        for method in _UNWRAPPING:
            leaf = getattr(leaf, method)() if hasattr(type(leaf), method) else leaf
        if _is_array(leaf):
            weights[unique(".".join(keys))] = TreeWeight(keys, leaf, statistic)
        elif leaf is not None:
            others.append(".".join(keys))
    if not weights:
        raise InputError("this dict holds no arrays. Give a model, or its weights by name.")
    note = f"These are no arrays of numbers, and are left out: {listing(others)}."
    return weights, [note] if others else []


def _is_array(leaf: Any) -> bool:
    # A key for random numbers has a type such as `key<fry>`.
    return hasattr(leaf, "shape") and not str(getattr(leaf, "dtype", "key<")).startswith("key<")


def _leaves(item: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if len(keys) > _DEEPEST:
        raise InputError(f"the tree holds itself, at {'.'.join(keys[:4])}.")
    if isinstance(item, Mapping | list | tuple):
        names = item if isinstance(item, Mapping) else getattr(item, "_fields", range(len(item)))
        values = item.values() if isinstance(item, Mapping) else item
        for name, inner in zip(names, values, strict=True):
            # Flax flattens a tree to tuples of keys, and PyTorch to dotted paths.
            parts = map(str, name) if isinstance(name, tuple) else str(name).split(".")
            yield from _leaves(inner, (*keys, *parts))
    else:
        yield keys, item
