"""Says how the attributes and constants of a node differ from those of its counterpart."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.causes import weight_changes
from graphtap.analysis.diff.causes.evidence import Finding
from graphtap.analysis.diff.causes.node_settings import format_setting, is_weight


def setting_differences(
    of_a: dict[str, Any], of_b: dict[str, Any], node: ir.Node, partly: bool
) -> Iterator[Finding]:
    """The differences between the settings of two matched nodes.

    `partly` says that other nodes of the step may do some of this node's work.
    """
    for name in (name for name in of_b if name in of_a and name != "epsilon"):
        expected, found = of_a[name], of_b[name]
        if partly and name in ("beta", "bias") and not (np.any(expected) and np.any(found)):
            continue
        if is_weight(name, expected) and is_weight(name, found):
            if change := weight_changes.change(expected, found):
                role = "bias" if node.op_type == "Add" and found.ndim == 1 else "weight"
                folded_in = partly and "channel by channel" in change
                text = f"the {name.replace('constant', role)} {change}"
                yield Finding(text, node, vague=folded_in)
        elif not is_weight(name, found) and format_setting(expected) != format_setting(found):
            numbers = measure.is_float(expected) and measure.is_float(found)
            if not (numbers and weight_changes.equal(expected, found)):
                yield Finding(
                    f"{name} is {format_setting(found)}, not {format_setting(expected)[:60]}",
                    node,
                )
    for name in sorted(of_b.keys() ^ of_a.keys()) if not partly else ():
        if is_weight(name, value := (of_b | of_a)[name]) and value.any():
            yield Finding(f"has {'a' if name in of_b else 'no'} {name}, unlike A", node)
