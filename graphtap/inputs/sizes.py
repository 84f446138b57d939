"""Sizes for a model's dynamic dimensions, when no input gives them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.shapes import solver
from graphtap.graph.shapes.dims import Sym
from graphtap.inputs import caches
from graphtap.inputs.size_constraints import constraints_of, equal_sizes

# Where a fixed size holds for a range of inputs, as after a strided convolution, these are meant.
_USUAL = (224, 256, 384, 512, 299, 227, 112, 128, 96, 64, 32, 28, 3000, 16000)
_IMAGE_SIDES = (256, 288, 64, 512, 640, 1024, 1)
_LENGTH = 16
_LENGTHS = (512, 576, 1, 64, 256, 1024, 3000, 16000)


def dynamic_dims(source: Source) -> dict[str, tuple[ir.Value, int]]:
    """Each dynamic dimension by name, with an input and the axis where it has it."""
    found: dict[str, tuple[ir.Value, int]] = {}
    for value in source.standard.graph.inputs:
        for axis, dim in enumerate(facts.shape_of(value) or ()):
            if isinstance(dim, Sym):
                found.setdefault(str(dim), (value, axis))
    return found


def batch_dims(source: Source) -> list[str]:
    """The names of the dynamic dimensions that count samples."""
    dynamic = dynamic_dims(source).items()
    return [name for name, (value, axis) in dynamic if source.axes.batch(value) == axis]


def chosen_sizes(source: Source, given: Mapping[str, int]) -> dict[str, int]:
    """The sizes that the user gave, under the model's names. `batch` stands for any batch size."""
    known, sizes = dynamic_dims(source), {}
    for name, size in given.items():
        names = [name] if name in known else batch_dims(source) if name == "batch" else []
        if not names:
            has = f"It has: {listing(known, 12)}." if known else "All its sizes are fixed."
            raise InputError(f"{source.name} has no dynamic dimension {name!r}. {has}")
        sizes.update(dict.fromkeys(names, size))
    return sizes


def required_sizes(source: Source, known: Mapping[str, int]) -> dict[str, int]:
    """`known`, and the sizes that the weights leave no choice about."""
    return _required(source, {**dict.fromkeys(batch_dims(source), 1), **source.sizes, **known})


def _required(source: Source, known: Mapping[str, int]) -> dict[str, int]:
    pairs = (pair for node in source.standard.graph for pair in equal_sizes(node))
    constraints = dict.fromkeys(solver.Constraint("equal", a, b) for a, b in pairs if a != b)
    return solver.required(constraints, known, dynamic_dims(source).keys(), _USUAL)


def candidate_sizes(source: Source, given: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Sizes for every dynamic dimension, the likeliest first."""
    tried = []
    for sizes in _candidates(source, given):
        if sizes not in tried:
            tried.append(sizes)
            yield sizes


def _candidates(source: Source, given: Mapping[str, int]) -> Iterator[dict[str, int]]:
    fixed = required_sizes(source, given)
    yield from _around(source, fixed)
    # A leading axis that looks like the batch may be time: all of them, or one.
    leading = [name for name in batch_dims(source) if name not in {**source.sizes, **given}]
    for times in dict.fromkeys([tuple(leading), *zip(leading)] if leading else []):
        batches = {name: 1 for name in leading if name not in times}
        yield from _around(source, _required(source, {**batches, **source.sizes, **given}), times)
    # Last, since it is slow where nothing fits: a size that no list of likely ones holds.
    nodes = source.standard.graph
    constraints = list(dict.fromkeys(c for node in nodes for c in constraints_of(node)))
    search = solver.Search(constraints, next(_around(source, fixed)), frozenset(leading))
    found = search.run({**source.sizes, **given})
    yield {name: found[name] for name in search.usual}


def _around(
    source: Source, fixed: Mapping[str, int], times: Sequence[str] = ()
) -> Iterator[dict[str, int]]:
    """The usual sizes for all that is not `fixed`, then other common ones. `times` are lengths."""
    dynamic = dynamic_dims(source)
    usual = {name: _usual(name, *where) for name, where in dynamic.items() if name not in fixed}
    usual |= {name: 0 for name in _cache_lengths(source) if name in usual}
    usual |= {name: _LENGTH for name in times if name in usual}
    free = [name for name, size in usual.items() if size > 1 and not _terms(name, dynamic)]
    images = any(len(facts.shape_of(dynamic[name][0]) or ()) > 3 for name in free)
    for size in (None, *(_IMAGE_SIDES if images and not times else _LENGTHS)):
        changed = [name for name in free if not times or name in times]
        sizes = {**fixed, **usual, **(dict.fromkeys(changed, size) if size else {})}
        for name in usual:
            # Exporters name the length of a mask `past_sequence_length + sequence_length`.
            if terms := _terms(name, dynamic):
                sizes[name] = sum(sizes.get(t) or (int(t) if t.isdecimal() else 0) for t in terms)
                if terms[-1] == "1" and "sequence_length" in sizes:
                    sizes[name] += sizes["sequence_length"] - 1
        yield sizes


def _cache_lengths(source: Source) -> Iterator[str]:
    """The dimensions that count the tokens in a decoder's caches, whatever their names."""
    for name in (
        name for name in caches.cache_inputs(source) if not caches.is_cross_attention(name)
    ):
        shape = facts.shape_of(source.values[name]) or ()
        if len(shape) == 4 and [a for a in (1, 2, 3) if isinstance(shape[a], Sym)] == [2]:
            yield str(shape[2])


def _terms(name: str, known: Mapping[str, object]) -> list[str]:
    """The summands of a dimension that is named like a sum of others, or else nothing."""
    terms = [term.strip() for term in name.split("+")]
    return terms if len(terms) > 1 and all(t in known or t.isdecimal() for t in terms) else []


def _usual(name: str, value: ir.Value, axis: int) -> int:
    """A likely size for a dynamic dimension, from its name and its input."""
    shape = facts.shape_of(value) or ()
    words = f"{name} {value.name}".lower()
    if "past" in name.lower():
        return 0
    if len(shape) == 3 and isinstance(shape[0], int) and re.search(r"state|\b[hc]\d?\b", words):
        # A recurrent state is layers × samples × width.
        return 1
    if "channel" in name.lower():
        return 3
    if not facts.is_float(value) and value.dtype != ir.DataType.UINT8:
        return _LENGTH
    if len(shape) == 4 and "past" not in words:
        others = shape[:axis] + shape[axis + 1 :]
        return 3 if axis == 1 and 3 not in others and 1 not in others[1:] else 224
    if len(shape) <= 2 and re.search("audio|wav|sample|speech|signal|input_values", words):
        return 16000
    return _LENGTH
