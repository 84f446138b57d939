"""Errors for the uses of an operator that its gradient leaves out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphtap.autodiff.registry import Op
from graphtap.errors import GradientError, listing
from graphtap.graph.builder import origin_of


def refuse(op: Op, attributes: Sequence[str] = (), inputs: Mapping[int, str] | None = None) -> None:
    """Raise if the node has any of these attributes set, or any of these inputs."""
    used = [name for name in attributes if op.attr(name)]
    used += [name for index, name in (inputs or {}).items() if op.optional(index) is not None]
    if used:
        raise unsupported(op, listing(used))


def unsupported(op: Op, feature: str) -> GradientError:
    fused = "Use the model as it was before it was optimised"
    remedy = fused if op.node.domain == "com.microsoft" else "Export the model without it"
    return GradientError(
        f"the {op.node.op_type} node {origin_of(op.node)!r} has no gradient with {feature}. "
        f"{remedy}, or add a rule with `@gt.rule`."
    )
