"""Finds the wrong attribute of a fused operator, where the other side has none to compare with.

The other side may write the operator out, leave the attribute at its default, or be a recording.
So the operator is run with other values, until it gives the other side's result.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.causes.evidence import Finding, StepEvidence
from graphtap.analysis.diff.causes.node_settings import epsilon_of, format_setting
from graphtap.analysis.diff.causes.rerun import Rerun
from graphtap.graph import facts, operators, topology
from graphtap.graph.schemas import make_attribute
from graphtap.graph.topology import name_of

# New values by attribute. None stands for the default.
_Change = dict[str, Any]
# For each operator, its attributes that are 0 or 1.
_SWITCHES = {
    ("com.microsoft", "Attention"): ("unidirectional", "do_rotary"),
    ("com.microsoft", "MultiHeadAttention"): ("unidirectional",),
    ("com.microsoft", "GroupQueryAttention"): ("do_rotary", "rotary_interleaved"),
    ("com.microsoft", "RotaryEmbedding"): ("interleaved",),
    ("", "Attention"): ("is_causal",),
    ("", "RotaryEmbedding"): ("interleaved",),
}
_HEADS = ("num_heads", "q_num_heads")
_OPTIONAL = ("scale", "softcap", "local_window_size", "rotary_embedding_dim")
_EPSILONS = (1e-12, 1e-6, 1e-5, 1e-3)
_MAX_HEADS = 128
# Each trial opens a session. So many steps of a run may be tried in vain, for each operator.
_MAX_FAILURES = 4
_failures: weakref.WeakKeyDictionary[ModelRun, Counter[str]] = weakref.WeakKeyDictionary()


def findings(evidence: StepEvidence) -> Iterator[Finding]:
    """A finding if one other attribute, of B's fused operator or else of A's, mends the step."""
    for index, segment in ((1, evidence.b), (0, evidence.a)):
        run = segment.side
        fused = [node for node in segment.nodes if _is_fused(node)]
        if not isinstance(run, ModelRun) or not fused:
            continue
        rerun, failures = Rerun(evidence, index), _failures.setdefault(run, Counter())
        others = (evidence.b, evidence.a)[index].nodes
        for node in (node for node in fused if failures[node.op_type] < _MAX_FAILURES):
            for change in _changes(node, rerun, others):
                if rerun.agrees(edit=functools.partial(_apply, name_of(node), change)):
                    yield _of_b(node, change) if index else _of_a(node, change, others)
                    return
            failures[node.op_type] += 1


def _is_fused(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in _SWITCHES or node.op_type in operators.LAYER_NORMS


def _changes(node: ir.Node, rerun: Rerun, others: list[ir.Node]) -> Iterator[_Change]:
    """The changes to try, the likeliest first. `others` are the other side's nodes."""
    if node.op_type in operators.LAYER_NORMS:
        yield from ({"epsilon": epsilon} for epsilon in _EPSILONS)
        return
    for twin in (other for other in others if other.op_type == node.op_type):
        for name in (name for name in _OPTIONAL if name not in node.attributes):
            yield from [{name: facts.attribute(twin, name)}] if name in twin.attributes else []
    for name in _SWITCHES[node.domain, node.op_type]:
        yield {name: 1 - facts.attribute(node, name, 0)}
    yield from ({name: None} for name in _OPTIONAL if name in node.attributes)
    arrays = (
        rerun.values.get(name_of(value)) for value in (node.inputs[0], node.outputs[0]) if value
    )
    shape = next((x.shape for x in reversed(list(arrays)) if x is not None and x.ndim), (1,))
    heads = next((name for name in _HEADS if facts.attribute(node, name)), None)
    count = facts.attribute(node, heads) if heads and len(shape) < 4 else 1
    if heads and len(shape) < 4:
        yield from _other_heads(node, heads, shape[-1])
    size = shape[-1] // count
    if node.op_type in operators.ATTENTION:
        yield from ({"scale": scale} for scale in (1.0, 1 / size, shape[-1] ** -0.5))


def _other_heads(node: ir.Node, name: str, width: int) -> Iterator[_Change]:
    own, shared = facts.attribute(node, name), facts.attribute(node, "kv_num_heads")
    counts = [n for n in range(1, _MAX_HEADS + 1) if width % n == 0 and n != own]
    for count in sorted(counts, key=lambda n: max(n / own, own / n)):
        if not shared:
            yield {name: count}
        elif shared * count % own == 0:
            yield {name: count, "kv_num_heads": shared * count // own}


def _apply(name: str, change: _Change, graph: ir.Graph) -> None:
    node = graph.node(name)
    for key, value in change.items():
        node.attributes.pop(key, None)
        if value is not None:
            node.attributes[key] = make_attribute(key, value, None)


def _shown(value: Any) -> str:
    return "its default" if value is None else format_setting(np.asarray(value))


def _current(node: ir.Node, name: str) -> str:
    if name == "epsilon":
        return _shown(epsilon_of(node))
    is_switch = name in _SWITCHES.get((node.domain, node.op_type), ())
    return _shown(facts.attribute(node, name, 0 if is_switch else None))


def _of_b(node: ir.Node, change: _Change) -> Finding:
    texts = (f"{name} is {_current(node, name)}, not {_shown(x)}" for name, x in change.items())
    return Finding("; ".join(texts), node)


def _of_a(node: ir.Node, change: _Change, of_b: list[ir.Node]) -> Finding:
    """The finding where B computes what A's `node` would after a change."""
    texts = (f"{name} were {_shown(x)}, not {_current(node, name)}" for name, x in change.items())
    blamed = None
    if not change.keys().isdisjoint(_HEADS):
        blamed = next((other for other in of_b if other.op_type == "Reshape"), None)
    elif "scale" in change:
        factors = (other for other in of_b if other.op_type in ("Mul", "Div"))
        blamed = next(filter(_has_scalar, factors), None)
    return Finding(f"computes A's {node.op_type} as if {' and '.join(texts)}", blamed)


def _has_scalar(node: ir.Node) -> bool:
    return any(facts.shape_of(value) in ((), (1,)) for value in topology.inputs_of(node))
