"""Resolves the `patch` and `reduce` arguments of a tap, and calls the functions among them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from graphtap.compiler.expressions import calls
from graphtap.compiler.expressions.calls import CallNode
from graphtap.compiler.expressions.expression import Arithmetic, Expression, of_tensor
from graphtap.compiler.expressions.extension import Expressions
from graphtap.compiler.names import ModelNames, as_pattern
from graphtap.compiler.selecting import Selection
from graphtap.errors import GraphtapError, InputError, listing
from graphtap.graph import facts
from graphtap.graph.facts import DataType
from graphtap.graph.layers.selection import wildcard
from graphtap.graph.names import public_name
from graphtap.graph.topology import name_of
from graphtap.plan import FUNCTION, MIXED, REDUCTIONS


def patch_expressions(names: ModelNames, expressions: Expressions, patch: Any) -> Any:
    """`patch` by exact names, with an expression for each function. Those go to `expressions`."""
    if not isinstance(patch, Mapping):
        return patch
    found: dict[str, Any] = {}
    for key, given in patch.items():
        name = names.tensor(key, "patch")
        is_text = names.source.values[name].dtype == DataType.STRING
        if isinstance(given, str) and not isinstance(given, Arithmetic) and not is_text:
            try:
                given = Expression(names.parse(given))
            except GraphtapError as error:
                raise InputError(
                    f"the patch of {name!r} is a string, and so an expression: {error}"
                ) from None
        elif callable(given):
            given = _called(given, _argument(expressions, name), f"the patch of {name!r}")
        if isinstance(given, Arithmetic):
            expressions.patches[name] = given.tree
        # A layer's last tensor may have another name in the other branch of a merged decoder.
        found[name if names.source.branch is None else as_pattern(key)] = given
    return found


class PlannedReductions(NamedTuple):
    """The fields `reduce` and `reductions` of a plan, and the `reduce` argument as plain data."""

    common: str | None
    each: tuple[tuple[str, str], ...]
    plain_data: Any


class _ByTensor(dict[str, Any]):
    """A `reduce` argument that has been resolved: its keys are the exact names of a plan."""


def reductions(
    names: ModelNames, expressions: Expressions, selection: Selection, reduce: Any
) -> PlannedReductions:
    """Each selected tensor's reduction. Those that are functions go to `expressions`."""
    if not isinstance(reduce, Mapping) and not callable(reduce):
        return PlannedReductions(checked_reduction(reduce), (), reduce)
    if isinstance(reduce, Mapping):
        chosen = reduce if isinstance(reduce, _ByTensor) else _by_tensor(names, selection, reduce)
    else:
        chosen = dict.fromkeys(selection.tensors, reduce)
    each, plain = {}, _ByTensor()
    for name, how in chosen.items():
        if callable(how):
            if not _takes_functions(names, selection, name):
                continue
            how = _called(how, _argument(expressions, name), f"the reduction of {name!r}")
            if not isinstance(how, Arithmetic):
                raise InputError(f"the reduction of {name!r} gave {how!r:.60}, not an expression.")
        if isinstance(how, Arithmetic):
            expressions.reductions[name] = how.tree
        if how is not None:
            each[name] = FUNCTION if isinstance(how, Arithmetic) else str(checked_reduction(how))
            plain[name] = how
    return PlannedReductions(MIXED if each else None, tuple(each.items()), plain)


def checked_reduction(how: Any) -> str | None:
    if how is not None and (not isinstance(how, str) or how not in REDUCTIONS):
        raise InputError(f"there is no reduction {how!r}. There are: {listing(REDUCTIONS)}.")
    return how


def _by_tensor(
    names: ModelNames, selection: Selection, reduce: Mapping[Any, Any]
) -> dict[str, Any]:
    """The reduction of each tensor that a pattern matches. The most specific pattern wins."""
    own = [(public_name(value), name_of(value)) for value in selection.values]
    own += [(tensor, tensor) for tensor in selection.named.values()]
    by_name = {name: [tensor] for name, tensor in selection.named.items()}
    index = replace(
        names.index,
        keys=[public for public, _ in own if public not in by_name],
        tables=[by_name, *names.index.tables],
        where=" among what is selected",
        hint="",
    )
    chosen: dict[str, Any] = {}
    for pattern, how in sorted(((as_pattern(k), x) for k, x in reduce.items()), key=specificity):
        if not callable(how):
            checked_reduction(how)
        found = set(names.selectors(pattern)) & set(selection.tensors)
        found |= {
            t
            for name, t in selection.named.items()
            if isinstance(pattern, str) and wildcard(pattern)(name)
        }
        try:
            found |= set(index.find(pattern))
        except GraphtapError:
            if not found:
                raise
        chosen |= {tensor: how for public, tensor in own if public in found}
    return {name: chosen[name] for name in selection.tensors if name in chosen}


def specificity(item: tuple[Any, Any]) -> tuple[int, int]:
    """Wildcards, by their number of fixed characters; then operators; then exact names."""
    pattern = str(item[0])
    if "*" in pattern or "?" in pattern:
        return 0, len(pattern.replace("*", ""))
    return (1 if pattern.startswith("op:") else 2), 0


def _takes_functions(names: ModelNames, selection: Selection, name: str) -> bool:
    """Whether a function reduces a tensor. The constants and sizes that a pattern finds stay."""
    value = names.source.values.get(name)
    if value is None or name in selection.exact:
        return True
    info = names.outline.tensors.get(public_name(value))
    plain = facts.is_tensor(value) and value.dtype != DataType.STRING
    return plain and info is not None and info.kind == "data"


def _argument(expressions: Expressions, name: str) -> Expression:
    tree: CallNode | None = expressions.computed.get(name)
    if tree is None:
        return of_tensor(expressions.source, name, calls.ARGUMENT)
    return Expression(calls.leaf(calls.ARGUMENT, (name,), tree.dtype, tree.dims))


def _called(function: Any, argument: Expression, what: str) -> Any:
    try:
        result = function(argument)
    except Exception as error:
        error.add_note(f"This happened in {what}, whose shape is {argument.shape}.")
        raise
    if result is None:
        raise InputError(f"the function for {what} returned None. Return the new tensor.")
    return result
