"""Says what differs in a step that is wrong, and so which of its nodes is to blame."""

from __future__ import annotations

import difflib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import CONVERSIONS, MOVES, Run, kind_of
from graphtap.analysis.diff.causes import symptoms, weight_changes
from graphtap.analysis.diff.causes.batch_norm_folding import fold
from graphtap.analysis.diff.causes.node_settings import (
    COMMUTATIVE,
    epsilons,
    shown,
    traits,
    with_bodies,
)
from graphtap.analysis.diff.formulas import odd_one_out
from graphtap.analysis.diff.local_errors.steps import Stretch
from graphtap.errors import listing
from graphtap.graph import topology
from graphtap.graph.facts import Array
from graphtap.graph.quantised import is_quantised_op
from graphtap.graph.shapes.shape_rules import operators
from graphtap.graph.topology import name_of

# Constants of more elements than this are weights, too long to print.
_FEW = 8
_ALIKE = 0.01
_SETTINGS = {"scales", "roi", "min", "max", "constant_value", "exponent"}
_SPELLINGS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
_QUANTISER_PARTS = CONVERSIONS | operators("DynamicQuantizeLinear")


@dataclass(frozen=True)
class Finding:
    """`node` is B's, if one can be named. `lacking` is a node of A's that B leaves out."""

    text: str
    node: ir.Node | None = None
    lacking: ir.Node | None = None
    # Whether this may be just another way to compute the same.
    vague: bool = False


@dataclass
class Case:
    """A step with A's part and B's, and their results in one layout.

    `partners` gives, for each of B's sources, A's family that it is paired with. `values` are
    A's tensors and B's, from a run of the step on the same sources.
    """

    a: Stretch
    b: Stretch
    expected: Any
    found: Any
    partners: Mapping[str, str] = field(default_factory=dict)
    values: tuple[Mapping[str, Any], Mapping[str, Any]] = ({}, {})
    same_layout: bool = True


def explain(case: Case) -> list[Finding]:
    """The surest finding first, then others that are about the same node."""
    if isinstance(case.a.side, Run) and isinstance(case.b.side, Run):
        found = list(_Graphs(case, case.a.side, case.b.side).findings())
    else:
        found = list(_recorded_weights(case))
    kept = [finding for finding in found if finding.node is found[0].node][:3]
    kept = [finding for finding in kept if not finding.vague] or kept
    if (
        all(finding.vague for finding in kept)
        or measure.error(case.expected, case.found) == math.inf
    ):
        symptom = symptoms.describe(case.expected, case.found)
        kept += [Finding(symptom)] if symptom else []
    return kept


def other_epsilon(a: Stretch, b: Stretch) -> Finding | None:
    """A wrong epsilon can be seen in the graphs, even where it moves less than rounding does."""
    if not isinstance(a.side, Run) or not isinstance(b.side, Run):
        return None
    theirs, own = epsilons(a.side, a.nodes), epsilons(b.side, b.nodes)
    # Converters to float16 lift a tiny epsilon to about the least that the type can hold.
    halves = any(x.side.values[x.tensor].dtype == np.float16 for x in (a, b) if x.made)
    for (_, expected), (node, found) in zip(theirs, own, strict=False):
        if len(theirs) == len(own) and abs(found - expected) > 0.01 * expected + 2e-7 * halves:
            return Finding(f"epsilon is {found:.3g}, not {expected:.3g}", node)
    return None


def _is_weight(name: str, value: Any) -> bool:
    if not isinstance(value, np.ndarray) or name in _SETTINGS:
        return False
    return value.size > _FEW or (value.size > 1 and measure.is_float(value))


class _Graphs:
    def __init__(self, case: Case, a: Run, b: Run) -> None:
        self.case = case
        self.a, self.b = list(with_bodies(a, case.a.nodes)), list(with_bodies(b, case.b.nodes))
        self.runs = a, b
        theirs = {name: a.original(name) for name in case.a.sources}
        self._origins = _origins(self.a, theirs), _origins(self.b, case.partners)

    def findings(self) -> Iterator[Finding]:
        case = self.case
        if case.b.quantised != case.a.quantised:
            yield self._quantisation()
            return
        yield from (Finding("draws random numbers", n) for n in self.b if "Random" in n.op_type)
        if epsilon := other_epsilon(case.a, case.b):
            yield epsilon
        in_a, in_b = fold(self.runs[0], self.a, self.b), fold(self.runs[1], self.b, self.a)
        folded = {x.conv: x.traits for x in (in_a, in_b) if x}
        idle = {x.norm for x in (in_a, in_b) if x}
        idle |= {node for node in (*self.a, *self.b) if node.op_type in MOVES | CONVERSIONS}
        twins, odd = _match(*([n for n in nodes if n not in idle] for nodes in (self.a, self.b)))
        for theirs, own in twins:
            if epsilon and epsilon.node is own and own.op_type == "Add":
                continue
            expected = folded.get(theirs) or traits(self.runs[0], theirs)
            if not (case.same_layout or self._reads_the_same(theirs, own)):
                expected = {name: x for name, x in expected.items() if name not in ("axis", "axes")}
            if in_b and own is in_b.conv and (fault := in_b.fault_of_norm(expected)):
                yield Finding(fault, in_b.norm)
            found = folded.get(own) or traits(self.runs[1], own)
            yield from self._differences(expected, found, own, bool(odd))
        if not odd:
            yield from (finding for pair in twins for finding in self._order(*pair))
        yield from self._loose_weights(odd)
        yield from self._overflow()
        odd = [runs for runs in odd if any(runs) and not self._only_adds_bias(*runs)]
        if len(odd) > 1 and not any(own for _, own in odd):
            odd = [([node for theirs, _ in odd for node in theirs], [])]
        yield from itertools.starmap(self._operators, odd)
        yield from self._wiring()
        if not (twins and self._reads_the_same(*twins[-1]) and twins[-1][1] is self.b[-1]):
            for strands in self._strands():
                yield from self._movement(*strands)
            yield from self._flattening(twins)

    def _only_adds_bias(self, theirs: list[ir.Node], own: list[ir.Node]) -> bool:
        """Whether one side has an Add for the bias that the other gives to its Gemm or Conv."""
        if [node.op_type for node in theirs + own] != ["Add"]:
            return False
        run, others = (self.runs[0], self.a) if own else (self.runs[1], self.b)
        products = [node for node in others if kind_of(node) in ("MatMul", "Conv")]
        return bool(products) and _is_weight("bias", traits(run, products[-1]).get("bias"))

    def _reads_the_same(self, theirs: ir.Node, own: ir.Node) -> bool:
        """Whether two nodes get equal activations in one layout, whatever came before them."""
        expected, found = (
            [values[name] for name in map(name_of, topology.inputs_of(node)) if name in values]
            for node, values in zip((theirs, own), self.case.values, strict=True)
        )
        return bool(found) and all(any(_alike(x, y) for x in expected) for y in found)

    def _quantisation(self) -> Finding:
        case = self.case
        if case.a.quantised:
            return Finding("is in float where A is quantised")
        work = [node for node in self.b if node.op_type not in _QUANTISER_PARTS | MOVES]
        integer = [node for node in work if is_quantised_op(node.op_type)]
        node = (integer or work or [n for n in self.b if is_quantised_op(n.op_type)] or self.b)[0]
        text = f"quantised {kind_of(node) if work else 'activation'}"
        if not work and measure.is_float(case.found) and case.found.shape == case.expected.shape:
            low, high = case.found.min(), case.found.max()
            slack = (high - low) / 100
            if cut := np.mean((case.expected < low - slack) | (case.expected > high + slack)):
                text += (
                    f", whose range of {low:.3g} to {high:.3g} clips {weight_changes.percent(cut)}"
                )
        return Finding(text, node)

    def _differences(
        self, theirs: dict[str, Any], own: dict[str, Any], node: ir.Node, partly: bool
    ) -> Iterator[Finding]:
        """`partly` is whether other nodes of the step may do some of this one's work."""
        for name in (name for name in own if name in theirs and name != "epsilon"):
            expected, found = theirs[name], own[name]
            if partly and name in ("beta", "bias") and not (np.any(expected) and np.any(found)):
                continue
            if _is_weight(name, expected) and _is_weight(name, found):
                if change := weight_changes.change(expected, found):
                    role = "bias" if node.op_type == "Add" and found.ndim == 1 else "weight"
                    folded_in = partly and "channel by channel" in change
                    text = f"the {name.replace('constant', role)} {change}"
                    yield Finding(text, node, vague=folded_in)
            elif not _is_weight(name, found) and shown(expected) != shown(found):
                numbers = measure.is_float(expected) and measure.is_float(found)
                if not (numbers and weight_changes.equal(expected, found)):
                    yield Finding(f"{name} is {shown(found)}, not {shown(expected)[:60]}", node)
        for name in sorted(own.keys() ^ theirs.keys()) if not partly else ():
            if _is_weight(name, value := (own | theirs)[name]) and value.any():
                yield Finding(f"has {'a' if name in own else 'no'} {name}, unlike A", node)

    def _loose_weights(self, odd: list[tuple[list[ir.Node], list[ir.Node]]]) -> Iterator[Finding]:
        """Where the operators differ, a weight is compared with the nearest one of its size."""

        def held(run: Run, node: ir.Node) -> list[Array]:
            return [value for name, value in traits(run, node).items() if _is_weight(name, value)]

        nodes = [node for _, own in odd for node in own]
        theirs = [w for node in self.a for w in held(self.runs[0], node)] if nodes else []
        for node in nodes:
            for weight in held(self.runs[1], node):
                change = _nearest_change(theirs, weight)
                # Vectors get folded into each other, as in a normalisation that is spelled out.
                if change and (weight.squeeze().ndim > 1 or not change.startswith("differs by")):
                    yield Finding(f"the weight {change}", node)

    def _overflow(self) -> Iterator[Finding]:
        if measure.is_float(self.case.expected) and np.isfinite(self.case.expected).all():
            values = self.runs[1].values
            for node in self.b:
                made = (values.get(value.name or "") for value in node.outputs)
                if any(measure.is_float(x) and not np.isfinite(x).all() for x in made):
                    if node.op_type in CONVERSIONS:
                        yield Finding("overflows its type", node)
                    return

    def _operators(self, theirs: list[ir.Node], own: list[ir.Node]) -> Finding:
        expected, found = (listing([node.op_type for node in x], 5) for x in (theirs, own))
        if len(theirs) == 1 and (odd := odd_one_out(theirs[0], self.runs[1], own)):
            return Finding(*odd)
        if own and theirs:
            return Finding(
                f"is {found} where A has {expected}", own[-1], vague=len(theirs + own) > 2
            )
        if own:
            return Finding(f"has {found}, which A does not", own[0])
        idle = [node for node in self.b if node.op_type in ("Identity", "Dropout")]
        if idle:
            return Finding(f"is {idle[0].op_type} where A has {expected}", idle[0])
        where = "after it" if theirs[-1] is self.a[-1] else "before it"
        return Finding(f"lacks the {expected} that A has {where}", lacking=theirs[-1])

    def _wiring(self) -> Iterator[Finding]:
        case = self.case
        theirs = list(dict.fromkeys(map(case.a.side.original, case.a.sources)))
        own = {name: case.partners[name] for name in case.b.sources if name in case.partners}
        missing = [name for name in theirs if name not in own.values()]
        for name, partner in own.items():
            if partner not in theirs:
                readers = [n for n in self.b if partner in self._origins[1][n.outputs[0]]]
                node = next((n for n in readers if n.op_type not in MOVES), readers[0])
                yield Finding(f"reads {name}, where A reads its {listing(missing or theirs)}", node)
        if missing and len(own) < len(theirs):
            yield Finding(f"does not read what A calls {listing(missing)}")

    def _order(self, theirs: ir.Node, own: ir.Node) -> Iterator[Finding]:
        expected, found = (
            [sorted(origins.get(value, ())) for value in topology.inputs_of(node)]
            for node, origins in zip((theirs, own), self._origins, strict=True)
        )
        swapped = found != expected and sorted(found) == sorted(expected)
        if swapped and own.op_type not in COMMUTATIVE:
            yield Finding("takes its inputs in another order", own)

    def _flattening(self, twins: list[tuple[ir.Node, ir.Node]]) -> Iterator[Finding]:
        for theirs, own in twins[:1]:
            expected, found = (
                values.get(name_of(topology.inputs_of(node)[0]))
                for node, values in zip((theirs, own), self.case.values, strict=True)
            )
            if kind_of(own) == "MatMul" and measure.is_float(expected) and measure.is_float(found):
                ordered = (np.sort(measure.wide(x), axis=None) for x in (expected, found))
                if (
                    expected.shape == found.shape
                    and not _alike(expected, found)
                    and _alike(*ordered)
                ):
                    yield Finding(
                        "gets its input in another order than its weight is made for", own
                    )

    def _strands(self) -> list[tuple[list[ir.Node], list[ir.Node]]]:
        """The nodes of both sides by the sources that they work on, but for those that agree."""
        found: dict[frozenset[str], tuple[list[ir.Node], list[ir.Node]]] = {}
        for index, nodes in enumerate((self.a, self.b)):
            for node in nodes:
                found.setdefault(self._origins[index][node.outputs[0]], ([], []))[index].append(
                    node
                )
        theirs, own = self.case.values
        return [
            (a, b)
            for a, b in found.values()
            if not (a and b) or not _alike(theirs.get(_result(a)), own.get(_result(b)))
        ]

    def _movement(self, a: list[ir.Node], b: list[ir.Node]) -> Iterator[Finding]:
        """Reshaping and transposing never change a value, so they come under suspicion last."""
        twins, odd = _match(a, b)
        for theirs, own in twins:
            sizes = [
                list(np.shape(run.values.get(name_of(n.outputs[0]), ())))
                for run, n in zip(self.runs, (theirs, own), strict=True)
            ]
            if own.op_type == "Transpose":
                settings = traits(self.runs[0], theirs), traits(self.runs[1], own)
                yield from self._differences(*settings, own, partly=True)
            elif own.op_type in MOVES and sizes[0] != sizes[1]:
                yield Finding(f"gives the shape {sizes[1]}, not {sizes[0]}", own)
        for nodes, others in odd:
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


def _match(
    a: list[ir.Node], b: list[ir.Node]
) -> tuple[list[tuple[ir.Node, ir.Node]], list[tuple[list[ir.Node], list[ir.Node]]]]:
    """The nodes that do the same on both sides, and the runs of nodes that do not."""
    twins: list[tuple[ir.Node, ir.Node]] = []
    odd = []
    # The two end at the same tensor, so in doubt the later nodes belong together.
    a, b = a[::-1], b[::-1]
    kinds = [[_SPELLINGS.get(kind, kind) for kind in map(kind_of, nodes)] for nodes in (a, b)]
    matcher = difflib.SequenceMatcher(None, kinds[0], kinds[1], False)
    for tag, a_from, a_to, b_from, b_to in reversed(matcher.get_opcodes()):
        theirs, own = a[a_from:a_to][::-1], b[b_from:b_to][::-1]
        if tag == "equal":
            twins += zip(theirs, own, strict=True)
        else:
            odd.append((theirs, own))
    return twins, odd


def _nearest_change(candidates: list[Array], weight: Array) -> str | None:
    changes = [weight_changes.change(w, weight) for w in candidates if w.size == weight.size]
    if None in changes:
        return None
    return min(filter(None, changes), key=lambda text: text.startswith("differs"), default=None)


def _recorded_weights(case: Case) -> Iterator[Finding]:
    def held(stretch: Stretch) -> dict[str, Array]:
        run = stretch.side
        if not isinstance(run, Run):
            return run.weights(stretch.tensor)
        # The vectors of a normalisation that is spelled out are not the ones that a layer holds.
        nodes = (node for node in stretch.nodes if node.op_type not in ("Mul", "Div", "Sub"))
        every = (item for node in nodes for item in traits(run, node).items())
        return {f"{name} {i}": x for i, (name, x) in enumerate(every) if _is_weight(name, x)}

    theirs, own = list(held(case.a).values()), held(case.b)
    if sorted(w.size for w in theirs) != sorted(w.size for w in own.values()):
        # One side has folded its vectors into each other, so they cannot be compared.
        own = {name: weight for name, weight in own.items() if weight.squeeze().ndim > 1}
    for name, weight in own.items():
        change = _nearest_change(theirs, weight)
        # Frameworks disagree on which way round a weight is stored.
        if change and not change.startswith(("is transposed", "has the same numbers")):
            yield Finding(f"the {name.split('.')[-1].split()[0]} {change}")
