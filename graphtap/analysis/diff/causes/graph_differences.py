"""Compares the nodes of a wrong step between two graphs, to find the one that is to blame."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.activations.node_kinds import kind_of
from graphtap.analysis.diff.causes.batch_norm_folding import fold
from graphtap.analysis.diff.causes.evidence import Finding, StepEvidence
from graphtap.analysis.diff.causes.formulas import odd_one_out
from graphtap.analysis.diff.causes.node_settings import (
    epsilons,
    is_weight,
    settings_of_node,
    with_bodies,
)
from graphtap.analysis.diff.causes.setting_differences import setting_differences
from graphtap.analysis.diff.causes.weight_changes import nearest_change
from graphtap.analysis.diff.local_errors.steps import Segment
from graphtap.errors import listing
from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import Array
from graphtap.graph.operators import MOVES, PASS_THROUGH
from graphtap.graph.topology import name_of

_ALIKE = 0.01
_EQUIVALENT_OPERATORS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}


def other_epsilon(a: Segment, b: Segment) -> Finding | None:
    """A finding if the segments' epsilons differ, even by less than rounding would show."""
    if not isinstance(a.side, ModelRun) or not isinstance(b.side, ModelRun):
        return None
    of_a, of_b = epsilons(a.side, a.nodes), epsilons(b.side, b.nodes)
    # Converters to float16 lift a tiny epsilon to about the least that the type can hold.
    results = (x.side.values[x.tensor] for x in (a, b) if x.made)
    halves = any(isinstance(x, np.ndarray) and x.dtype == np.float16 for x in results)
    for (_, expected), (node, found) in zip(of_a, of_b, strict=False):
        if len(of_a) == len(of_b) and abs(found - expected) > 0.01 * expected + 2e-7 * halves:
            return Finding(f"epsilon is {found:.3g}, not {expected:.3g}", node)
    return None


class GraphDifferences:
    """The differences between A's nodes and B's in one step.

    Nodes that run the same operator on both sides are *matched*, and their settings are compared.
    The *unmatched* ones come in runs, each a list of A's nodes and a list of B's.
    """

    def __init__(self, evidence: StepEvidence, a: ModelRun, b: ModelRun) -> None:
        self.evidence = evidence
        self.a = list(with_bodies(a, evidence.a.nodes))
        self.b = list(with_bodies(b, evidence.b.nodes))
        self.runs = a, b
        of_a = {name: a.original(name) for name in evidence.a.sources}
        self._origins = _origins(self.a, of_a), _origins(self.b, evidence.partners)

    def findings(self) -> Iterator[Finding]:
        """All differences, the surest first."""
        evidence = self.evidence
        seeds = {facts.attribute(n, "seed") for n in self.a if n.op_type in operators.RANDOM}
        for node in self.b:
            if node.op_type in operators.RANDOM and facts.attribute(node, "seed", "") not in seeds:
                yield Finding("draws other random numbers", node)
        if epsilon := other_epsilon(evidence.a, evidence.b):
            yield epsilon
        in_a, in_b = fold(self.runs[0], self.a, self.b), fold(self.runs[1], self.b, self.a)
        folded = {x.conv: x.settings for x in (in_a, in_b) if x}
        ignored = {x.norm for x in (in_a, in_b) if x}
        ignored |= {node for node in (*self.a, *self.b) if node.op_type in PASS_THROUGH}
        matched, unmatched = _match_nodes(
            *([n for n in nodes if n not in ignored] for nodes in (self.a, self.b))
        )
        for of_a, of_b in matched:
            if epsilon and epsilon.node is of_b and of_b.op_type == "Add":
                continue
            expected = folded.get(of_a) or settings_of_node(self.runs[0], of_a)
            if not (evidence.same_layout or self._reads_the_same(of_a, of_b)):
                expected = {name: x for name, x in expected.items() if name not in ("axis", "axes")}
            if in_b and of_b is in_b.conv and (fault := in_b.norm_difference(expected)):
                yield Finding(fault, in_b.norm)
            found = folded.get(of_b) or settings_of_node(self.runs[1], of_b)
            yield from setting_differences(expected, found, of_b, bool(unmatched))
        if not unmatched:
            yield from (finding for pair in matched for finding in self._input_order(*pair))
        yield from self._unmatched_weights(unmatched)
        unmatched = [runs for runs in unmatched if any(runs) and not self._only_adds_bias(*runs)]
        if len(unmatched) > 1 and not any(of_b for _, of_b in unmatched):
            unmatched = [([node for of_a, _ in unmatched for node in of_a], [])]
        yield from itertools.starmap(self._operators, unmatched)
        yield from self._input_differences()
        if not (matched and self._reads_the_same(*matched[-1]) and matched[-1][1] is self.b[-1]):
            for paths in self._paths():
                yield from self._layout_differences(*paths)
            yield from self._flattening(matched)

    def _only_adds_bias(self, of_a: list[ir.Node], of_b: list[ir.Node]) -> bool:
        """Whether one side has an Add for the bias that the other gives to its Gemm or Conv."""
        if [node.op_type for node in of_a + of_b] != ["Add"]:
            return False
        run, others = (self.runs[0], self.a) if of_b else (self.runs[1], self.b)
        products = [node for node in others if kind_of(node) in ("MatMul", "Conv")]
        return bool(products) and is_weight("bias", settings_of_node(run, products[-1]).get("bias"))

    def _reads_the_same(self, of_a: ir.Node, of_b: ir.Node) -> bool:
        """Whether two nodes get equal activations in one layout, whatever came before them."""
        expected, found = (
            [values[name] for name in map(name_of, topology.inputs_of(node)) if name in values]
            for node, values in zip((of_a, of_b), self.evidence.values, strict=True)
        )
        return bool(found) and all(any(_alike(x, y) for x in expected) for y in found)

    def _unmatched_weights(
        self, unmatched: list[tuple[list[ir.Node], list[ir.Node]]]
    ) -> Iterator[Finding]:
        """Compare each weight of B's unmatched nodes with A's nearest weight of the same size."""

        def held(run: ModelRun, node: ir.Node) -> list[Array]:
            return [
                value
                for name, value in settings_of_node(run, node).items()
                if is_weight(name, value)
            ]

        nodes = [node for _, of_b in unmatched for node in of_b]
        of_a = [w for node in self.a for w in held(self.runs[0], node)] if nodes else []
        for node in nodes:
            for weight in held(self.runs[1], node):
                change = nearest_change(of_a, weight)
                # Vectors get folded into each other, as in a normalisation that is spelled out.
                if change and (weight.squeeze().ndim > 1 or not change.startswith("differs by")):
                    yield Finding(f"the weight {change}", node)

    def _operators(self, of_a: list[ir.Node], of_b: list[ir.Node]) -> Finding:
        """The finding for one run of unmatched nodes."""
        expected, found = (listing([node.op_type for node in x], 5) for x in (of_a, of_b))
        if len(of_a) == 1 and (odd := odd_one_out(of_a[0], self.runs[1], of_b)):
            return Finding(*odd)
        if of_b and of_a:
            return Finding(
                f"is {found} where A has {expected}", of_b[-1], vague=len(of_a + of_b) > 2
            )
        if of_b:
            return Finding(f"has {found}, which A does not", of_b[0])
        no_ops = [node for node in self.b if node.op_type in operators.IDENTITIES]
        if no_ops:
            return Finding(f"is {no_ops[0].op_type} where A has {expected}", no_ops[0])
        where = "after it" if of_a[-1] is self.a[-1] else "before it"
        return Finding(f"lacks the {expected} that A has {where}", lacking=of_a[-1])

    def _input_differences(self) -> Iterator[Finding]:
        """Findings where B's step reads other tensors than A's."""
        evidence = self.evidence
        of_a = list(dict.fromkeys(map(evidence.a.side.original, evidence.a.sources)))
        of_b = {
            name: evidence.partners[name]
            for name in evidence.b.sources
            if name in evidence.partners
        }
        missing = [name for name in of_a if name not in of_b.values()]
        for name, partner in of_b.items():
            if partner not in of_a:
                readers = [n for n in self.b if partner in self._origins[1][n.outputs[0]]]
                node = next((n for n in readers if n.op_type not in MOVES), readers[0])
                yield Finding(f"reads {name}, where A reads its {listing(missing or of_a)}", node)
        if missing and len(of_b) < len(of_a):
            yield Finding(f"does not read what A calls {listing(missing)}")

    def _input_order(self, of_a: ir.Node, of_b: ir.Node) -> Iterator[Finding]:
        expected, found = (
            [sorted(origins.get(value, ())) for value in topology.inputs_of(node)]
            for node, origins in zip((of_a, of_b), self._origins, strict=True)
        )
        swapped = found != expected and sorted(found) == sorted(expected)
        if swapped and of_b.op_type not in operators.COMMUTATIVE:
            yield Finding("takes its inputs in another order", of_b)

    def _flattening(self, matched: list[tuple[ir.Node, ir.Node]]) -> Iterator[Finding]:
        """A finding if a matrix product gets the right elements in the wrong order."""
        for of_a, of_b in matched[:1]:
            expected, found = (
                values.get(name_of(topology.inputs_of(node)[0]))
                for node, values in zip((of_a, of_b), self.evidence.values, strict=True)
            )
            if kind_of(of_b) == "MatMul" and measure.is_float(expected) and measure.is_float(found):
                ordered = (np.sort(measure.wide(x), axis=None) for x in (expected, found))
                if (
                    expected.shape == found.shape
                    and not _alike(expected, found)
                    and _alike(*ordered)
                ):
                    yield Finding(
                        "gets its input in another order than its weight is made for", of_b
                    )

    def _paths(self) -> list[tuple[list[ir.Node], list[ir.Node]]]:
        """Both sides' nodes, grouped by the sources that they read, where the results differ."""
        found: dict[frozenset[str], tuple[list[ir.Node], list[ir.Node]]] = {}
        for index, nodes in enumerate((self.a, self.b)):
            for node in nodes:
                sources = self._origins[index][node.outputs[0]]
                found.setdefault(sources, ([], []))[index].append(node)
        of_a, of_b = self.evidence.values
        return [
            (a, b)
            for a, b in found.values()
            if not (a and b) or not _alike(of_a.get(_result(a)), of_b.get(_result(b)))
        ]

    def _layout_differences(self, a: list[ir.Node], b: list[ir.Node]) -> Iterator[Finding]:
        """Differences in reshapes and transposes.

        These change no value, so they are checked last.
        """
        matched, unmatched = _match_nodes(a, b)
        for of_a, of_b in matched:
            sizes = [
                list(np.shape(run.values.get(name_of(n.outputs[0]), ())))
                for run, n in zip(self.runs, (of_a, of_b), strict=True)
            ]
            if of_b.op_type == "Transpose":
                settings = (
                    settings_of_node(self.runs[0], of_a),
                    settings_of_node(self.runs[1], of_b),
                )
                yield from setting_differences(*settings, of_b, partly=True)
            elif of_b.op_type in MOVES and sizes[0] != sizes[1]:
                yield Finding(f"gives the shape {sizes[1]}, not {sizes[0]}", of_b)
        for nodes, others in unmatched:
            if any(node.op_type == "Transpose" for node in (*nodes, *others)):
                yield self._operators(nodes, others)


def _alike(a: Any, b: Any) -> bool:
    return a is not None and measure.error(a, b) < _ALIKE


def _result(nodes: list[ir.Node]) -> str:
    return name_of(nodes[-1].outputs[0])


def _origins(nodes: list[ir.Node], names: Mapping[str, str]) -> dict[ir.Value, frozenset[str]]:
    """For each tensor of a step, the `names` of the sources that it is computed from."""
    found: dict[ir.Value, frozenset[str]] = {}
    for node in nodes:
        read = topology.reads(node)
        found |= {v: frozenset([names[name_of(v)]]) for v in read if v.name in names}
        origins = frozenset(name for value in read for name in found.get(value, ()))
        found |= dict.fromkeys(node.outputs, origins)
    return found


def _match_nodes(
    a: list[ir.Node], b: list[ir.Node]
) -> tuple[list[tuple[ir.Node, ir.Node]], list[tuple[list[ir.Node], list[ir.Node]]]]:
    """The pairs of nodes with the same operator, and the runs of nodes that have no match."""
    matched: list[tuple[ir.Node, ir.Node]] = []
    unmatched = []
    # The two end at the same tensor, so in doubt the later nodes belong together.
    a, b = a[::-1], b[::-1]
    kinds = [
        [_EQUIVALENT_OPERATORS.get(kind, kind) for kind in map(kind_of, nodes)] for nodes in (a, b)
    ]
    matcher = difflib.SequenceMatcher(None, kinds[0], kinds[1], False)
    for tag, a_from, a_to, b_from, b_to in reversed(matcher.get_opcodes()):
        of_a, of_b = a[a_from:a_to][::-1], b[b_from:b_to][::-1]
        if tag == "equal":
            matched += zip(of_a, of_b, strict=True)
        else:
            unmatched.append((of_a, of_b))
    return matched, unmatched
